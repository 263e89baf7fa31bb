//! What agents and gateways say about services, and the planner's view of that.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use prost::Message;
use rayfleet_planner::{Fault, Observed, ObservedCopy, Probe, Report, Tally};
use rayfleet_probe::Address;
use rayfleet_proto::{self as proto, CopyReport, CopyStatus, DependencyReport, InventoryUpdate};
use rayfleet_resources::{
    names::ObjectKey,
    ray::Dependency,
    scheduling::{Node, Taint},
};

use super::{Coordinator, service::Service, service_key};

/// Twice what Kubernetes supports. A member's further nodes are left out.
const MAX_NODES: usize = 10_000;

/// An agent's latest word on its copy.
#[derive(PartialEq)]
pub struct Heard {
    pub report: Report,
    pub rebuild: u32,
    /// An encoded `CopyStatus` with what is only shown, in a tenth of the memory.
    pub details: Vec<u8>,
}

impl From<CopyReport> for Heard {
    fn from(whole: CopyReport) -> Self {
        let (report, CopyReport { rebuild, conditions, applications, .. }) = (read_report(&whole), whole);
        Self {
            report,
            rebuild,
            details: CopyStatus { conditions, applications, ..CopyStatus::default() }.encode_to_vec(),
        }
    }
}

fn read_report(report: &CopyReport) -> Report {
    let refusal =
        report.conditions.iter().find(|condition| condition.r#type == "Applied" && condition.status == "False");
    let fault = match report.fault() {
        proto::Fault::Unspecified => None,
        proto::Fault::Rejected => Some(Fault::Rejected),
        proto::Fault::Ailing => Some(Fault::Ailing),
        proto::Fault::Unschedulable => Some(Fault::Unschedulable),
    };
    let valid = |address: &str| (!address.is_empty()).then(|| address.to_owned());
    let fault = fault.map(|fault| (fault, report.fault_message.clone()));
    Report {
        gone: report.gone,
        revision: report.revision,
        capacity_percent: report.capacity_percent,
        settled: report.settled,
        serving: report.serving,
        ready_replicas: report.ready_replicas,
        fault: refusal.map(|refusal| (Fault::Ailing, refusal.message.clone())).or(fault),
        is_refused: refusal.is_some(),
        ignored: Some(report.ignored.clone()).filter(|ignored| !ignored.is_empty()),
        address: valid(&report.address),
        grpc_address: valid(&report.grpc_address),
        wake_address: valid(&report.wake_address),
        wakes: report.wakes,
    }
}

/// A name counts as outside every range, since its member could point it anywhere.
pub fn may_report(address: &str, ranges: &[IpNet]) -> bool {
    let is_allowed = |address: Address| {
        let ip = address.host_and_port().0.parse::<IpAddr>();
        ranges.is_empty() || ip.is_ok_and(|ip| ranges.iter().any(|range| range.contains(&ip.to_canonical())))
    };
    address.is_empty() || address.parse().is_ok_and(is_allowed)
}

fn drop_foreign_addresses(report: &mut CopyReport, ranges: &[IpNet]) {
    let addresses = [&mut report.address, &mut report.grpc_address, &mut report.wake_address];
    let refused = addresses.into_iter().filter(|text| !may_report(text, ranges));
    if let Some(last) = refused.map(std::mem::take).last() {
        let message = format!("{last:.300} is no address that this member may report");
        let (kind, status, reason) = ("AddressAccepted".into(), "False".into(), "AddressRefused".into());
        report.conditions.push(proto::Condition { r#type: kind, status, reason, message, last_transition_time: None });
    }
}

/// Reports about anything that was not asked for are dropped or counted, which also bounds what is kept.
impl Coordinator {
    pub(super) fn hear_copies(&mut self, member: &str, reports: Vec<CopyReport>) {
        for mut report in reports {
            let (Some(key), Some(known)) = (service_key(report.service.as_ref()), self.members.get_mut(member)) else {
                continue;
            };
            drop_foreign_addresses(&mut report, &known.record.address_ranges);
            match self.services.get_mut(&key).filter(|service| service.plan.copies.contains_key(member)) {
                // The agent confirms a removal only once, and may say more before the next plan has taken note of it.
                Some(service) if service.is_confirmed_gone_from(member) => {}
                Some(service) => {
                    known.strays.remove(&key);
                    service.reports.insert(member.to_owned(), Arc::new(report.into()));
                    self.agenda.stale.extend([key]);
                }
                None => self.hear_stray(member, key, report),
            }
        }
    }

    pub(super) fn hear_dependencies(&mut self, member: &str, reports: Vec<DependencyReport>) {
        for DependencyReport { service, present, missing } in reports {
            let Some(key) = service_key(service.as_ref()) else { continue };
            let Some(Service { checks, dependencies, plan, .. }) = self.services.get_mut(&key).map(Box::as_mut) else {
                continue;
            };
            let Some(asked) = checks.get(member) else { continue };
            let found = present.into_iter().map(|it| (it, true)).chain(missing.into_iter().map(|it| (it, false)));
            let found = found.map(|(proto::Dependency { kind, name }, is_there)| (Dependency { kind, name }, is_there));
            dependencies.entry(member.to_owned()).or_default().extend(found.filter(|(it, _)| asked.contains(it)));
            self.agenda.stale.extend([key]);
            plan.copies.keys().for_each(|member| self.agenda.rehearsals.note_change_in(member));
        }
    }

    pub(super) fn hear_inventory(&mut self, member: &str, update: InventoryUpdate) {
        self.view.rooms.change_inventory(member, |inventory| {
            if update.complete {
                inventory.nodes.clear();
            }
            update.removed_nodes.iter().for_each(|name| drop(inventory.nodes.remove(name)));
            for proto::Node { name, labels, taints, free } in update.nodes {
                let taints = taints.into_iter().map(|proto::Taint { key, value, effect }| Taint { key, value, effect });
                if inventory.nodes.len() < MAX_NODES || inventory.nodes.contains_key(&name) {
                    inventory.nodes.insert(name, Node { labels, taints: taints.collect(), free });
                }
            }
            let bound = update.bound.into_iter().filter_map(|it| Some((service_key(it.service.as_ref())?, it.groups)));
            inventory.bound = bound.collect();
        });
        self.agenda.stale.extend(self.members.by_name.get(member).into_iter().flat_map(|it| it.services.clone()));
        self.agenda.note_change_in(member);
    }

    /// Until a copy has settled, its answers may be those of the revision before.
    pub(super) fn hear_answers(&mut self, key: ObjectKey, member: String, count: Tally) {
        let Some(service) = self.services.get_mut(&key) else { return };
        let Some((copy, report)) = service.plan.copies.get(&member).zip(service.report(&member)) else { return };
        if !report.settled || report.revision != copy.revision {
            return;
        }
        if service.plan.revisions.good == Some(copy.revision) {
            return service.baseline.add(count);
        }
        service.tallies.entry(member).or_default().add(count);
        self.agenda.stale.extend((count.errors > 0).then_some(key));
    }

    pub(super) fn observe(&self, key: &ObjectKey, service: &Service) -> Observed {
        let copies = service.plan.copies.iter().map(|(member, copy)| {
            let mut probes = self.gateways.probes_of(key, member, copy.serving_address());
            probes.extend(service.probers.get(member).map(|(_, prober)| {
                let liveness = prober.liveness();
                Probe { by_gateway: false, answers: liveness.answers(), ever_answered: liveness.ever_answered }
            }));
            let seen = ObservedCopy {
                report: service.report(member).cloned(),
                probes,
                has_requests: self.gateways.have_requests_on(key, member),
                tally: service.tallies.get(member).copied().unwrap_or_default(),
            };
            (member.clone(), seen)
        });
        Observed {
            copies: copies.collect(),
            route_acknowledged: self.gateways.all_acknowledged(service.route_generation),
            dependencies: service.dependencies.clone(),
            baseline: service.baseline,
            rehearsed: service.rehearsed.clone(),
            crowded_out: service.crowded_out.clone(),
        }
    }
}
