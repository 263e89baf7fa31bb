//! Writes that no caller asks for. A tick finds that one is due, and the next round of planning makes it.

use rayfleet_planner::Time;

use super::{
    FleetData, recovery,
    step::{Step, Subject},
    work_queue::Change,
};
use crate::{reasons::Action, store::records::GatewayRecord};

pub fn is_due(data: &FleetData, now: Time) -> bool {
    data.recovery.are_routes_outdated()
        || data.clusters.has_gone_reports()
        || data.root.has_overlap_ended(now)
        || data.gateways.has_expired(now)
}

pub fn run(data: &mut FleetData, step: &mut Step) {
    recovery::sync_inherited_routes(data, step);
    data.clusters.collect_deleted(step);
    forget_expired_gateways(data, step);
    if data.root.has_overlap_ended(step.now) {
        data.root.outgoing = None;
        step.record(Subject::Fleet, Action::AuthorityRetired);
        data.store_root(step);
    }
}

fn forget_expired_gateways(data: &mut FleetData, step: &mut Step) {
    for id in data.gateways.remove_expired(step.now) {
        step.delete::<GatewayRecord>(&id);
        data.services.forget_gateway(&id);
        step.changes.extend([Change::Acknowledgement, Change::Fleet]);
    }
}
