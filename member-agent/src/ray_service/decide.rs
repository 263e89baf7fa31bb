//! When to switch, to rotate and to give up. These are pure functions of records, health and the time.

use std::time::Duration;

use jiff::Timestamp;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::{fleet::Period, ray::healing::Healing};

use super::{
    cast::Goal,
    health::{Ailment, Health, Kind},
    record::{GivenUp, Record, Rotations},
    submission::Submission,
};
use crate::kubernetes::{conditions::shorten, elapsed};

pub const MAX_ROTATIONS: u32 = 3;
/// A fault that begins this long after the last rotation is a new one, and starts the count again.
const ROTATIONS_FORGOTTEN_AFTER: Duration = Duration::from_secs(60 * 60);

fn lasted(since: Option<Timestamp>, now: Timestamp) -> Duration {
    since.map_or(Duration::ZERO, |since| elapsed(since, now))
}

/// Brings a record's timers and findings up to date.
pub fn take_note(
    record: &mut Record,
    submission: Option<&Submission>,
    health: &Health,
    is_active: bool,
    now: Timestamp,
) {
    if let Some(submission) = submission.filter(|submission| submission.id != record.config) {
        (record.config, record.unwell_since, record.failing_since) = (submission.id.clone(), None, None);
    }
    let kind = health.ailment.as_ref().map(|ailment| ailment.kind);
    record.unwell_since = kind.map(|_| record.unwell_since.unwrap_or(now));
    record.failing_since = kind.filter(|kind| *kind != Kind::Starting).map(|_| record.failing_since.unwrap_or(now));
    record.has_served |= is_active && (kind.is_none() || health.can_answer());
    record.retired_at = None;
    if kind.is_none() {
        record.is_condemned = false;
        if let Some(submission) =
            submission.filter(|_| health.serve.as_ref().is_some_and(|serve| serve.running_replicas > 0))
        {
            record.proven = submission.config.applications_id();
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Remedy {
    Wait,
    Rotated,
    GaveUp,
    /// Nothing more will be tried, and status says this.
    Report(Ailment),
}

/// What to do about the RayCluster that should run the spec, and does not. It is written into `record`.
pub fn remedy(
    record: &mut Record,
    health: &Health,
    goal: &Goal,
    healing: &Healing,
    is_first: bool,
    now: Timestamp,
) -> Remedy {
    let Some(ailment) = &health.ailment else { return Remedy::Wait };
    let report = |reason, lead: String| {
        Remedy::Report(Ailment { reason, message: format!("{lead}: {}", ailment.message), ..*ailment })
    };
    let deadline = healing.initializing_timeout.filter(|_| is_first).unwrap_or(healing.startup_deadline);
    let is_overdue = lasted(record.unwell_since, now) > deadline;
    let overdue = format!("it was not ready within {}", Period::from(deadline));
    if is_overdue && !record.has_served {
        let because =
            format!("{overdue}, so its pods were removed. An edit of the spec tries again: {}", ailment.message);
        record.given_up = Some(GivenUp { attempt: goal.attempt.clone(), because: shorten(&because) });
        return Remedy::GaveUp;
    }

    // A fresh RayCluster cannot help a config that has never run, or an image that has never started.
    let has_worked = match ailment.kind {
        Kind::HeadFailing => record.has_served || record.rotations.count > 0,
        // A second RayCluster would only compete for the nodes that this one is waiting for.
        Kind::Starting if ailment.reason == UnhealthyReason::NoRoom || health.can_answer() => false,
        _ => record.proven == goal.submission.config.applications_id(),
    };
    let is_new_fault = record
        .rotations
        .last
        .zip(record.unwell_since)
        .is_none_or(|(last, since)| elapsed(last, since) > ROTATIONS_FORGOTTEN_AFTER);
    let count = if is_new_fault { 0 } else { record.rotations.count };
    let patience = healing.rotate_after.saturating_mul(1 << count.min(MAX_ROTATIONS));
    let has_stayed_down = is_overdue || lasted(record.failing_since, now) > patience;
    match () {
        () if has_worked && has_stayed_down && count >= MAX_ROTATIONS => {
            report(UnhealthyReason::RotationLimitReached, format!("{count} fresh RayClusters have not helped"))
        }
        () if has_worked && has_stayed_down && goal.may_replace => {
            (record.is_condemned, record.rotations) = (true, Rotations { count: count + 1, last: Some(now) });
            Remedy::Rotated
        }
        () if is_overdue => report(UnhealthyReason::StartupDeadlineExceeded, overdue),
        () => Remedy::Wait,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Switch {
    NotYet,
    /// Every application runs on the new RayCluster, and an endpoint answers.
    Ready,
    /// The old one serves nobody, and may hold the GPUs that the new one needs.
    NothingToLose,
}

pub fn switch(old: (&Record, &Health), new: &Health, healing: &Healing, now: Timestamp) -> Switch {
    let (record, health) = old;
    let is_dead = health.cannot_answer() && lasted(record.failing_since, now) > healing.rotate_after;
    match &new.ailment {
        None => Switch::Ready,
        Some(ailment) if !record.has_served || (is_dead && ailment.reason == UnhealthyReason::NoRoom) => {
            Switch::NothingToLose
        }
        Some(_) => Switch::NotYet,
    }
}
