//! Every fleet decision, as a pure function of what was asked, what was decided before, what is observed, and
//! the time. There is no I/O and no clock in here.

mod candidates;
mod capacity;
pub mod command;
mod eviction;
mod fleet;
mod observed;
mod pass;
mod pinned;
mod placement;
mod plan;
mod protection;
mod refusal;
mod relocation;
mod retirement;
mod rollout;
mod room;
mod summary;
mod time;
mod traffic;
mod trial;
mod verdict;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use fleet::{Fleet, Member, Members, Presence};
pub use observed::{Fault, Observed, ObservedCopy, Probe, Report, Tally};
use pass::Pass;
pub use plan::{Failure, Plan, PlannedCopy, Reason, Revisions, Role, Tier};
pub use protection::{Fate, Rehearsal, rehearse};
use rayfleet_resources::{
    fleet::FleetServiceSpec,
    names::ObjectKey,
    ray::{Dependency, Requirements},
};
pub use refusal::{Obstacle, Refusal};
pub use room::{Inventory, Rooms};
pub use summary::{Finding, Phase, Summary};
pub use time::Time;
pub use verdict::Verdict;

/// A service's revisions, as its members would run them.
pub trait Catalog {
    /// Fails if the overrides for a member with these labels make it invalid.
    fn needs(&self, revision: u32, labels: &BTreeMap<String, String>) -> Result<Arc<Requirements>, String>;

    /// Whether its needs may have dependencies in some member. If not, the search for those to ask is spared.
    fn may_name_objects(&self, _revision: u32) -> bool {
        true
    }
}

/// What the user asked of one service.
#[derive(Clone, Copy)]
pub struct Desired<'a> {
    pub key: &'a ObjectKey,
    pub spec: &'a FleetServiceSpec,
    pub generation: u32,
    pub revision: u32,
    pub deleting: bool,
    /// Its rollout goes no further.
    pub paused: bool,
    pub catalog: &'a dyn Catalog,
}

pub type Turn = (Reverse<i32>, bool);

/// Services that are planned together take their turns in this order, lowest first. Among equals, one that is down
/// without a new copy comes before one that would only lack a standby.
pub fn turn(spec: &FleetServiceSpec) -> Turn {
    (Reverse(spec.placement.priority), spec.placement.wanted_copies() > 1)
}

pub struct Outcome {
    pub plan: Plan,
    /// One for each copy in the plan.
    pub verdicts: BTreeMap<String, Verdict>,
    pub summary: Summary,
    /// The objects that each member's agent should look for.
    pub checks: BTreeMap<String, BTreeSet<Dependency>>,
    /// A change in a member where it has no copy could let it go on.
    pub waits_for_members: bool,
    /// The member whose word a new copy waits for.
    pub awaited: Option<String>,
    /// When a timer runs out, and planning may give another result although no input has changed.
    pub replan_at: Option<Time>,
}

/// Plans one service. Tell [`Fleet::take_in`] of the result before planning another. Once a changed plan is stored,
/// plan again: some steps wait for the one before to be stored.
pub fn plan(desired: Desired<'_>, previous: &Plan, fleet: &Fleet, observed: &Observed, now: Time) -> Outcome {
    let mut pass = Pass::judge(desired, previous, fleet, observed, now);
    pass.decide();
    pass.into_outcome()
}

/// For each member without a copy, best first: what would keep the next copy from going there, if anything.
pub fn explain(
    desired: Desired<'_>,
    plan: &Plan,
    fleet: &Fleet,
    observed: &Observed,
    now: Time,
) -> Vec<(String, Option<Obstacle>)> {
    let pass = Pass::judge(desired, plan, fleet, observed, now);
    let revision = pass.safe_revision();
    pass.free_members().map(|member| (member.to_owned(), pass.obstacle(member, revision))).collect()
}

impl Pass<'_> {
    fn decide(&mut self) {
        if self.desired.deleting {
            self.drain_all();
            return self.finish_drains();
        }
        self.judge_revision();
        self.follow_relocation();
        self.evict();
        self.recall_if_nothing_else_serves();
        self.fill_active_roles();
        self.fail_back();
        self.place_missing_copies();
        self.demote_excess_actives();
        self.drain_surplus();
        self.roll_out();
        self.share_traffic();
        self.set_capacities();
        self.finish_drains();
    }
}
