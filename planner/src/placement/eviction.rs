//! Replaces a copy that keeps failing, or cannot be scheduled, although its member is there.

use std::time::Duration;

use rayfleet_resources::names::MemberName;

use super::candidates;
use crate::{
    Eviction, FaultKind, Lifecycle, Refusal, Verdict,
    decision::{CopyChange, Decision, Decisions},
    reasons::ServiceObstacle,
    view::{CopyView, View},
};

/// For this long, a member in which a copy stayed unschedulable gets no other copy of that service.
const AVOID_FOR: Duration = Duration::from_secs(30 * 60);

pub fn expire_avoided_members<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for (member, until) in &view.avoided {
        if decisions.wait_until(*until, view.now) {
            decisions.push(Decision::StopAvoidingMember(member.clone()));
        }
    }
    decisions
}

fn is_evicted_as_unhealthy(copy: &CopyView<'_>) -> bool {
    matches!(
        copy.lifecycle(),
        Lifecycle::Evicted {
            cause: Eviction::ApplicationFailing | Eviction::Unschedulable,
            ..
        }
    )
}

fn is_evicted_by_command(copy: &CopyView<'_>) -> bool {
    matches!(
        copy.lifecycle(),
        Lifecycle::Evicted {
            cause: Eviction::ManualFailover | Eviction::FailedBack,
            ..
        }
    )
}

/// Keeps an evicted copy that has recovered before its replacement is ready.
pub fn keep_recovered<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    if view.count(|copy| copy.is_counted() && copy.verdict.is_ready()) < view.wanted_copies() {
        for copy in view
            .copies
            .iter()
            .filter(|copy| is_evicted_as_unhealthy(copy) && copy.verdict.is_ready())
        {
            decisions.change(copy, CopyChange::CancelEviction);
        }
    }
    decisions
}

/// Calls off an operator's failover or failback when its new copy does not start, or has no member to go to.
pub fn cancel_failed_command<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some(evicted) = view.copies.iter().find(|copy| is_evicted_by_command(copy)) else {
        return decisions;
    };
    let app_after = view.desired.spec.failover.app_after.duration();
    let counted = view.copies.iter().filter(|copy| copy.is_counted());
    let unhealthy_since = counted.filter_map(|copy| copy.health.unhealthy_since).min();
    let has_failed = unhealthy_since.is_some_and(|since| decisions.wait_until(since + app_after, view.now));
    let has_no_member = || candidates::replacement(view).is_err_and(|refusal| refusal.awaited_member().is_none());
    if has_failed || (view.lacks_copies() && has_no_member()) {
        decisions.change(evicted, CopyChange::CancelEviction);
    }
    decisions
}

/// The members of the unhealthy copies. Active copies come first.
pub fn unhealthy_copies<'a>(view: &View<'a>) -> Vec<&'a MemberName> {
    let copies = view.ranked(|copy| copy.health.unhealthy_since.is_some().then_some(!copy.is_active()));
    copies.into_iter().map(|copy| copy.member).collect()
}

/// Evicts a copy that has been unhealthy for `appAfter`, or heals it in place if no member can take its replacement.
pub fn evict_if_overdue<'a>(view: &View<'a>, copy: &CopyView<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let (Some(since), Some(cause)) = (copy.health.unhealthy_since, cause_for_eviction(view, copy)) else {
        return decisions;
    };
    if !decisions.wait_until(since + view.desired.spec.failover.app_after.duration(), view.now) {
        return decisions;
    }
    let already_evicted = view.copies.iter().find(|other| is_evicted_as_unhealthy(other));
    if let (Eviction::ApplicationFailing, Some(other)) = (cause, already_evicted) {
        let obstacle = ServiceObstacle::ReplacementFailed {
            failing: copy.member.clone(),
            unreplaced: other.member.clone(),
        };
        return keep_in_place(view, copy, Refusal::Service(obstacle));
    }
    if let Err(refusal) = candidates::replacement(view) {
        let refusal = Refusal::CannotEvict {
            member: copy.member.clone(),
            cause: refusal.into(),
        };
        return keep_in_place(view, copy, refusal);
    }

    decisions.change(copy, CopyChange::Evict(cause));
    if cause == Eviction::Unschedulable {
        decisions.push(Decision::AvoidMember {
            member: copy.member,
            until: view.now + AVOID_FOR,
        });
        // The copy never ran, and half-scheduled copies must not pile up in every member.
        if already_evicted.is_some() || copy.is_relocating() {
            decisions.change(copy, CopyChange::Drain(cause.into()));
        }
    }
    decisions
}

/// An agent replaces a RayCluster that it sees fail. A fault that only gateways see needs the control plane's word.
fn keep_in_place<'a>(view: &View<'a>, copy: &CopyView<'a>, refusal: Refusal) -> Decisions<'a> {
    let mut decisions = Decisions::from(Decision::ReportUnplaced(refusal));
    let can_rebuild = || {
        view.requirements(copy.member, copy.revision)
            .is_ok_and(|it| it.can_rebuild)
    };
    let seems_well_to_agent = copy.is_settled() && copy.is_proven();
    if copy.fails_requests()
        && seems_well_to_agent
        && !copy.health.was_rebuilt
        && !view.fleet.is_frozen
        && can_rebuild()
    {
        decisions.change(copy, CopyChange::Rebuild);
    }
    decisions
}

/// `None` if moving the copy to another member would not help.
fn cause_for_eviction(view: &View<'_>, copy: &CopyView<'_>) -> Option<Eviction> {
    if !copy.is_live() || !(copy.in_service() || copy.is_relocating()) {
        return None;
    }
    let is_unschedulable = copy.fault().is_some_and(|fault| fault.kind == FaultKind::Unschedulable);
    if is_unschedulable && !copy.health.has_served {
        Some(Eviction::Unschedulable)
    } else if copy.verdict == Verdict::Failing && view.revision_works_elsewhere(copy) {
        Some(Eviction::ApplicationFailing)
    } else {
        None
    }
}
