//! What a copy's responses say of the revision that is on trial.

use std::time::Duration;

use crate::{
    Baseline, Proof, ResponseCounts, Time,
    decision::Decisions,
    reasons::Symptom,
    view::{CopyView, View},
};

/// A revision that has soundly answered this many requests needs no further ones.
const ENOUGH_ANSWERS: u64 = 20;
/// A bake that waits for answers, or for a replica, ends after this long all the same.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// A service has no traffic once no gateway has had a request for this long.
const IDLE_AFTER: Duration = Duration::from_secs(30);

/// This many bad responses are a trend at any time.
const CLEAR_TREND: u64 = 10;
/// This many are one when no more will come, or when a gateway has found that another copy does better.
const WEAK_TREND: u64 = 3;
/// Bad responses count against a revision at this many points above twice the last good one's rate.
const ERROR_MARGIN_PERCENT: u64 = 5;
const NOT_FOUND_MARGIN_PERCENT: u64 = 10;
/// Speed has collapsed when responses take this many times as long as before, and this much longer.
const SLOWDOWN_FACTOR: u64 = 5;
const SLOWDOWN_MILLIS: u64 = 1000;

pub(super) enum Judgement {
    Failed(Symptom),
    Undecided,
    /// The copy's bake may end.
    Passed(Proof),
}

/// `baking_since` is `None` for a copy that is not baking, which can only fail.
pub(super) fn judge(
    view: &View<'_>,
    copy: &CopyView<'_>,
    baking_since: Option<Time>,
    decisions: &mut Decisions<'_>,
) -> Judgement {
    let responses = copy.observed.responses;
    let baseline = Baseline::of(view.observed.baseline).max(view.revisions.baseline.unwrap_or_default());
    let excess = excess(responses, baseline);
    let is_outlier = match copy.incremental {
        Some(_) => copy.observed.new_cluster.fails_requests,
        None => copy.fails_requests(),
    };
    let trend = if is_outlier { WEAK_TREND } else { CLEAR_TREND };
    if let Some((symptom, _)) = excess.filter(|(_, count)| *count >= trend) {
        return Judgement::Failed(symptom);
    }
    let Some(since) = baking_since.filter(|since| decisions.wait_until(*since + view.bake_time(), view.now)) else {
        return Judgement::Undecided;
    };

    let proof = proof(view, copy);
    let is_convincing = is_enough(proof) && excess.is_none();
    let has_all_there_is = proof != Proof::NoReplica && is_idle(view, decisions) && view.observed.route_acknowledged;
    if !is_convincing && !has_all_there_is && !decisions.wait_until(since + LONGEST_WAIT, view.now) {
        return Judgement::Undecided;
    }
    let excess = excess.filter(|(_, count)| *count >= WEAK_TREND || responses.sound() == 0);
    match excess.map(|(symptom, _)| symptom).or(slowdown(responses, baseline)) {
        Some(symptom) => Judgement::Failed(symptom),
        None => Judgement::Passed(proof),
    }
}

/// Whether some copy has passed its bake with so many answers that no other needs a share of the traffic.
pub fn has_enough(view: &View<'_>) -> bool {
    view.revisions.proof_of(view.desired.revision).is_some_and(is_enough)
}

fn is_enough(proof: Proof) -> bool {
    proof >= Proof::Requests(ENOUGH_ANSWERS)
}

pub fn is_idle(view: &View<'_>, decisions: &mut Decisions<'_>) -> bool {
    let last_request = view.observed.last_request;
    last_request.is_none_or(|last| decisions.wait_until(last + IDLE_AFTER, view.now))
}

/// The best that this copy, or any other with the same revision, has shown.
fn proof(view: &View<'_>, copy: &CopyView<'_>) -> Proof {
    let peers = view.copies.iter().filter(|other| other.revision == copy.revision);
    let answers: u64 = peers.map(|peer| peer.observed.responses.sound()).sum();
    let own = own_proof(view, copy, answers);
    view.revisions.proof_of(copy.revision).map_or(own, |it| it.max(own))
}

pub fn own_proof(view: &View<'_>, copy: &CopyView<'_>, answers: u64) -> Proof {
    if answers > 0 {
        Proof::Requests(answers)
    } else if copy.report().is_none_or(|report| report.ready_replicas == 0) {
        Proof::NoReplica
    } else if view.desired.spec.health.probe.is_some() {
        // A copy settles on a new config only once it has passed the probe.
        Proof::Probe
    } else {
        Proof::Replicas
    }
}

/// For a drill: whether a copy that has had requests `since` has answered enough of them, or no more are to be had.
pub fn has_shown_all_it_can(view: &View<'_>, copy: &CopyView<'_>, since: Time, decisions: &mut Decisions<'_>) -> bool {
    copy.observed.responses.sound() >= ENOUGH_ANSWERS
        || is_idle(view, decisions)
        || decisions.wait_until(since + LONGEST_WAIT, view.now)
}

/// For a drill: one bad response is enough to stop it, unless the service gives some anyway.
pub fn first_harm(view: &View<'_>, copy: &CopyView<'_>) -> Option<Symptom> {
    let usual = view.observed.baseline;
    let (symptom, count) = excess(copy.observed.responses, Baseline::of(usual))?;
    let is_new = matches!(symptom, Symptom::Errors { .. }) && usual.errors == 0;
    (is_new || count >= CLEAR_TREND).then_some(symptom)
}

/// The highest rate that is no worse than `before`. Twice a high rate could never be passed.
fn limit(before: u64, margin: u64) -> u64 {
    (2 * before + margin).min(before.midpoint(100))
}

/// The kind of bad response that is more common than it was, and how many of those there are.
fn excess(responses: ResponseCounts, baseline: Baseline) -> Option<(Symptom, u64)> {
    let ResponseCounts {
        total,
        errors,
        not_found,
        ..
    } = responses;
    let of_errors = Some(baseline.error_percent)
        .filter(|before| responses.percent(errors) > limit(*before, ERROR_MARGIN_PERCENT))
        .map(|percent_before| Symptom::Errors {
            errors,
            total,
            percent_before,
        });
    let of_not_found = baseline
        .not_found_percent
        .filter(|before| responses.percent(not_found) > limit(*before, NOT_FOUND_MARGIN_PERCENT))
        .map(|percent_before| Symptom::NotFound {
            not_found,
            total,
            percent_before,
        });
    let both = [of_errors.zip(Some(errors)), of_not_found.zip(Some(not_found))];
    both.into_iter().flatten().max_by_key(|(_, count)| *count)
}

/// It is judged only at the end of a bake, since the first requests may have to warm a model up.
fn slowdown(responses: ResponseCounts, baseline: Baseline) -> Option<Symptom> {
    let (millis, millis_before) = (responses.typical_millis.round() as u64, baseline.typical_millis?);
    let limit = (millis_before * SLOWDOWN_FACTOR).max(millis_before + SLOWDOWN_MILLIS);
    (responses.timed >= WEAK_TREND && millis >= limit).then_some(Symptom::Slow { millis, millis_before })
}
