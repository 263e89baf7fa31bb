//! Both sides of a preemption. The copy that needs room names its victims, and each victim's own plan lets it go.

use rayfleet_resources::{fleet, names::ObjectKey};

use super::candidates;
use crate::{
    CopyReason, Eviction, PlannedCopy,
    decision::{CopyChange, Decision, Decisions},
    fleet::preemption::{Claimant, Preemptible},
    view::{CopyView, View},
};

/// A failover and an overflow may take others' room. So may a copy that has served, and is or was active: a pod that
/// was waiting in its member may have taken the place of one of its own.
pub fn may_take_room(copy: &PlannedCopy) -> bool {
    let takes_over = matches!(copy.reason, CopyReason::Replacement | CopyReason::Promoted);
    let has_had_room = copy.health.has_served && (copy.is_active() || copy.is_displaced());
    (copy.is_active() && takes_over) || has_had_room || copy.overflow.is_some()
}

/// Names the victims of each copy that lacks room and may take it.
pub fn take_room<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in view
        .copies
        .iter()
        .filter(|copy| !copy.verdict.is_inconclusive() || copy.health.given_up)
    {
        let is_entitled = may_take_room(copy) && copy.in_service() && copy.is_live() && !view.fleet.is_frozen;
        let victims = if copy.needs_room() && is_entitled {
            victims(view, copy)
        } else {
            Vec::new()
        };
        if victims != copy.preempts {
            decisions.change(copy, CopyChange::SetPreempts(victims));
        }
    }
    decisions
}

/// For the size of the service's largest copy or, failing that, for one pod of each group. Empty if none would help.
fn victims(view: &View<'_>, copy: &CopyView<'_>) -> Vec<ObjectKey> {
    let victims = [u64::MAX, 1].into_iter().find_map(|limit| {
        view.fleet.victims_for(&Claimant {
            member: copy.member,
            key: view.desired.key,
            priority: view.desired.spec.placement.priority,
            requirements: &*candidates::grown(view, copy.member, copy.revision, limit).ok()?,
            chosen: &copy.preempts,
        })
    });
    victims.map(|victims| victims.services).unwrap_or_default()
}

/// Drains each copy that must give way, and takes one back that the service has come to need.
pub fn give_way<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in view.copies.iter().filter(|copy| !copy.is_removing()) {
        if copy.eviction() == Some(Eviction::Preempted) {
            if !can_do_without(view, |_| true) {
                decisions.change(copy, CopyChange::MakeStandby(CopyReason::MoveCancelled));
                decisions.change(copy, CopyChange::CancelEviction);
            }
        } else if must_give_way(view, copy) {
            // This takes the place of any other eviction, which would keep the copy until its replacement serves.
            decisions.change(copy, CopyChange::CancelEviction);
            decisions.change(copy, CopyChange::Evict(Eviction::Preempted));
            decisions.change(copy, CopyChange::Drain(CopyReason::Preempted));
            decisions.push(Decision::MarkTried(copy.member));
        }
    }
    decisions
}

/// Whether the service may lose a preempted copy: it has allowed that, or a copy that passes the test has its traffic.
pub fn can_do_without(view: &View<'_>, test: impl Fn(&CopyView<'_>) -> bool) -> bool {
    view.desired.spec.placement.preemptible == fleet::Preemptible::Everything
        || view.any(|copy| copy.weight > 0 && copy.health.can_serve && test(copy))
}

fn must_give_way(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let Some(priority) = view.fleet.preemptor_of(copy.member, view.desired.key) else {
        return false;
    };
    let copies = view.copies.iter().map(|copy| (copy.member, &copy.planned));
    let terms = Preemptible::of(&view.desired.spec.placement, copy, copies);
    !copy.is_draining() && !view.fleet.is_frozen && terms.is_some_and(|terms| terms.gives_way_to(priority, view.fleet))
}
