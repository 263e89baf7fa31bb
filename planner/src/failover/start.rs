//! Begins a drill.

use std::cmp::Reverse;

use rayfleet_resources::names::MemberName;

use crate::{
    CopyReason, DrillOrder, Failover, Lifecycle, PlannedCopy, Refusal, Update,
    decision::{Decision, Decisions},
    placement::candidates::{self, Destination, WithoutRoom},
    reasons::{CommandObstacle, CommandRefusal, ServiceObstacle},
    view::{CopyView, View},
};

/// `from` is the member to treat as lost. `None` leaves the choice to the planner.
pub fn start<'a>(
    view: &View<'a>,
    from: Option<&MemberName>,
    order: DrillOrder,
) -> Result<Decisions<'a>, CommandRefusal> {
    if view.failovers.drill.is_some() {
        return Err(CommandObstacle::DrillUnderWay.into());
    }
    if view.fleet.is_frozen {
        return Err(CommandRefusal::Placement(Refusal::Service(ServiceObstacle::Frozen)));
    }
    if !is_at_rest(view) {
        return Err(CommandObstacle::NotAtRest.into());
    }
    let lost = copy_to_lose(view, from).ok_or(CommandObstacle::NotActive)?;
    let mut failovers = view.failovers.clone();
    if order.actor.is_empty() {
        failovers.scheduled_at = Some(view.now);
    }
    let mut drill = Failover::begin(Some(order), lost.revision, lost.member, view.now);
    let other_actives = view.preferred_first(|copy| copy.holds_active_role() && copy.member != lost.member);
    let standby = view.ranked(CopyView::takeover_readiness).first().copied();
    drill.stand_ins = other_actives
        .into_iter()
        .chain(standby)
        .map(|copy| copy.member.clone())
        .collect();

    let mut decisions = Decisions::none();
    if drill.stand_ins.is_empty() {
        // A drill takes no other service's room, although a real failover might.
        let Destination { member, revision, room } =
            candidates::replacement(view, WithoutRoom::Refuse).map_err(CommandRefusal::Placement)?;
        let copy = PlannedCopy::new(Lifecycle::Standby, Update::Proven, CopyReason::Drill, revision, 100);
        decisions.push(Decision::Place(member, PlannedCopy { room, ..copy }.into()));
        drill.stand_ins.push(member.clone());
    }
    failovers.drill = Some(drill.into());
    decisions.push(Decision::SetFailovers(failovers.into()));
    Ok(decisions)
}

/// A copy in a member that has long been lost is no unrest.
fn is_at_rest(view: &View<'_>) -> bool {
    let rests = |copy: &CopyView<'_>| {
        let is_current = copy.revision == view.target_revision() && copy.is_proven() && copy.is_settled();
        let is_undisturbed = !copy.is_disrupted() && copy.health.backoff_until.is_none() && copy.overflow.is_none();
        let has_its_role = copy.is_active() == (copy.weight > 0) || !view.desired.spec.placement.weights.is_empty();
        copy.in_service() && copy.verdict.is_ready() && is_current && is_undisturbed && has_its_role
    };
    let is_changing = view.safe_revision() != view.target_revision() || view.failovers.real.is_some();
    !is_changing && !view.any(|copy| !copy.health.given_up && !rests(copy))
}

/// Of several active copies, one that the last drill did not lose.
fn copy_to_lose<'v, 'a>(view: &'v View<'a>, from: Option<&MemberName>) -> Option<&'v CopyView<'a>> {
    let last = view.failovers.reports.iter().rfind(|report| report.order.is_some());
    let candidates = view.ranked(|copy| {
        let is_candidate = copy.is_active() && copy.weight > 0 && from.is_none_or(|from| from == copy.member);
        let was_last = last.is_some_and(|last| last.lost == *copy.member);
        is_candidate.then_some((was_last, Reverse(copy.weight)))
    });
    candidates.first().copied()
}
