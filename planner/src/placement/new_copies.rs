//! Places the copies that a service lacks.

use super::candidates::{self, Destination, WithoutRoom};
use crate::{
    CopyReason, Eviction, Lifecycle, PlannedCopy, Update,
    decision::{Decision, Decisions},
    view::{CopyView, View},
};

/// Places one copy, if the service lacks any.
pub fn place_one<'a>(view: &View<'a>) -> Decisions<'a> {
    if !view.lacks_copies() {
        return Decisions::none();
    }
    let is_leaving = |copy: &CopyView<'_>| copy.health.given_up || copy.eviction().is_some() || !copy.is_eligible;
    let is_replacement = view.any(|copy| is_leaving(copy) && !copy.is_draining());
    // A lost copy keeps its role until `memberAfter`, even if this copy happens to be placed sooner.
    let is_active = view.count(|copy| copy.is_active() && copy.is_counted()) < view.wanted_actives();
    // A victim's copy leaves at once, and is still to be replaced.
    let is_replacement = is_replacement || view.any(|copy| copy.eviction() == Some(Eviction::Preempted));
    let without_room = if is_active && is_replacement {
        WithoutRoom::Preempt
    } else {
        WithoutRoom::Wait
    };
    // Nothing depends on an added copy, so it may as well try the new revision.
    let destination = if view.has_trial() && !is_replacement && !view.desired.paused {
        candidates::destination(view, view.desired.revision, without_room)
    } else {
        candidates::replacement(view, without_room)
    };
    let Destination { member, revision, room } = match destination {
        Ok(destination) => destination,
        Err(refusal) => return Decision::ReportUnplaced(refusal).into(),
    };

    // An active copy's capacity depends on the others, and a later step sets it.
    let capacity_percent = if is_active {
        0
    } else {
        view.desired.spec.placement.standby.capacity_percent
    };
    let update = if revision == view.safe_revision() {
        Update::Proven
    } else {
        Update::Deploying { is_vacating: false }
    };
    let reason = if is_replacement {
        CopyReason::Replacement
    } else {
        CopyReason::Placed
    };
    let copy = PlannedCopy::new(
        Lifecycle::in_service(is_active),
        update,
        reason,
        revision,
        capacity_percent,
    );
    Decision::Place(member, PlannedCopy { room, ..copy }.into()).into()
}
