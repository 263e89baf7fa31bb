//! The rules that hold whenever the core says that it has no work.

use std::time::Duration;

use rayfleet_planner::{Presence, plan};

use super::plans::PlanCheck;
use crate::{delivered::MEMBER_SILENT_AFTER, runtime::Term, service::index_of, world::World};

/// Five seconds, and a little for each member.
const MAX_GRACE: Duration = Duration::from_millis(5100);

pub fn check(world: &World) {
    let Some(term) = &world.term else { return };
    check_presence(world, term);
    let data = term.state.data();
    for (key, service) in data.services.iter() {
        let outcome = plan(
            service.desired(key),
            &service.plan,
            &data.fleet,
            &data.observed(key, service),
            world.now,
        );
        let index = index_of(&key.name);
        world.require(
            outcome.plan == service.plan,
            format_args!(
                "service {index}: no wake-up is missed\n{:?}\n{:?}",
                service.plan, outcome.plan
            ),
        );
        PlanCheck::run(world, index, &service.plan, false);
    }
}

/// The rules for plans rely on the presence that the core gives each member, so this holds that to the heartbeats.
fn check_presence(world: &World, term: &Term) {
    for (name, member) in term.state.data().fleet.members.iter() {
        let heartbeat = term.delivered.heartbeats.get(name.as_str()).copied();
        let is_heard = heartbeat.is_some_and(|last| world.now < last + MEMBER_SILENT_AFTER);
        let is_right = match member.presence {
            Presence::Live => is_heard,
            Presence::Awaited => heartbeat != Some(world.now) && world.now < term.delivered.last_arrival + MAX_GRACE,
            Presence::Silent { since } => {
                since >= heartbeat.unwrap_or(term.started) && since + MEMBER_SILENT_AFTER <= world.now
            }
        };
        world.require(
            is_right,
            format_args!("the heartbeats of {name} say that it is {:?}", member.presence),
        );
    }
}
