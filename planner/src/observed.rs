//! What agents, gateways and probers report about one service. None of it is stored.

use std::{collections::BTreeMap, time::Duration};

use rayfleet_resources::{
    names::{MemberName, RevisionNumber},
    ray::{Dependency, Split},
};

use crate::{ApplicationRoute, NewCluster, Refusal, RequestCounts, ResponseCounts, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub copies: BTreeMap<MemberName, ObservedCopy>,
    /// Every known gateway routes by the previous plan.
    pub route_acknowledged: bool,
    /// The names of some of the gateway replicas that do not.
    pub awaited_gateways: Vec<String>,
    /// Whether each object that a member's agent has looked for exists.
    pub dependencies: BTreeMap<MemberName, BTreeMap<Dependency, bool>>,
    /// The responses of the last good revision.
    pub baseline: ResponseCounts,
    /// When a gateway last had a request for the service.
    pub last_request: Option<Time>,
    /// The service's requests since its drill began.
    pub requests_in_drill: RequestCounts,
    /// The same for a real failover, from a few seconds before it was noticed.
    pub requests_in_failover: RequestCounts,
    /// For a service with one copy: where [`crate::simulate_failure`] last found that its replacement would go.
    pub simulated_replacement: Option<Result<MemberName, Refusal>>,
    /// Why, if that member were lost, the copy that takes over could not grow beside the copies of other services.
    pub growth_refusals: BTreeMap<MemberName, Refusal>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedCopy {
    pub report: Option<Report>,
    /// One from each live prober of the copy's planned address.
    pub probes: Vec<Probe>,
    /// The copy is to get no traffic, but a gateway still has requests in flight on it.
    pub has_requests: bool,
    /// The responses that the copy has given with a revision on trial, or in a drill.
    pub responses: ResponseCounts,
    pub saturation: Saturation,
    pub new_cluster: NewClusterProbes,
}

/// What gateways find of the second RayCluster in an incremental update.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NewClusterProbes {
    /// Some gateway reaches the copy, but not that RayCluster.
    pub is_missed: bool,
    /// Some gateway sees it fail, or not answer, the requests that are answered elsewhere.
    pub fails_requests: bool,
}

/// For how long a copy has had less capacity than it needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Saturation {
    /// The first and the last time that gateways found the copy full, with no gap of [`Self::GAP`] in between.
    pub full: Option<(Time, Time)>,
    /// Since when its agent has said that Ray cannot place replicas.
    pub short_since: Option<Time>,
}

impl Saturation {
    pub const GAP: Duration = Duration::from_secs(10);

    /// Returns whether the copy has only now become full.
    pub fn record_full(&mut self, now: Time) -> bool {
        let ongoing = self.full.filter(|(_, last)| now < *last + Self::GAP);
        self.full = Some((ongoing.map_or(now, |(first, _)| first), now));
        ongoing.is_none()
    }

    pub fn record_shortage(&mut self, is_short: bool, now: Time) {
        self.short_since = is_short.then(|| self.short_since.unwrap_or(now));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeploymentSize {
    /// How many replicas Ray wants.
    pub target: u32,
    pub running: u32,
    pub is_autoscaled: bool,
    /// The most replicas that a higher minimum can lead to. 0 if the deployment's minimum cannot be raised.
    pub limit: u32,
    /// 0 if it is not known.
    pub startup_seconds: u32,
}

/// An agent's latest report on its copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub gone: bool,
    pub revision: RevisionNumber,
    pub capacity_percent: u32,
    /// Ray runs exactly that revision at that capacity.
    pub settled: bool,
    pub serving: bool,
    pub ready_replicas: u32,
    /// The agent has not counted the replicas since it started.
    pub replicas_unknown: bool,
    /// What keeps the copy from settling. A slow start is not a fault.
    pub fault: Option<Fault>,
    /// The fault is that the assignment could not be written, so `revision` is still the one before.
    pub is_refused: bool,
    /// A part of the assignment that the member's own Ray operator would not carry out.
    pub ignored: Option<String>,
    pub address: Option<String>,
    pub grpc_address: Option<String>,
    pub next_address: Option<String>,
    pub wake_address: Option<String>,
    pub behind_ingress: bool,
    /// 0 if it is not known.
    pub max_ongoing_requests: u32,
    /// How many times a gateway has woken the copy.
    pub wakes: u32,
    /// Kubernetes is evicting the head, or many of the workers.
    pub is_disrupted: bool,
    /// Empty unless there are several.
    pub applications: Vec<ApplicationRoute>,
    /// By the deployment's id. Empty while Ray cannot be asked, or has not built the applications.
    pub deployments: Vec<(String, DeploymentSize)>,
    /// The agent can take an update in steps.
    pub can_split: bool,
    /// Set while both RayClusters are as a step has asked.
    pub split: Option<Box<ReachedSplit>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReachedSplit {
    pub split: Split,
    pub new_cluster: NewCluster,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    /// The agent's description, for people.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Ray, or the agent, has given up on the revision.
    Rejected,
    /// Something crashes or cannot be fetched, and is being retried.
    Unhealthy,
    Unschedulable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub by_gateway: bool,
    /// `None` while the prober cannot tell yet.
    pub answers: Option<bool>,
    pub ever_answered: bool,
    /// The gateway sees the copy fail, or not answer, the requests that another copy answers.
    pub fails_requests: bool,
}
