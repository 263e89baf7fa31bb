//! Gives a new revision, or the stand-in of a drill, a small share of real traffic before it gets more.

use rayfleet_resources::fleet::Strategy;

use super::weights::explicit_weight;
use crate::{
    decision::{CopyChange, Decisions},
    reasons::FailoverStep,
    rollout::evidence,
    view::{CopyView, View},
};

pub const CANARY_PERCENT: u32 = 10;

pub fn give_share<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let is_needed = view.has_trial()
        && view.desired.spec.rollout.strategy != Strategy::AllAtOnce
        && !evidence::has_enough(view)
        && view.any(|copy| copy.weight > 0);
    let candidates = view.ranked(|copy| (is_needed && can_be_canary(view, copy)).then_some(copy.canary_percent == 0));
    let canary = candidates
        .first()
        .filter(|copy| copy.canary_percent > 0 || !evidence::is_idle(view, &mut decisions));
    let canary = canary.copied().or_else(|| of_drill(view));
    for copy in &view.copies {
        let is_canary = canary.is_some_and(|canary| canary.member == copy.member);
        let percent = if is_canary { CANARY_PERCENT } else { 0 };
        if percent != copy.canary_percent {
            decisions.change(copy, CopyChange::SetCanaryPercent(percent));
        }
    }
    decisions
}

/// A stand-in keeps its share until it has a weight.
fn of_drill<'v, 'a>(view: &'v View<'a>) -> Option<&'v CopyView<'a>> {
    let drill = view
        .failovers
        .running_drill()
        .filter(|it| it.step != FailoverStep::Start)?;
    let mut stand_ins = drill.stand_ins.iter().filter_map(|member| view.copy_in(member));
    stand_ins.find(|copy| copy.weight == 0 && copy.health.can_serve && !copy.is_draining())
}

fn can_be_canary(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let is_baking = view.is_on_trial(copy) && copy.baking_since().is_some();
    let is_sound = copy.health.can_serve && !copy.is_disrupted();
    is_baking && is_sound && copy.weight == 0 && explicit_weight(view, copy) != Some(0)
}
