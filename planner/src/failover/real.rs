//! Keeps the report on a real failover. Nothing here changes what the failover does.

use std::time::Duration;

use crate::{
    Failover, Presence, Verdict,
    decision::{Decision, Decisions},
    reasons::{FailoverEnd, FailoverStep},
    view::{CopyView, View},
};

/// The requests that a failover has held or sent again are counted only when they end.
const HOLD: Duration = Duration::from_secs(10);
/// A gateway that has not confirmed by then is most likely gone.
const LONGEST_TAKEOVER: Duration = Duration::from_secs(120);
/// An agent that had been silent for longer says nothing about when the copy failed.
const LONGEST_DETECTION: Duration = Duration::from_secs(30);

pub fn track<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some(mut failover) = view.failovers.real.as_deref().cloned().or_else(|| notice(view)) else {
        return decisions;
    };
    failover.counts_are_partial |= super::has_restarted(view);
    date_from_silence(view, &mut failover);
    let mut failovers = view.failovers.clone();
    if go_on(view, &mut failover, &mut decisions) {
        failovers.file(failover, view.observed.requests_in_failover, view.now);
    } else {
        failovers.real = Some(failover.into());
    }
    if failovers != view.failovers {
        decisions.push(Decision::SetFailovers(failovers.into()));
    }
    decisions
}

/// A copy that fails with a revision on trial is a matter for the rollout.
fn notice(view: &View<'_>) -> Option<Failover> {
    let has_just_failed = |copy: &&CopyView<'_>| {
        let was_serving = copy.before.is_some_and(|it| it.weight > 0 && it.health.can_serve);
        was_serving && (copy.verdict == Verdict::Lost || (copy.verdict == Verdict::Failing && copy.is_proven()))
    };
    let lost = view
        .copies
        .iter()
        .find(has_just_failed)
        .filter(|_| !view.desired.deleting)?;
    Some(Failover::begin(None, lost.revision, lost.member, view.now))
}

/// Gateways may find a dead member before its agent counts as silent. Its last heartbeat then shows when it died.
fn date_from_silence(view: &View<'_>, failover: &mut Failover) {
    let is_dated = failover
        .steps
        .first()
        .is_some_and(|(step, _)| *step == FailoverStep::Detect);
    if let Some(Presence::Silent { since }) = view.copy_in(&failover.lost).map(|lost| lost.presence)
        && (failover.began - LONGEST_DETECTION..failover.began).contains(&since)
        && !is_dated
    {
        failover.steps.insert(0, (FailoverStep::Detect, failover.began));
        failover.began = since;
    }
}

/// Enters the next step if the present one is done. Returns whether the failover has ended.
fn go_on(view: &View<'_>, failover: &mut Failover, decisions: &mut Decisions<'_>) -> bool {
    let since = failover.since();
    match failover.step {
        FailoverStep::Start => {
            let serving = view.preferred_first(|copy| copy.weight > 0 && copy.health.can_serve);
            let members: Vec<_> = serving.iter().map(|copy| copy.member.clone()).collect();
            let end = if view.desired.deleting {
                FailoverEnd::ServiceDeleted
            } else if members.is_empty() {
                return false;
            } else if members.contains(&failover.lost) {
                FailoverEnd::Recovered
            } else {
                failover.stand_ins.clone_from(&members);
                FailoverEnd::Completed { members }
            };
            failover.conclude(end.result(), end.to_string());
            failover.enter(FailoverStep::Takeover, view.now);
            false
        }
        FailoverStep::Takeover => {
            if view.observed.route_acknowledged || decisions.wait_until(since + LONGEST_TAKEOVER, view.now) {
                failover.enter(FailoverStep::Hold, view.now);
            }
            false
        }
        _ => decisions.wait_until(since + HOLD, view.now),
    }
}
