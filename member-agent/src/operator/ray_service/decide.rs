//! When to switch, to rotate and to give up. These are pure functions of records, health and the time.

use std::time::Duration;

use jiff::Timestamp;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::{fleet::Period, ray::healing::Healing};

use super::{
    desired::Desired,
    record::{MissedDeadline, Record, Rotations},
};
use crate::{
    kubernetes::{conditions::shorten, elapsed},
    serve::{
        health::{Health, HealthIssue, IssueKind},
        submission::Submission,
    },
};

pub const MAX_ROTATIONS: u32 = 3;
/// A fault that begins this long after the last rotation is a new one, and starts the count again.
const ROTATIONS_FORGOTTEN_AFTER: Duration = Duration::from_secs(60 * 60);

fn lasted(since: Option<Timestamp>, now: Timestamp) -> Duration {
    since.map_or(Duration::ZERO, |since| elapsed(since, now))
}

/// Brings a record's timers and flags up to date.
pub fn update_record(
    record: &mut Record,
    submission: Option<&Submission>,
    health: &Health,
    is_active: bool,
    now: Timestamp,
) {
    if let Some(submission) = submission.filter(|submission| submission.id != record.config) {
        record.config = submission.id.clone();
        record.unhealthy_since = None;
        record.failing_since = None;
    }
    let kind = health.issue.as_ref().map(|issue| issue.kind);
    record.unhealthy_since = kind.map(|_| record.unhealthy_since.unwrap_or(now));
    record.failing_since = kind
        .filter(|kind| *kind != IssueKind::Starting)
        .map(|_| record.failing_since.unwrap_or(now));
    record.has_served |= is_active && (kind.is_none() || health.can_answer());
    record.retired_at = None;
    if kind.is_none() {
        record.is_rotating = false;
        let has_replicas = health.serve.as_ref().is_some_and(|serve| serve.running_replicas > 0);
        if has_replicas && let Some(submission) = submission {
            record.proven = submission.config.applications_id();
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum HealingAction {
    Wait,
    Rotated,
    GaveUp,
    /// Nothing more will be tried, and status says this.
    Report(HealthIssue),
}

/// Decides what to do about a RayCluster that should run the spec and does not, and writes that into `record`.
pub fn heal(
    record: &mut Record,
    health: &Health,
    desired: &Desired,
    healing: &Healing,
    is_first: bool,
    now: Timestamp,
) -> HealingAction {
    let Some(issue) = &health.issue else {
        return HealingAction::Wait;
    };
    let report = |reason, lead: String| {
        HealingAction::Report(HealthIssue {
            reason,
            message: format!("{lead}: {}", issue.message),
            ..*issue
        })
    };
    // Only a second RayCluster has anything to give back. Any other must keep its pods waiting, or no node comes.
    let waits_for_nodes = record.has_served || (is_first && healing.initializing_timeout.is_none());
    if issue.reason == UnhealthyReason::NoRoom && issue.kind == IssueKind::Starting && waits_for_nodes {
        record.unhealthy_since = None;
        return HealingAction::Wait;
    }
    let deadline = match healing.initializing_timeout {
        Some(timeout) if is_first => timeout,
        _ => healing.startup_deadline,
    };
    let is_overdue = lasted(record.unhealthy_since, now) > deadline;
    let overdue = format!("it was not ready within {}", Period::from(deadline));
    if is_overdue && !record.has_served {
        let because = format!(
            "{overdue}, so its pods were removed. An edit of the spec tries again: {}",
            issue.message
        );
        record.missed_deadline = Some(MissedDeadline {
            attempt: desired.attempt.clone(),
            because: shorten(&because),
        });
        return HealingAction::GaveUp;
    }

    // A fresh RayCluster cannot help a config that has never run, or an image that has never started.
    let has_worked = match issue.kind {
        IssueKind::HeadFailing => record.has_served || record.rotations.count > 0,
        // A second RayCluster would only compete for the nodes that this one is waiting for.
        IssueKind::Starting if issue.reason == UnhealthyReason::NoRoom || health.can_answer() => false,
        _ => record.proven == desired.submission.config.applications_id(),
    };
    let is_new_fault = record
        .rotations
        .last
        .zip(record.unhealthy_since)
        .is_none_or(|(last, since)| elapsed(last, since) > ROTATIONS_FORGOTTEN_AFTER);
    let count = if is_new_fault { 0 } else { record.rotations.count };
    let wait = healing.rotate_after.saturating_mul(1 << count.min(MAX_ROTATIONS));
    // One broken application is no sign of a broken RayCluster, while the others run in it.
    let has_stayed_down = is_overdue || (lasted(record.failing_since, now) > wait && !health.answers_in_part());
    let needs_rotation = has_worked && has_stayed_down;
    if needs_rotation && count >= MAX_ROTATIONS {
        report(
            UnhealthyReason::RotationLimitReached,
            format!("{count} fresh RayClusters have not helped"),
        )
    } else if needs_rotation && desired.may_replace {
        record.is_rotating = true;
        record.rotations = Rotations {
            count: count + 1,
            last: Some(now),
        };
        HealingAction::Rotated
    } else if is_overdue {
        report(UnhealthyReason::StartupDeadlineExceeded, overdue)
    } else {
        HealingAction::Wait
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
    match &new.issue {
        None => Switch::Ready,
        Some(issue) if !record.has_served || (is_dead && issue.reason == UnhealthyReason::NoRoom) => {
            Switch::NothingToLose
        }
        Some(_) => Switch::NotYet,
    }
}
