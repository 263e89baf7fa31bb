//! An agent's report on one copy.

use std::{collections::BTreeMap, mem, net::IpAddr};

use ipnet::IpNet;
use prost::Message;
use rayfleet_planner::{ApplicationRoute, DeploymentSize, Fault, FaultKind, NewCluster, ReachedSplit, Report};
use rayfleet_probe::{Address, Scheme};
use rayfleet_proto::{self as proto, CopyStatus};
use rayfleet_reasons::{Reason, member::APPLIED};
use rayfleet_resources::{
    names::{self, RevisionNumber},
    ray::Split,
};

use crate::{convert::condition, reasons::RecordProblem};

/// They are stored with the plan, and sent to every gateway. A copy with more, or longer ones, is judged as a whole.
const MAX_APPLICATIONS: usize = 64;
const MAX_APPLICATION_BYTES: usize = 512;
/// The ids of the autoscaled ones are stored with each copy. A copy with more, or longer ones, is not sized.
const MAX_DEPLOYMENTS: usize = 256;
const MAX_DEPLOYMENT_ID_BYTES: usize = 256;

#[derive(PartialEq)]
pub struct CopyReport {
    pub report: Report,
    pub rebuild: u32,
    pub needs_key: bool,
    /// An encoded `CopyStatus` with the parts that are only shown. It takes a tenth of the memory of a decoded one.
    pub details: Vec<u8>,
}

impl From<proto::CopyReport> for CopyReport {
    fn from(message: proto::CopyReport) -> Self {
        let report = for_planner(&message);
        let proto::CopyReport {
            rebuild,
            needs_key,
            conditions,
            applications,
            ..
        } = message;
        let details = CopyStatus {
            conditions,
            applications,
            ..CopyStatus::default()
        }
        .encode_to_vec();
        Self {
            report,
            rebuild,
            needs_key,
            details,
        }
    }
}

fn for_planner(message: &proto::CopyReport) -> Report {
    let refusal = message
        .conditions
        .iter()
        .find(|it| it.r#type == APPLIED && it.status == "False");
    let reported = |kind| {
        Some(Fault {
            kind,
            message: message.fault_message.clone(),
        })
    };
    let fault = match (refusal, message.fault()) {
        (Some(refusal), _) => Some(Fault {
            kind: FaultKind::Unhealthy,
            message: refusal.message.clone(),
        }),
        (None, proto::Fault::Unspecified) => None,
        (None, proto::Fault::Rejected) => reported(FaultKind::Rejected),
        (None, proto::Fault::Ailing) => reported(FaultKind::Unhealthy),
        (None, proto::Fault::Unschedulable) => reported(FaultKind::Unschedulable),
    };
    let non_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    Report {
        gone: message.gone,
        revision: RevisionNumber(message.revision),
        capacity_percent: message.capacity_percent,
        settled: message.settled,
        serving: message.serving,
        ready_replicas: message.ready_replicas,
        replicas_unknown: message.replicas_unknown,
        fault,
        is_refused: refusal.is_some(),
        ignored: non_empty(&message.ignored),
        address: non_empty(&message.address),
        grpc_address: non_empty(&message.grpc_address),
        next_address: non_empty(&message.next_address),
        wake_address: non_empty(&message.wake_address),
        behind_ingress: message.behind_ingress,
        max_ongoing_requests: message.max_ongoing_requests,
        wakes: message.wakes,
        is_disrupted: message.disrupted,
        applications: applications(&message.application_routes),
        deployments: deployments(&message.deployments),
        can_split: message.can_split,
        split: message.split.as_ref().and_then(reached_split).map(Box::new),
    }
}

/// `None` if gateways could not ask an ingress for the RayCluster by that name.
fn reached_split(reached: &proto::ReachedSplit) -> Option<ReachedSplit> {
    names::dns_label(&reached.new_cluster).ok()?;
    let split = reached.split?;
    Some(ReachedSplit {
        split: Split {
            old_percent: split.old_percent,
            new_percent: split.new_percent,
            may_switch: split.may_switch,
        },
        new_cluster: NewCluster {
            name: reached.new_cluster.clone(),
            max_ongoing_requests: reached.max_ongoing_requests,
        },
    })
}

fn deployments(sizes: &BTreeMap<String, proto::DeploymentSize>) -> Vec<(String, DeploymentSize)> {
    if sizes.len() > MAX_DEPLOYMENTS || sizes.keys().any(|id| id.len() > MAX_DEPLOYMENT_ID_BYTES) {
        return Vec::new();
    }
    let size = |size: &proto::DeploymentSize| DeploymentSize {
        target: size.target,
        running: size.running,
        is_autoscaled: size.autoscaled,
        limit: size.limit,
        startup_seconds: size.startup_seconds,
    };
    sizes.iter().map(|(id, it)| (id.clone(), size(it))).collect()
}

fn applications(routes: &[proto::ApplicationRoute]) -> Vec<ApplicationRoute> {
    if routes.len() > MAX_APPLICATIONS || routes.iter().any(|route| route.encoded_len() > MAX_APPLICATION_BYTES) {
        return Vec::new();
    }
    let application = |route: &proto::ApplicationRoute| ApplicationRoute {
        name: route.name.clone(),
        route_prefix: route.route_prefix.clone(),
        serving: route.serving,
    };
    routes.iter().map(application).collect()
}

pub fn is_tunnel(address: &str) -> bool {
    address.parse().is_ok_and(|it: Address| it.scheme() == Scheme::Tunnel)
}

/// A host name counts as outside every range, since its member could point it anywhere. Nobody dials a tunnel.
pub fn may_report(address: &str, ranges: &[IpNet]) -> bool {
    let is_allowed = |address: Address| {
        let ip = address.host_and_port().0.parse::<IpAddr>();
        ranges.is_empty()
            || address.scheme() == Scheme::Tunnel
            || ip.is_ok_and(|ip| ranges.iter().any(|range| range.contains(&ip.to_canonical())))
    };
    address.is_empty() || address.parse().is_ok_and(is_allowed)
}

pub fn drop_foreign_addresses(report: &mut proto::CopyReport, ranges: &[IpNet]) {
    let mut refused = None;
    for address in [
        &mut report.address,
        &mut report.grpc_address,
        &mut report.next_address,
        &mut report.wake_address,
    ] {
        if !may_report(address, ranges) {
            refused = Some(RecordProblem::AddressRefused {
                address: format!("{:.300}", mem::take(address)),
            });
        }
    }
    if let Some(reason) = refused {
        report
            .conditions
            .push(condition("AddressAccepted", false, reason.name(), reason.to_string()));
    }
}
