//! The steps of planning, in their order. Each step sees what the steps before it decided.

use crate::{
    Desired, Fleet, Observed, Plan, Time,
    draft::Draft,
    failover::{drill, real, schedule},
    health,
    placement::{eviction, failback, new_copies, overflow, preemption, removal, roles, waiting},
    rollout::{incremental, relocation, trial, updates},
    traffic::{canary, demand, scaling, weights},
};

/// Takes in what was observed, and gives each copy its verdict. No role, revision or weight changes.
pub(crate) fn assess<'a>(
    desired: Desired<'a>,
    previous: &'a Plan,
    fleet: &'a Fleet,
    observed: &'a Observed,
    now: Time,
) -> Draft<'a> {
    let mut draft = Draft::new(desired, previous, fleet, observed, now);
    draft.run(eviction::expire_avoided_members);
    draft.run(health::record_reports);
    draft.run(health::judge_copies);
    draft.run(health::startup::record);
    draft
}

pub(crate) fn decide(draft: &mut Draft<'_>) {
    draft.run(drill::advance);
    if draft.view().desired.deleting {
        draft.run(removal::drain_all);
    } else {
        draft.run(schedule::start_if_due);
        judge_revision(draft);
        place(draft);
        draft.run(updates::update_without_waiting);
        draft.run(updates::update_next);
        draft.run(weights::share_traffic);
        draft.run(canary::give_share);
        draft.run(scaling::scale_copies);
        draft.run(demand::measure);
        draft.run(demand::follow);
    }
    draft.run(real::track);
    draft.run(preemption::take_room);
    draft.run(waiting::report);
    draft.run(removal::forget_gone);
    draft.run(removal::remove_drained);
}

fn judge_revision(draft: &mut Draft<'_>) {
    draft.run(trial::find_first_good_revision);
    draft.run(trial::record_baseline);
    draft.run(trial::detect_failure);
    draft.run(trial::mark_failed_copies);
    draft.run(incremental::take_steps);
    draft.run(trial::bake);
    draft.run(trial::complete_rollout);
    draft.run(relocation::finish);
}

fn place(draft: &mut Draft<'_>) {
    draft.run(preemption::give_way);
    draft.run(eviction::keep_recovered);
    draft.run(eviction::cancel_failed_command);
    draft.run_for_each(eviction::unhealthy_copies(draft.view()), eviction::evict_if_overdue);
    draft.run(removal::recall_if_nothing_else_serves);
    draft.run(roles::promote_standbys);
    draft.run(roles::restore_returned);
    draft.run_for_each(failback::candidates(draft.view()), failback::fail_back_if_steady);
    draft.run(waiting::swap_with_standbys);
    draft.run(overflow::keep_track);
    draft.run(overflow::release);
    draft.run_while_placing(new_copies::place_one);
    draft.run(overflow::grow);
    draft.run(roles::demote_excess_actives);
    draft.run(removal::drain_surplus);
}
