//! How the members differ from the stored plans.

use rayfleet_planner::{PlannedCopy, Report};
use rayfleet_proto::{self as proto, ListDifferencesResponse};
use rayfleet_reasons::Reason;
use rayfleet_resources::names::ObjectKey;

use crate::{convert::service_ref, core::FleetData, reasons::Difference};

pub fn differences(data: &FleetData) -> ListDifferencesResponse {
    let mut differences = Vec::new();
    let mut add = |key: Option<&ObjectKey>, member: &str, difference: Difference| {
        differences.push(proto::Difference {
            service: key.and_then(service_ref),
            member: member.to_owned(),
            reason: difference.name().to_owned(),
            message: difference.to_string(),
        });
    };
    for (name, member) in data.members.iter() {
        if !member.has_reported || !member.is_live() {
            add(None, name, Difference::NotHeard);
            continue;
        }
        for (key, copy) in member.unmanaged.iter() {
            add(
                Some(key),
                name,
                Difference::UnknownCopy {
                    revision: copy.revision,
                },
            );
        }
        for key in &member.services {
            if let Some(service) = data.services.get(key)
                && let Some(copy) = service.plan.copies.get(name)
                && let Some(difference) = compare(copy, service.report(name))
            {
                add(Some(key), name, difference);
            }
        }
    }
    let in_review = data.recovery.is_restoring();
    if in_review {
        for (key, cluster) in data.clusters.iter() {
            let is_deleted = cluster.record.deleted.is_some();
            add(
                Some(&key.pinned_cluster_key()),
                &cluster.record.member,
                Difference::PinnedCluster { is_deleted },
            );
        }
    }
    for (key, route) in &data.recovery.inherited {
        for backend in &route.backends {
            let difference = Difference::InheritedRoute {
                address: backend.address.clone(),
                hosts: route.hosts.clone(),
            };
            add(Some(key), &backend.member, difference);
        }
    }
    ListDifferencesResponse { in_review, differences }
}

fn compare(planned: &PlannedCopy, report: Option<&Report>) -> Option<Difference> {
    let Some(running) = report.filter(|report| report.revision.0 > 0) else {
        return Some(Difference::MissingCopy { role: planned.role() });
    };
    if planned.is_draining() {
        Some(Difference::ToBeRemoved)
    } else if running.revision != planned.revision {
        Some(Difference::OtherRevision {
            running: running.revision,
            planned: planned.revision,
        })
    } else if running.capacity_percent != planned.capacity_percent {
        Some(Difference::OtherCapacity {
            running: running.capacity_percent,
            planned: planned.capacity_percent,
        })
    } else {
        None
    }
}
