//! Every fleet decision, as a pure function of what was asked, what was decided before, what is observed, and
//! the time. There is no I/O and no clock in here.

mod observed;
mod pass;
mod placement;
mod plan;
mod retirement;
mod rollout;
mod summary;
mod time;
mod traffic;
mod verdict;

use std::collections::BTreeMap;

pub use observed::{Member, Members, Observed, ObservedCopy, Presence, Probe, Report};
use pass::Pass;
pub use plan::{Plan, PlannedCopy, Reason, Role, Tier};
use rayfleet_resources::fleet::FleetServiceSpec;
pub use summary::{Finding, Phase, Summary};
pub use time::Time;
pub use verdict::Verdict;

/// What the user asked of one service.
#[derive(Clone, Copy)]
pub struct Desired<'a> {
    pub spec: &'a FleetServiceSpec,
    pub revision: u32,
    pub deleting: bool,
}

pub struct Outcome {
    pub plan: Plan,
    /// One for each copy in the plan.
    pub verdicts: BTreeMap<String, Verdict>,
    pub summary: Summary,
    /// When a timer runs out, and planning may give another result although no input has changed.
    pub replan_at: Option<Time>,
}

/// Plans one service. Once a changed plan is stored, plan again: some steps wait for the one before to be stored.
pub fn plan(desired: Desired<'_>, previous: &Plan, members: &Members, observed: &Observed, now: Time) -> Outcome {
    let mut pass = Pass::judge(desired, previous, members, observed, now);
    if desired.deleting {
        pass.drain_all();
    } else {
        pass.recall_if_nothing_else_serves();
        pass.fill_active_roles();
        pass.fail_back();
        pass.place_missing_copies();
        pass.demote_excess_actives();
        pass.drain_surplus();
        pass.share_traffic();
        pass.set_capacities();
        pass.roll_out();
    }
    pass.finish_drains();
    pass.into_outcome()
}
