//! Writes that no caller asks for. A tick finds that one is due, and the next round of planning makes it.

use rayfleet_planner::Time;

use super::{
    FleetData, commands, recovery,
    step::{Step, Subject},
};
use crate::reasons::Action;

pub fn is_due(data: &FleetData, now: Time) -> bool {
    data.recovery.are_routes_outdated()
        || data.clusters.has_gone_reports()
        || data.root.has_overlap_ended(now)
        || data.gateways.has_expired(now)
}

pub fn run(data: &mut FleetData, step: &mut Step) {
    recovery::sync_inherited_routes(data, step);
    data.clusters.collect_deleted(step);
    for id in data.gateways.expired(step.now) {
        commands::forget_gateway(data, &id, step);
    }
    if data.root.has_overlap_ended(step.now) {
        data.root.outgoing = None;
        step.record(Subject::Fleet, Action::AuthorityRetired);
        data.store_root(step);
    }
}
