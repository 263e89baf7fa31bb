//! Replaces a copy that keeps failing, or cannot be scheduled, although its member is there.

use std::time::Duration;

use rayfleet_resources::names::MemberName;

use super::{
    candidates::{self, WithoutRoom},
    waiting,
};
use crate::{
    Eviction, Lifecycle, Refusal, Room, Verdict,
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
    let deadline = |copy: &CopyView<'_>| {
        let patience = if copy.is_unschedulable() {
            app_after.max(waiting::NODE_WAIT)
        } else {
            app_after
        };
        Some(copy.health.unhealthy_since? + patience)
    };
    let first_deadline = view
        .copies
        .iter()
        .filter(|copy| copy.is_counted())
        .filter_map(deadline)
        .min();
    let has_failed = first_deadline.is_some_and(|deadline| decisions.wait_until(deadline, view.now));
    let has_no_member =
        || candidates::replacement(view, WithoutRoom::Preempt).is_err_and(|refusal| refusal.awaited_member().is_none());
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
    let without_room = if cause == Eviction::Unschedulable {
        waiting::may_move(view, copy, since, &mut decisions)
    } else {
        let is_overdue = decisions.wait_until(since + view.desired.spec.failover.app_after.duration(), view.now);
        is_overdue.then_some(WithoutRoom::Wait)
    };
    let Some(without_room) = without_room else {
        return decisions;
    };
    let already_evicted = view.copies.iter().find(|other| is_evicted_as_unhealthy(other));
    if let (Eviction::ApplicationFailing, Some(other)) = (cause, already_evicted) {
        let obstacle = ServiceObstacle::ReplacementFailed {
            failing: copy.member.clone(),
            unreplaced: other.member.clone(),
        };
        decisions.push(Decision::ReportUnplaced(Refusal::Service(obstacle)));
        rebuild_in_place(view, copy, &mut decisions);
        return decisions;
    }
    let replacement = candidates::replacement(view, without_room);
    if !replacement.as_ref().is_ok_and(|it| it.room != Room::Awaited) {
        rebuild_in_place(view, copy, &mut decisions);
    }
    if let Err(refusal) = replacement {
        decisions.push(Decision::ReportUnplaced(Refusal::CannotEvict {
            member: copy.member.clone(),
            cause: refusal.into(),
        }));
        return decisions;
    }

    decisions.change(copy, CopyChange::Evict(cause));
    if cause == Eviction::Unschedulable {
        decisions.push(Decision::MarkTried(copy.member));
        // The member seemed to have room, and will seem so again.
        if candidates::room(view, copy.member, copy.revision).is_ok() {
            decisions.push(Decision::AvoidMember {
                member: copy.member,
                until: view.now + AVOID_FOR,
            });
        }
        // Half-scheduled copies that never ran must not pile up in every member.
        if !copy.health.has_served && (already_evicted.is_some() || copy.is_relocating()) {
            decisions.change(copy, CopyChange::Drain(cause.into()));
        }
    }
    decisions
}

/// An agent replaces a RayCluster that it sees fail. A fault that only gateways see needs the control plane's word.
fn rebuild_in_place<'a>(view: &View<'a>, copy: &CopyView<'a>, decisions: &mut Decisions<'a>) {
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
}

/// `None` if moving the copy to another member would not help.
fn cause_for_eviction(view: &View<'_>, copy: &CopyView<'_>) -> Option<Eviction> {
    if !copy.is_live() || !(copy.in_service() || copy.is_relocating()) {
        return None;
    }
    let is_members_fault = view.revision_works_elsewhere(copy) || (view.is_on_trial(copy) && copy.has_member_fault());
    if copy.is_unschedulable() && (!copy.health.has_served || copy.verdict == Verdict::Failing) {
        Some(Eviction::Unschedulable)
    } else if copy.verdict == Verdict::Failing && is_members_fault {
        Some(Eviction::ApplicationFailing)
    } else {
        None
    }
}
