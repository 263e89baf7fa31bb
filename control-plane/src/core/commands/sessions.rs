//! Opening the streams of agents and gateways. A peer that has obeyed more than this store has ever said shows that
//! the store was set back. Refusing such a peer is the one refusal that writes something.

use std::sync::Arc;

use rayfleet_proto::Position;
use rayfleet_resources::names::MemberName;

use crate::{
    core::{
        FleetData, SessionId,
        recovery::Mode,
        step::{Step, Subject},
    },
    error::{Error, Result},
    reasons::Action,
    store::records::GatewayRecord,
};

/// Epochs are seconds since 1970, so an honest one is far below this.
const MAX_EPOCH: u64 = u64::MAX / 2;

fn store_is_older() -> Error {
    Error::Precondition("the control plane's store is older than what this has been told".into())
}

pub fn connect_agent(
    data: &mut FleetData,
    name: &MemberName,
    session: SessionId,
    cluster_id: &str,
    theirs: Position,
    step: &mut Step,
) -> Result<()> {
    let ours = data.position();
    let member = data.members.require_mut(name)?;
    member.require_cluster(name, cluster_id)?;
    let was_ahead = member.record.ahead_in == Some(ours.epoch);
    if theirs <= ours && !was_ahead {
        member.open_session(session);
        return Ok(());
    }
    if !was_ahead {
        member.record.ahead_in = Some(ours.epoch);
        step.put(name, &member.record);
        step.record(Subject::Member(name), Action::MemberAhead);
    }
    // A member is believed only after a restore, since it could otherwise freeze the whole fleet.
    if data.recovery.is_restoring() {
        enter_restore_mode(data, theirs, step);
    }
    Err(store_is_older())
}

pub fn connect_gateway(
    data: &mut FleetData,
    id: Arc<str>,
    name: String,
    session: SessionId,
    theirs: Position,
    step: &mut Step,
) -> Result<()> {
    if theirs > data.position() {
        enter_restore_mode(data, theirs, step);
        return Err(store_is_older());
    }
    // The replica is stored before it gets a table, so that drains wait for it even after a restart.
    if !data.gateways.contains(&id) {
        step.put(&id, &GatewayRecord { name: name.clone() });
    }
    data.gateways.open_session(id, name, session.0, step.now);
    Ok(())
}

/// Freezes the fleet, in an epoch that the peer will accept.
fn enter_restore_mode(data: &mut FleetData, theirs: Position, step: &mut Step) {
    if theirs.epoch >= MAX_EPOCH {
        return;
    }
    step.record(Subject::Fleet, Action::StoreSetBack);
    if !data.recovery.is_restoring() {
        data.recovery.mode = Mode::Restore(data.position());
    }
    data.fleet.is_frozen = true;
    data.store_settings(step);
    data.root.start_epoch_above(theirs.epoch, step.now);
    data.store_root(step);
}
