//! How a copy goes: out of the route table, then drained, then deleted, then confirmed gone.

use super::{failback, preemption, roles};
use crate::{
    CopyReason, Eviction, PlannedCopy,
    decision::{CopyChange, Decision, Decisions},
    traffic::drain,
    view::{CopyView, View},
};

/// For a service that is being deleted.
pub fn drain_all<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        decisions.change(copy, CopyChange::Drain(CopyReason::ServiceDeleted));
    }
    decisions
}

/// Takes draining copies back. Even a copy that `memberSelector` no longer wants is better than none.
pub fn recall_if_nothing_else_serves<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    if !view.any(|copy| copy.health.can_serve && !copy.is_draining()) {
        for copy in view
            .copies
            .iter()
            .filter(|copy| copy.health.can_serve && !copy.is_removing() && copy.eviction() != Some(Eviction::Preempted))
        {
            decisions.change(copy, CopyChange::MakeStandby(CopyReason::MoveCancelled));
        }
    }
    decisions
}

/// Lower is kept, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KeepRank {
    is_not_active: bool,
    takes_no_overflow: bool,
    /// Such a copy is kept on top of the others, unless it is needed as one of them.
    awaits_failback: bool,
    is_known_not_ready: bool,
    is_draining: bool,
    is_displaced: bool,
    was_added_for_overflow: bool,
}

/// Keeps as many copies as the service asks for. Once those can all be relied on, drains the rest.
pub fn drain_surplus<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let awaits_failback = |copy: &CopyView<'_>| failback::target(view, copy).is_some();
    let mut kept = view.ranked(|copy| {
        copy.is_counted().then(|| KeepRank {
            is_not_active: !copy.is_active(),
            takes_no_overflow: copy.overflow.is_none(),
            awaits_failback: awaits_failback(copy),
            is_known_not_ready: !copy.verdict.is_ready() && !copy.verdict.is_inconclusive(),
            is_draining: copy.is_draining(),
            is_displaced: copy.is_displaced(),
            was_added_for_overflow: copy.reason == CopyReason::Overflow,
        })
    });
    kept.truncate(view.wanted_copies());
    for &copy in &kept {
        if copy.is_draining() {
            decisions.change(copy, CopyChange::MakeStandby(CopyReason::MoveCancelled));
        }
        if copy.is_displaced() && copy.verdict.is_ready() && !awaits_failback(copy) {
            decisions.change(copy, CopyChange::SetDisplaced(false));
        }
    }

    if view.fleet.is_frozen || kept.len() < view.wanted_copies() || !kept.iter().all(|copy| is_reliable(copy)) {
        return decisions;
    }
    for copy in &view.copies {
        let is_kept = kept.iter().any(|kept| kept.member == copy.member);
        // A copy in a silent member stays as it is: what it is worth shows only when the member is back.
        let is_out_of_contact = !copy.is_live() && !copy.is_orphan;
        if !is_kept && !is_out_of_contact && !copy.is_relocating() && !awaits_failback(copy) {
            decisions.change(
                copy,
                CopyChange::Drain(roles::why_unwanted(copy).unwrap_or(CopyReason::Surplus)),
            );
        }
    }
    decisions
}

/// Whether it is safe to let another copy go on this one's account. A standby that was just promoted is not.
fn is_reliable(copy: &CopyView<'_>) -> bool {
    let can_play_its_role = if copy.is_active() {
        copy.verdict.answers()
    } else {
        copy.verdict.is_ready()
    };
    let has_its_capacity = copy
        .report()
        .is_some_and(|report| report.capacity_percent >= copy.capacity_percent);
    let is_still_growing = copy.is_active() && copy.weight == 0 && !copy.has_reached_its_size();
    copy.is_live() && copy.is_proven() && can_play_its_role && has_its_capacity && !is_still_growing
}

/// Drops from the plan the copies whose agents have confirmed their deletion.
pub fn forget_gone<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        let is_gone = if copy.is_orphan {
            // The copy in a removed member is left running. It is forgotten once no traffic depends on it.
            !copy.health.can_serve || copy.is_draining()
        } else {
            copy.is_removing() && copy.observed.report.as_ref().is_some_and(|report| report.gone)
        };
        if is_gone {
            decisions.push(Decision::Forget(copy.member));
        }
    }
    decisions
}

/// Has each drained copy deleted, while every active copy can be relied on.
pub fn remove_drained<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let actives = || view.copies.iter().filter(|copy| copy.is_active());
    let is_safe = view.desired.deleting || (actives().next().is_some() && actives().all(is_reliable));
    for copy in view
        .copies
        .iter()
        .filter(|copy| copy.is_draining() && !copy.is_removing())
    {
        let gateways_know = view.observed.route_acknowledged && copy.before.is_some_and(PlannedCopy::is_draining);
        let has_drained = gateways_know && drain::wait_for_requests(view, copy, &mut decisions);
        let never_ran = copy.reason == CopyReason::Unschedulable && !copy.health.has_served;
        let gives_way = copy.eviction() == Some(Eviction::Preempted)
            && preemption::can_do_without(view, |other| other.verdict.answers());
        if has_drained && !view.fleet.is_frozen && (is_safe || never_ran || gives_way) {
            decisions.change(copy, CopyChange::Remove);
        }
    }
    decisions
}
