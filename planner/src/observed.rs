//! What agents, gateways and probers report about one service. None of it is stored.

use std::collections::BTreeMap;

use rayfleet_resources::ray::Dependency;

use crate::Refusal;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// By member.
    pub copies: BTreeMap<String, ObservedCopy>,
    /// Every known gateway routes by the previous plan.
    pub route_acknowledged: bool,
    /// By member: whether each object that its agent has looked for is there.
    pub dependencies: BTreeMap<String, BTreeMap<Dependency, bool>>,
    /// What the last good revision has answered.
    pub baseline: Tally,
    /// For a service with one copy: where [`crate::rehearse`] last found that its replacement would go.
    pub rehearsed: Option<Result<String, Refusal>>,
    /// By member: why, if it were lost, the copy that takes over could not grow beside those of other services.
    pub crowded_out: BTreeMap<String, Refusal>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedCopy {
    pub report: Option<Report>,
    /// One from each live prober of the copy's planned address.
    pub probes: Vec<Probe>,
    /// It is to get no traffic, but a gateway still has requests in flight on it.
    pub has_requests: bool,
    /// What it has answered since it settled on its revision.
    pub tally: Tally,
}

/// An agent's latest word on its copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub gone: bool,
    pub revision: u32,
    pub capacity_percent: u32,
    /// Ray runs exactly that revision at that capacity.
    pub settled: bool,
    pub serving: bool,
    pub ready_replicas: u32,
    /// What keeps it from settling, as opposed to a slow start, with the agent's words for it.
    pub fault: Option<(Fault, String)>,
    /// The fault is that the assignment could not be written, so `revision` is still the one before.
    pub is_refused: bool,
    /// A part of the assignment that the member's own Ray operator would not carry out.
    pub ignored: Option<String>,
    pub address: Option<String>,
    pub grpc_address: Option<String>,
    pub wake_address: Option<String>,
    /// How many times a gateway has woken it.
    pub wakes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Ray, or the agent, has given up on the revision.
    Rejected,
    /// Something crashes or cannot be had, and is being tried again.
    Ailing,
    Unschedulable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub by_gateway: bool,
    /// Nothing while the prober cannot tell yet.
    pub answers: Option<bool>,
    pub ever_answered: bool,
}

/// Answers that gateways have passed on, and how many of those had a status of 500 or above.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub answers: u64,
    pub errors: u64,
}

impl Tally {
    /// Old answers fade, so that a long calm cannot hide new errors.
    const MEMORY: u64 = 10_000;

    pub fn add(&mut self, more: Self) {
        self.answers = self.answers.saturating_add(more.answers);
        self.errors = self.errors.saturating_add(more.errors.min(more.answers));
        while self.answers > Self::MEMORY {
            (self.answers, self.errors) = (self.answers / 2, self.errors / 2);
        }
    }

    pub fn error_percent(self) -> u64 {
        (self.errors * 100).checked_div(self.answers).unwrap_or(0)
    }
}
