//! Every fleet decision, as a pure function of what was asked, what was decided before, what is observed, and
//! the time. This crate does no I/O and reads no clock.
//!
//! [`plan`] runs the steps that `steps` lists. Each step is a function in `health`, `failover`, `placement`, `rollout` or
//! `traffic` that reads a `View` and returns `Decisions`. Only `draft` applies decisions, through the transitions of
//! [`PlannedCopy`]. `status` describes the result, and `scheduler` has the decisions that span services.

pub mod command;
mod decision;
mod desired;
mod draft;
mod failover;
mod fleet;
pub mod format1;
mod health;
mod observed;
mod placement;
mod plan;
pub mod reasons;
mod responses;
mod rollout;
mod scheduler;
mod status;
mod steps;
mod time;
mod traffic;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub use desired::{Catalog, Desired};
pub use fleet::{Capacity, Fleet, Inventory, Member, Members, PendingPlacement, Presence, Quota};
pub use observed::{
    DeploymentSize, Fault, FaultKind, NewClusterProbes, Observed, ObservedCopy, Probe, ReachedSplit, Report, Saturation,
};
pub use plan::{
    ApplicationRoute, CopyHealth, CopySize, Demand, DrillOrder, Endpoints, Eviction, Failover, Failovers, Failure,
    Incremental, Lifecycle, NewCluster, Overflow, Plan, PlannedCopy, Proof, Relocation, Revisions, Room, RunningCopy,
    StartupTimes, Tier, Update,
};
use rayfleet_resources::{names::MemberName, ray::Dependency};
pub use reasons::{
    Candidate, Condition, CopyReason, CopyRole, Event, Evidence, Impact, Obstacle, Phase, Refusal, SECTIONS, Verdict,
};
pub use responses::{Baseline, RequestCounts, ResponseCounts};
pub use scheduler::{FailureSimulation, PlanningOrder, place_pinned_cluster, simulate_failure};
pub use status::{Summary, events, evidence};
pub use time::Time;

pub struct Outcome {
    pub plan: Plan,
    /// One for each copy in the plan.
    pub verdicts: BTreeMap<MemberName, Verdict>,
    pub summary: Summary,
    /// The objects that each member's agent should look for.
    pub checks: BTreeMap<MemberName, BTreeSet<Dependency>>,
    /// A change in a member where the service has no copy could let it make progress.
    pub waits_for_members: bool,
    /// The member whose agent must report before a new copy can be placed.
    pub awaited: Option<MemberName>,
    /// When a timer runs out, and planning may give another result although no input has changed.
    pub replan_at: Option<Time>,
}

/// Plans one service. Pass the result to [`Fleet::record_outcome`] before planning another. Once a changed plan is
/// stored, plan again: some steps wait for the one before to be stored.
pub fn plan(desired: Desired<'_>, previous: &Plan, fleet: &Fleet, observed: &Observed, now: Time) -> Outcome {
    let mut draft = steps::assess(desired, previous, fleet, observed, now);
    steps::decide(&mut draft);
    let view = draft.view();
    Outcome {
        verdicts: view
            .copies
            .iter()
            .map(|copy| (copy.member.clone(), copy.verdict))
            .collect(),
        summary: status::summarize(view),
        checks: placement::dependencies::checks(view),
        waits_for_members: view.waits_for_members(),
        awaited: view.awaited_member().cloned(),
        replan_at: draft.replan_at(),
        plan: draft.into_plan(),
    }
}

/// The members without a copy, best first, each with what would keep the next copy from going there.
pub fn explain(desired: Desired<'_>, plan: &Plan, fleet: &Fleet, observed: &Observed, now: Time) -> Vec<Candidate> {
    let draft = steps::assess(desired, plan, fleet, observed, now);
    let view = draft.view();
    let candidate = |member: &MemberName| Candidate {
        member: member.clone(),
        obstacle: placement::candidates::obstacle(view, member, view.safe_revision()),
    };
    placement::ranking::free_members(view).map(candidate).collect()
}
