//! What changed between two plans, and on what evidence.

use std::time::Duration;

use rayfleet_reasons::{Reason, reasons};
use rayfleet_resources::{
    fleet::Period,
    names::{MemberName, RevisionNumber},
    ray::Split,
};

use super::{CopyReason, CopyRole, FailoverResult};
use crate::Eviction;

/// The changes of one copy, or one change of the whole service. `Display` gives the event's message.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// `None` for a change of the whole service.
    pub member: Option<MemberName>,
    /// The most important change.
    pub change: PlanChange,
    pub other_changes: Vec<PlanChange>,
    /// Empty if there is none.
    pub evidence: String,
}

impl Event {
    /// The event's `reason`.
    pub fn name(&self) -> &'static str {
        match &self.change {
            PlanChange::Placed { reason, .. } | PlanChange::RoleChanged { reason, .. } => reason.name(),
            PlanChange::Evicted(cause) => CopyReason::from(*cause).name(),
            PlanChange::EvictionCancelled => CopyReason::MoveCancelled.name(),
            PlanChange::Other(reason) => reason.name(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PlanChange {
    Placed {
        reason: CopyReason,
        role: CopyRole,
        revision: RevisionNumber,
        capacity_percent: u32,
    },
    RoleChanged {
        reason: CopyReason,
        from: CopyRole,
        to: CopyRole,
    },
    Evicted(Eviction),
    EvictionCancelled,
    /// A change that has a reason of its own, and not the copy's.
    Other(EventReason),
}

reasons! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum EventReason {
        /// A revision has failed, and is not tried again until the spec changes.
        #[action = "Read the cause in the event's evidence, correct the spec, and apply it."]
        RevisionFailed { revision: RevisionNumber } = "RevisionFailed",
        /// A revision has become the last good one, which failovers and rollbacks use.
        #[action = "Nothing."]
        RevisionGood { revision: RevisionNumber } = "RevisionGood",
        /// A copy's member has been away for so long that the copy no longer counts, and another is placed.
        #[action = "Restore the member, or remove it with `rayfleet delete member`."]
        GivenUp = "GivenUp",
        /// A copy's requests have ended or have had their time, and its agent is told to delete it.
        #[action = "Nothing."]
        Drained = "Drained",
        /// A copy was given another revision, in the same RayCluster or in another.
        #[action = "Nothing."]
        RevisionChanged { from: RevisionNumber, to: RevisionNumber, in_another_cluster: bool } = "RevisionChanged",
        /// A copy's share of the traffic has changed.
        #[action = "If that is unexpected, read the evidence of the copy that lost traffic."]
        TrafficMoved { from: u32, to: u32 } = "TrafficMoved",
        /// A copy has begun, or has ceased, to get a small share of the traffic so that its revision can be judged, or
        /// for a drill.
        #[action = "Nothing."]
        CanaryChanged { percent: u32 } = "CanaryChanged",
        /// An incremental update has changed the sizes of a copy's two RayClusters, or the new one's share of its traffic.
        #[action = "Nothing."]
        StepTaken { split: Split, traffic_percent: u32 } = "StepTaken",
        /// A copy was told to run more or fewer replicas.
        #[action = "Nothing."]
        CapacityChanged { from: u32, to: u32 } = "CapacityChanged",
        /// A standby runs at full capacity because the other copies are full, or no longer does.
        #[action = "If this is common, raise `placement.active` or the service's replicas."]
        OverflowChanged { takes_overflow: bool } = "OverflowChanged",
        /// A copy has no room, so copies of lower priority in its member give way.
        #[action = "Nothing. Each of those services has a `Preempted` event."]
        Preempting { copies: usize } = "Preempting",
        /// A drill has begun on the schedule in `spec.drill`.
        #[action = "Follow it with `rayfleet get drills`."]
        DrillScheduled = "DrillScheduled",
        /// A drill has ended, and has put everything back. The evidence has the report's figures.
        #[action = "If it has failed, mend the cause and drill again."]
        DrillEnded { result: FailoverResult, message: String } = "DrillEnded",
        /// A real failover has ended. The evidence has the report's figures.
        #[action = "Nothing."]
        FailoverEnded { result: FailoverResult, message: String } = "FailoverEnded",
        /// A copy has left the plan, because it was deleted or its member was removed from the fleet.
        #[action = "If its member was removed, the copy still runs there. Delete it by hand."]
        CopyGone = "CopyGone",
    }
}

/// What the probers and the agent say about a copy.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub probers: usize,
    /// How many of the probers get an answer.
    pub answered: usize,
    pub agent: AgentEvidence,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AgentEvidence {
    MemberRemoved,
    SilentFor(Duration),
    NoReport,
    Reported {
        serving_replicas: u32,
        fault: Option<String>,
    },
}

/// Why a revision has failed. The plan stores the text.
pub(crate) enum FailureCause<'a> {
    Responses {
        member: &'a MemberName,
        symptom: Symptom,
    },
    Rejected {
        member: &'a MemberName,
        fault: &'a str,
    },
    /// `fault` is `None` if only the probes fail.
    Unhealthy {
        member: &'a MemberName,
        period: Period,
        fault: Option<&'a str>,
    },
}

/// How a revision's responses are worse than those of the last good one.
#[derive(Clone, Copy)]
pub(crate) enum Symptom {
    Errors {
        errors: u64,
        total: u64,
        percent_before: u64,
    },
    NotFound {
        not_found: u64,
        total: u64,
        percent_before: u64,
    },
    Slow {
        millis: u64,
        millis_before: u64,
    },
}
