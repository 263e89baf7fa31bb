//! Which copies are active.

use crate::{
    CopyReason, Verdict,
    decision::{CopyChange, Decisions},
    view::{CopyView, TakeoverReadiness, View},
};

/// Fills each vacant active role with the standby that can take over soonest.
pub fn promote_standbys<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let vacancies = view
        .wanted_actives()
        .saturating_sub(view.count(CopyView::holds_active_role));
    if vacancies > 0 {
        for standby in view.ranked(CopyView::takeover_readiness).into_iter().take(vacancies) {
            decisions.change(standby, CopyChange::Promote(CopyReason::Promoted));
        }
    }
    decisions
}

/// A displaced copy that serves again takes its role back from a replacement that has not served yet.
pub fn restore_returned<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let starting = view.preferred_first(|copy| copy.holds_active_role() && !copy.health.has_served);
    let returned = view
        .preferred_first(|copy| copy.is_displaced() && copy.takeover_readiness() == Some(TakeoverReadiness::Serving));
    for (starting, returned) in starting.into_iter().zip(returned) {
        decisions.change(starting, CopyChange::MakeStandby(CopyReason::Superseded));
        decisions.change(returned, CopyChange::Promote(CopyReason::MoveCancelled));
    }
    decisions
}

/// Lower keeps the active role, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ActiveRank {
    is_lost_or_leaving: bool,
    cannot_serve: bool,
}

/// An active copy keeps its role until another has taken it, however bad its state.
pub fn demote_excess_actives<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let actives = view.ranked(|copy| {
        let rank = ActiveRank {
            is_lost_or_leaving: !copy.holds_active_role(),
            cannot_serve: !copy.health.can_serve,
        };
        copy.is_active().then_some(rank)
    });
    for copy in actives.into_iter().skip(view.wanted_actives()) {
        if copy.verdict == Verdict::Lost || copy.health.given_up {
            decisions.change(copy, CopyChange::MakeStandby(CopyReason::MemberLost));
            decisions.change(copy, CopyChange::SetDisplaced(true));
        } else {
            let reason = why_unwanted(copy).unwrap_or(CopyReason::Superseded);
            decisions.change(copy, CopyChange::MakeStandby(reason));
        }
    }
    decisions
}

/// `None` if there is nothing against the copy or its member.
pub(super) fn why_unwanted(copy: &CopyView<'_>) -> Option<CopyReason> {
    match copy.eviction() {
        Some(cause) => Some(cause.into()),
        None if copy.is_eligible => None,
        None => Some(CopyReason::MemberUnwanted),
    }
}
