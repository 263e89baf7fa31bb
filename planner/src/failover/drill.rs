//! Takes a drill from step to step.

use std::time::Duration;

use super::harm;
use crate::{
    CopyReason, Failover, Failovers, Proof, Verdict,
    decision::{Decision, Decisions},
    reasons::{CommandObstacle, DrillEnd, FailoverResult, FailoverStep},
    rollout::evidence,
    traffic::{scaling, weights},
    view::{CopyView, View},
};

/// Long enough for the agent to have sent `health.probe` several times.
const SHORTEST_CANARY: Duration = Duration::from_secs(5);
const SHORTEST_HOLD: Duration = Duration::from_secs(10);
const LONGEST_TAKEOVER: Duration = Duration::from_secs(120);
/// A copy that is not back by then is left to the ordinary plan.
const LONGEST_RESTORE: Duration = Duration::from_secs(10 * 60);

pub fn advance<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some(before) = view.failovers.drill.as_deref() else {
        return decisions;
    };
    let mut failovers = view.failovers.clone();
    let mut drill = before.clone();
    drill.counts_are_partial |= super::has_restarted(view);
    if drill.step == FailoverStep::Restore && is_restored(view, &drill, &mut decisions) {
        failovers.file(drill, view.observed.requests_in_drill, view.now);
    } else {
        if drill.step != FailoverStep::Restore
            && let Some(end) =
                harm::find(view, &drill, &mut decisions).or_else(|| go_on(view, &mut drill, &mut decisions))
        {
            conclude(view, &mut failovers, &mut drill, &end);
        }
        failovers.drill = Some(drill.into());
    }
    if failovers != view.failovers {
        decisions.push(Decision::SetFailovers(failovers.into()));
    }
    decisions
}

/// On an operator's order.
pub fn stop<'a>(view: &View<'a>) -> Result<Decisions<'a>, CommandObstacle> {
    let mut drill = view.failovers.running_drill().ok_or(CommandObstacle::NoDrill)?.clone();
    let mut failovers = view.failovers.clone();
    conclude(view, &mut failovers, &mut drill, &DrillEnd::Stopped);
    failovers.drill = Some(drill.into());
    Ok(Decision::SetFailovers(failovers.into()).into())
}

fn conclude(view: &View<'_>, failovers: &mut Failovers, drill: &mut Failover, end: &DrillEnd) {
    drill.conclude(end.result(), end.to_string());
    drill.enter(FailoverStep::Restore, view.now);
    match drill.result {
        FailoverResult::Failed => failovers.failed_drill = Some(drill.clone().into()),
        FailoverResult::Passed => {
            failovers.proven_at = Some(view.now);
            let is_untested = |member| {
                let is_relied_on = view.copy_in(member).is_some_and(CopyView::in_service);
                is_relied_on && *member != drill.lost && !drill.stand_ins.contains(member)
            };
            if !failovers
                .failed_drill
                .iter()
                .flat_map(|it| &it.stand_ins)
                .any(is_untested)
            {
                failovers.failed_drill = None;
            }
        }
        _ => {}
    }
}

fn stand_ins<'v, 'a>(view: &'v View<'a>, drill: &Failover) -> Vec<&'v CopyView<'a>> {
    drill
        .stand_ins
        .iter()
        .filter_map(|member| view.copy_in(member))
        .collect()
}

/// Whether the copy could bear its part of the traffic without the lost one.
pub(super) fn is_ready(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    copy.verdict == Verdict::Serving && weights::has_grown(copy, scaling::active_capacity_percent(view))
}

/// Enters the next step if the present one is done. Returns the drill's end, if it has come.
fn go_on<'a>(view: &View<'a>, drill: &mut Failover, decisions: &mut Decisions<'a>) -> Option<DrillEnd> {
    let stand_ins = stand_ins(view, drill);
    let since = drill.since();
    let next = match drill.step {
        FailoverStep::Start => stand_ins
            .iter()
            .all(|copy| is_ready(view, copy))
            .then_some(FailoverStep::Canary),
        FailoverStep::Canary => {
            let is_done = decisions.wait_until(since + SHORTEST_CANARY, view.now)
                && (stand_ins.iter()).all(|copy| evidence::has_shown_all_it_can(view, copy, since, decisions));
            is_done.then_some(FailoverStep::Takeover)
        }
        FailoverStep::Takeover if has_moved(view, drill) => Some(FailoverStep::Hold),
        FailoverStep::Takeover => {
            let is_overdue = decisions.wait_until(since + LONGEST_TAKEOVER, view.now);
            return is_overdue.then_some(DrillEnd::TrafficStayed);
        }
        FailoverStep::Hold => return has_held(view, drill, decisions).then(|| passed(view, drill)),
        FailoverStep::Detect | FailoverStep::Restore => None,
    };
    drill.enter(next?, view.now);
    None
}

fn has_moved(view: &View<'_>, drill: &Failover) -> bool {
    view.observed.route_acknowledged && view.copy_in(&drill.lost).is_some_and(|lost| lost.weight == 0)
}

/// In a member's drill, no service goes back before all have left: they might not fit in the other members together.
fn has_held(view: &View<'_>, drill: &Failover, decisions: &mut Decisions<'_>) -> bool {
    let hold = view.desired.spec.rollout.bake.duration().max(SHORTEST_HOLD);
    let is_of_member = drill.order.as_ref().is_some_and(|order| order.is_of_member);
    let awaits_others = is_of_member && view.fleet.is_still_being_left(&drill.lost);
    if awaits_others {
        decisions.push(Decision::AwaitOtherServices);
    }
    decisions.wait_until(drill.since() + hold, view.now) && !awaits_others
}

fn passed(view: &View<'_>, drill: &Failover) -> DrillEnd {
    let stand_ins = stand_ins(view, drill);
    let answers = stand_ins.iter().map(|copy| copy.observed.responses.sound()).sum();
    let proofs = stand_ins.iter().map(|copy| evidence::own_proof(view, copy, answers));
    DrillEnd::Passed {
        members: drill.stand_ins.clone(),
        proof: proofs.min().unwrap_or(Proof::NoReplica),
    }
}

fn is_restored(view: &View<'_>, drill: &Failover, decisions: &mut Decisions<'_>) -> bool {
    let standby_percent = view.desired.spec.placement.standby.capacity_percent;
    let is_back = |copy: &&CopyView<'_>| {
        let is_surplus = copy.reason == CopyReason::Drill && view.count(CopyView::in_service) > view.wanted_copies();
        let has_shrunk = !is_surplus && copy.capacity_percent <= standby_percent;
        copy.is_active() || (has_shrunk && copy.in_service() && !copy.gets_requests() && copy.is_settled())
    };
    let lacks_traffic = view
        .copy_in(&drill.lost)
        .is_some_and(|lost| lost.is_active() && lost.weight == 0);
    let is_done = view.observed.route_acknowledged && !lacks_traffic && stand_ins(view, drill).iter().all(is_back);
    is_done || decisions.wait_until(drill.since() + LONGEST_RESTORE, view.now)
}
