//! The reports on drills and on real failovers.

use rayfleet_planner::{Failover, Failovers};
use rayfleet_proto::{ListDrillsRequest, ListDrillsResponse};

use super::services::NamespaceFilter;
use crate::{convert::failover_report, core::FleetData};

/// Each takes well under 800 bytes, so that an answer fits in the 4 MiB that clients accept.
const MAX_REPORTS: usize = 5000;

/// Oldest first, each with whether it has ended.
fn reports_of(failovers: &Failovers, only_latest_drill: bool) -> Vec<(&Failover, bool)> {
    let running = failovers.real.iter().chain(&failovers.drill).map(|it| (&**it, false));
    let mut all = failovers.reports.iter().map(|it| (it, true)).chain(running);
    if only_latest_drill {
        Vec::from_iter(all.rfind(|(it, _)| it.order.is_some()))
    } else {
        all.collect()
    }
}

pub fn drills(data: &FleetData, namespaces: &NamespaceFilter, request: &ListDrillsRequest) -> ListDrillsResponse {
    let mut found = Vec::new();
    for (key, service) in data.services.iter() {
        if namespaces.shows(&key.namespace) && (request.name.is_empty() || request.name == key.name) {
            let reports = reports_of(&service.plan.failovers, request.latest_drills).into_iter();
            let shown = reports.filter(|(it, _)| request.member.is_empty() || *it.lost == *request.member);
            found.extend(shown.map(|(it, has_ended)| (key, it, has_ended)));
        }
    }
    found.sort_by_key(|(_, failover, _)| failover.began);
    let omitted = found.len().saturating_sub(MAX_REPORTS);
    let newest = found.into_iter().skip(omitted);
    ListDrillsResponse {
        reports: newest
            .map(|(key, it, has_ended)| failover_report(key, it, has_ended))
            .collect(),
        omitted: omitted.try_into().unwrap_or(u32::MAX),
    }
}
