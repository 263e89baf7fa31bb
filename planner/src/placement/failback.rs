//! Gives the active role back to a preferred copy that lost it.

use rayfleet_resources::{fleet::Failback, names::MemberName};

use crate::{
    CopyReason, CopyRole, Verdict,
    decision::{CopyChange, Decisions},
    view::{CopyView, View},
};

/// The active copy whose role `copy` will get back, if it stays healthy or an operator says so.
pub fn target<'v, 'a>(view: &'v View<'a>, copy: &CopyView<'_>) -> Option<&'v CopyView<'a>> {
    let has_claim = copy.is_displaced() && copy.is_counted() && copy.role() == CopyRole::Standby;
    if !has_claim || view.desired.spec.failover.failback == Failback::Never {
        return None;
    }
    view.least_preferred_active()
        .filter(|active| copy.preference < active.preference)
}

/// Like [`target`], but `None` if the failback needs an operator.
pub fn automatic_target<'v, 'a>(view: &'v View<'a>, copy: &CopyView<'_>) -> Option<&'v CopyView<'a>> {
    if view.desired.spec.failover.failback == Failback::Automatic {
        target(view, copy)
    } else {
        None
    }
}

/// The members of the copies that may fail back, or whose timer runs. The most preferred comes first.
pub fn candidates<'a>(view: &View<'a>) -> Vec<&'a MemberName> {
    let copies = view.preferred_first(|copy| {
        (copy.is_displaced() || copy.failback.steady_since.is_some()) && !copy.verdict.is_inconclusive()
    });
    copies.into_iter().map(|copy| copy.member).collect()
}

/// Fails back once the copy has served without a break for `failbackAfter`, which its flaps make longer.
pub fn fail_back_if_steady<'a>(view: &View<'a>, copy: &CopyView<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let (Verdict::Serving, Some(active)) = (copy.verdict, automatic_target(view, copy)) else {
        decisions.change(copy, CopyChange::ResetFailbackTimer);
        return decisions;
    };
    if copy.failback.steady_since.is_none() {
        decisions.change(copy, CopyChange::StartFailbackTimer);
    }
    let since = copy.failback.steady_since.unwrap_or(view.now);
    let flaps = view.flaps.get(copy.member).copied().unwrap_or_default();
    let wait = flaps.back_off(view.desired.spec.failover.failback_after.duration());
    // A drill needs the copy that it treats as lost to stay active.
    if decisions.wait_until(since + wait, view.now) && view.failovers.running_drill().is_none() {
        decisions.change(copy, CopyChange::Promote(CopyReason::FailedBack));
        decisions.change(active, CopyChange::MakeStandby(CopyReason::Superseded));
    }
    decisions
}
