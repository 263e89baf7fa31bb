//! Whether the newest revision is good or bad.

use super::evidence::{self, Judgement};
use crate::{
    Baseline, FaultKind, Verdict,
    decision::{CopyChange, Decision, Decisions},
    reasons::FailureCause,
    view::{CopyView, View},
};

/// A service's first good revision is the newest one that Ray runs.
pub fn find_first_good_revision<'a>(view: &View<'a>) -> Decisions<'a> {
    if view.revisions.good.is_some() {
        return Decisions::none();
    }
    let working = view.copies.iter().filter(|copy| copy.shows_revision_works());
    let Some(good) = working.map(|copy| copy.revision).max() else {
        return Decisions::none();
    };
    let mut decisions = Decisions::from(Decision::SetGoodRevision(good));
    // These counted as proven only because no revision was good yet.
    for copy in view
        .copies
        .iter()
        .filter(|copy| copy.revision > good && copy.is_proven())
    {
        decisions.change(copy, CopyChange::ResetBake);
    }
    decisions
}

/// Stores how the good revision answers, for as long as a trial lasts.
pub fn record_baseline<'a>(view: &View<'a>) -> Decisions<'a> {
    match (view.has_trial(), view.revisions.baseline) {
        (true, None) => Decision::SetBaseline(Some(Baseline::of(view.observed.baseline))).into(),
        (false, Some(_)) => Decision::SetBaseline(None).into(),
        (true, Some(_)) | (false, None) => Decisions::none(),
    }
}

/// Fails the newest revision as soon as one copy shows that it is bad.
pub fn detect_failure<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let mut on_trial = view
        .copies
        .iter()
        .filter(|copy| copy.is_live() && view.is_on_trial(copy));
    if let Some(cause) = on_trial.find_map(|copy| cause_of_failure(view, copy, &mut decisions)) {
        decisions.push(Decision::FailRevision(view.desired.revision, cause.to_string()));
    }
    decisions
}

fn cause_of_failure<'a>(
    view: &View<'a>,
    copy: &CopyView<'a>,
    decisions: &mut Decisions<'a>,
) -> Option<FailureCause<'a>> {
    let member = copy.member;
    if let Judgement::Failed(symptom) = evidence::judge(view, copy, copy.baking_since(), decisions) {
        return Some(FailureCause::Responses { member, symptom });
    }
    if let Some(fault) = copy.fault() {
        match fault.kind {
            FaultKind::Rejected => {
                return Some(FailureCause::Rejected {
                    member,
                    fault: &fault.message,
                });
            }
            FaultKind::Unschedulable => return None,
            FaultKind::Unhealthy => {}
        }
    }
    let since = copy.health.unhealthy_since?;
    let period = view.desired.spec.failover.app_after;
    let is_excused = view.revision_works_elsewhere(copy) || copy.has_member_fault();
    if is_excused || !decisions.wait_until(since + period.duration(), view.now) {
        return None;
    }
    Some(FailureCause::Unhealthy {
        member,
        period,
        fault: copy.fault().map(|fault| fault.message.as_str()),
    })
}

/// Notes which copies answer with a revision that is being rolled back. Each may go on doing so for a while after it
/// has been given the good one.
pub fn mark_failed_copies<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        // The old RayCluster of an incremental update has the copy's address, and takes all the traffic back.
        let is_beside_old = copy.incremental.as_ref().is_some_and(|it| !it.split.may_switch);
        let runs_failed_revision = if is_beside_old {
            copy.runs_failed_revision
        } else if view.awaits_rollback(copy) {
            let has_run = copy.is_proven() || copy.baking_since().is_some() || copy.is_settled();
            copy.runs_failed_revision || has_run || copy.observed.responses.total > 0
        } else {
            copy.runs_failed_revision && (!copy.is_settled() || view.revisions.failures.contains_key(&copy.revision))
        };
        if runs_failed_revision != copy.runs_failed_revision {
            decisions.change(copy, CopyChange::SetRunsFailedRevision(runs_failed_revision));
        }
    }
    decisions
}

/// A copy proves its revision by running it for `bake` without a break, and an untried one also by its responses. In a
/// relocation, it does so for each step.
pub fn bake<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in view
        .copies
        .iter()
        .filter(|copy| !copy.is_proven() && !copy.verdict.is_inconclusive() && copy.incremental.is_none())
    {
        if !runs_well(view, copy) {
            decisions.change(copy, CopyChange::ResetBake);
            continue;
        }
        if copy.baking_since().is_none() {
            decisions.change(copy, CopyChange::StartBake);
        }
        let Some(change) = after_bake(view, copy) else { continue };
        let since = copy.baking_since().unwrap_or(view.now);
        if !view.is_untried(copy) {
            if decisions.wait_until(since + view.bake_time(), view.now) {
                decisions.change(copy, change);
            }
        } else if let Judgement::Passed(proof) = evidence::judge(view, copy, Some(since), &mut decisions) {
            decisions.push(Decision::AddProof(copy.revision, proof));
            decisions.change(copy, change);
        }
    }
    decisions
}

fn runs_well(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    if copy.revision == view.desired.revision && view.has_failed() {
        return false;
    }
    copy.shows_revision_works() || (!view.is_untried(copy) && copy.is_settled() && copy.verdict.is_ready())
}

/// `None` while a freeze or a pause holds a relocation at its step.
fn after_bake(view: &View<'_>, copy: &CopyView<'_>) -> Option<CopyChange> {
    let Some(relocation) = copy.relocation() else {
        return Some(CopyChange::Prove);
    };
    let is_on_trial = view.is_on_trial(copy);
    if view.fleet.is_frozen || (view.desired.paused && is_on_trial) {
        return None;
    }
    // A standby has no traffic to shift in steps.
    let replaces_active = view.copy_in(&relocation.from).is_some_and(|source| source.is_active());
    let has_next_step = relocation.step + 1 < view.desired.spec.rollout.steps.len();
    Some(if is_on_trial && replaces_active && has_next_step {
        CopyChange::AdvanceRelocation
    } else {
        CopyChange::Prove
    })
}

/// The newest revision is good once every copy that can be reached has proven it.
pub fn complete_rollout<'a>(view: &View<'a>) -> Decisions<'a> {
    let has_passed = |copy: &CopyView<'_>| view.is_on_trial(copy) && copy.is_proven();
    let is_behind =
        |copy: &CopyView<'_>| view.is_in_rollout(copy) && copy.is_live() && !copy.awaits_room() && !has_passed(copy);
    let is_unreported = |copy: &CopyView<'_>| copy.verdict == Verdict::Unknown && !copy.health.given_up;
    if view.any(has_passed) && !view.any(|copy| copy.is_relocating() || is_behind(copy) || is_unreported(copy)) {
        Decision::SetGoodRevision(view.desired.revision).into()
    } else {
        Decisions::none()
    }
}
