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
        work_queue::Change,
    },
    error::{Error, Result},
    reasons::Action,
    store::records::{GatewayRecord, IdentityRecord},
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

/// Without the proof, one stolen or edited gateway could freeze the fleet.
pub fn check_gateway_position(data: &mut FleetData, theirs: Position, is_proven: bool, step: &mut Step) -> Result<()> {
    if theirs <= data.position() {
        return Ok(());
    }
    if !is_proven {
        return Err(Error::Forbidden(format!(
            "nothing proves that a route table of the position {theirs} was ever issued"
        )));
    }
    enter_restore_mode(data, theirs, step);
    Err(store_is_older())
}

pub fn connect_gateway(data: &mut FleetData, id: Arc<str>, record: GatewayRecord, session: SessionId, step: &mut Step) {
    // The replica is stored before it gets a table, so that drains wait for it even after a restart.
    if data.gateways.record(&id) != Some(&record) {
        step.put(&id, &record);
        step.are_peers_outdated = true;
    }
    data.gateways.open_session(id, record, session.0, step.now);
}

pub fn set_tunnel_address(data: &mut FleetData, id: &str, tunnel_address: Option<String>, step: &mut Step) {
    if let Some(identity) = data.credentials.identity(id)
        && identity.tunnel_address != tunnel_address
    {
        let identity = IdentityRecord {
            tunnel_address,
            ..identity.clone()
        };
        data.credentials.trust(id.to_owned(), identity, step);
        step.are_peers_outdated = true;
    }
}

/// Drains no longer wait for the replica, and its probes no longer count.
pub fn forget_gateway(data: &mut FleetData, id: &str, step: &mut Step) {
    if !data.gateways.remove(id) {
        return;
    }
    step.delete::<GatewayRecord>(id);
    data.services.forget_gateway(id);
    step.changes.extend([Change::Acknowledgement, Change::Fleet]);
    step.are_peers_outdated = true;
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
