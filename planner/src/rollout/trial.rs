//! Whether the newest revision is good or bad.

use crate::{
    Failure, FaultKind, Verdict,
    decision::{CopyChange, Decision, Decisions},
    reasons::FailureCause,
    view::{CopyView, View},
};

/// Fewer errors than this are never a trend.
const MIN_ERRORS: u64 = 10;
/// Errors count against a revision at this many points above twice the last good one's rate.
const ERROR_MARGIN_PERCENT: u64 = 5;

/// A service's first good revision is the newest one whose replicas run.
pub fn find_first_good_revision<'a>(view: &View<'a>) -> Decisions<'a> {
    if view.revisions.good.is_some() {
        return Decisions::none();
    }
    let working = view.copies.iter().filter(|copy| copy.shows_revision_works());
    let Some(good) = working.map(|copy| copy.revision).max() else {
        return Decisions::none();
    };
    let mut decisions = Decisions::from(Decision::SetFirstGoodRevision(good));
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

/// Stores the good revision's error rate for as long as a trial lasts.
pub fn record_baseline<'a>(view: &View<'a>) -> Decisions<'a> {
    match (view.has_trial(), view.revisions.baseline_error_percent) {
        (true, None) => Decision::SetBaselineErrorPercent(Some(view.observed.baseline.error_percent())).into(),
        (false, Some(_)) => Decision::SetBaselineErrorPercent(None).into(),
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
        let failure = Failure {
            generation: view.desired.generation,
            cause: cause.to_string(),
        };
        decisions.push(Decision::FailRevision(view.desired.revision, failure));
    }
    decisions
}

fn cause_of_failure<'a>(
    view: &View<'a>,
    copy: &CopyView<'a>,
    decisions: &mut Decisions<'a>,
) -> Option<FailureCause<'a>> {
    let member = copy.member;
    let responses = copy.observed.responses;
    let stored_baseline = view.revisions.baseline_error_percent.unwrap_or(0);
    let baseline_percent = view.observed.baseline.error_percent().max(stored_baseline);
    if responses.errors >= MIN_ERRORS && responses.error_percent() > 2 * baseline_percent + ERROR_MARGIN_PERCENT {
        return Some(FailureCause::Errors {
            member,
            responses,
            baseline_percent,
        });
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
    if view.revision_works_elsewhere(copy) || !decisions.wait_until(since + period.duration(), view.now) {
        return None;
    }
    Some(FailureCause::Unhealthy {
        member,
        period,
        fault: copy.fault().map(|fault| fault.message.as_str()),
    })
}

/// A copy proves its revision by running it for `bake` without a break. In a relocation, it does so for each step.
pub fn bake<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in view
        .copies
        .iter()
        .filter(|copy| !copy.is_proven() && !copy.verdict.is_inconclusive())
    {
        if !runs_well(view, copy) {
            decisions.change(copy, CopyChange::ResetBake);
            continue;
        }
        if copy.baking_since().is_none() {
            decisions.change(copy, CopyChange::StartBake);
        }
        let since = copy.baking_since().unwrap_or(view.now);
        if decisions.wait_until(since + view.bake_time(), view.now)
            && let Some(change) = after_bake(view, copy)
        {
            decisions.change(copy, change);
        }
    }
    decisions
}

fn runs_well(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let has_newest = copy.revision == view.desired.revision;
    if has_newest && view.has_failed() {
        return false;
    }
    // Only replicas can prove an untried revision. That goes for a draining copy too, since it may be recalled.
    let is_untried = has_newest && view.has_trial();
    copy.shows_revision_works() || (!is_untried && copy.is_settled() && copy.verdict.is_ready())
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
        Decision::CompleteRollout(view.desired.revision).into()
    } else {
        Decisions::none()
    }
}
