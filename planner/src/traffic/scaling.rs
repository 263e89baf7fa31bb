//! What share of the Serve config's replicas each copy runs.

use rayfleet_resources::fleet::Capacity;

use super::{drain, is_avoided};
use crate::{
    Verdict,
    decision::{CopyChange, Decisions},
    placement::failback,
    view::{CopyView, View},
};

/// Scales a copy up at once. Scales it down only while no active copy lacks capacity, and after its requests.
pub fn scale_copies<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let share = active_capacity_percent(view);
    let stand_ins = stand_ins(view);
    let may_shrink = !view.fleet.is_frozen && !view.any(|copy| copy.is_active() && lacks_capacity(copy, share));

    for copy in view.copies.iter().filter(|copy| copy.is_live() && !copy.is_draining()) {
        let stands_in = stand_ins.iter().any(|stand_in| stand_in.member == copy.member);
        let wanted = wanted_percent(view, copy, share, stands_in);
        let has_traffic = copy.weight > 0;
        // A copy that is on its way out is drained only once, for its deletion.
        let shrinks = may_shrink && wanted < copy.capacity_percent && copy.is_counted() && !copy.is_vacating();
        // A stand-in that cannot start would look healthy again without replicas, and be raised for ever.
        let shrinks = shrinks
            && !(copy.verdict == Verdict::Failing
                && view.any(|copy| needs_stand_in(view, copy) && !view.is_drilled(copy)));
        if wanted > copy.capacity_percent || (shrinks && has_traffic) {
            decisions.change(copy, CopyChange::Scale(wanted));
        } else if shrinks {
            let gateways_know =
                view.observed.route_acknowledged && copy.before.is_some_and(|before| !before.gets_requests());
            if gateways_know && drain::wait_for_requests(view, copy, &mut decisions) {
                decisions.change(copy, CopyChange::Scale(wanted));
            }
        } else if copy.drain_started.is_some() && !copy.is_vacating() {
            decisions.change(copy, CopyChange::ResetDrainTimer);
        }
    }
    decisions
}

/// What an active copy runs. Shared capacity is divided among the copies that can be relied on at the moment.
pub fn active_capacity_percent(view: &View<'_>) -> u32 {
    if view.desired.spec.placement.capacity == Capacity::Full {
        return 100;
    }
    let is_missing =
        |copy: &CopyView<'_>| needs_stand_in(view, copy) || (copy.is_displaced() && !copy.health.can_serve);
    let sharers = if view.any(is_missing) {
        view.count(|copy| {
            copy.health.can_serve
                && !is_avoided(view, copy)
                && !view.is_drilled(copy)
                && (copy.is_active() || copy.weight > 0)
        })
    } else {
        view.count(CopyView::holds_active_role)
    };
    let sharers = sharers.clamp(1, view.wanted_actives().max(1));
    100u32.div_ceil(u32::try_from(sharers).unwrap_or(1))
}

/// Whether this is an active copy whose work the others must do.
fn needs_stand_in(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let is_down = matches!(copy.verdict, Verdict::Failing | Verdict::Lost | Verdict::Held);
    copy.is_active() && (is_down || is_avoided(view, copy) || view.is_drilled(copy))
}

/// One standby for each active copy that needs one.
fn stand_ins<'v, 'a>(view: &'v View<'a>) -> Vec<&'v CopyView<'a>> {
    let mut standbys = view.ranked(|copy| {
        if copy.in_service() && !is_avoided(view, copy) {
            copy.takeover_readiness()
        } else {
            None
        }
    });
    standbys.truncate(view.count(|copy| needs_stand_in(view, copy)));
    standbys
}

fn lacks_capacity(copy: &CopyView<'_>, share: u32) -> bool {
    let is_growing = copy
        .report()
        .is_some_and(|report| report.capacity_percent < copy.capacity_percent);
    !copy.verdict.answers() || copy.capacity_percent < share || is_growing
}

fn wanted_percent(view: &View<'_>, copy: &CopyView<'_>, share: u32, stands_in: bool) -> u32 {
    let placement = &view.desired.spec.placement;
    // Explicit weights may give a copy more than an equal part of the traffic.
    let as_active = if placement.weights.is_empty() {
        share
    } else {
        share.max(copy.weight)
    };
    let awaits_failback = failback::automatic_target(view, copy).is_some();
    if copy.is_relocating() || copy.overflow.is_some() {
        100
    } else if view.is_drilled(copy) {
        copy.capacity_percent
    } else if copy.is_active() {
        as_active
    } else if stands_in || awaits_failback || copy.weight > 0 || view.is_on_trial(copy) {
        as_active.max(placement.standby.capacity_percent)
    } else {
        placement.standby.capacity_percent
    }
}
