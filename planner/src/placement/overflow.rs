//! Calls on more copies while those that serve are full, and lets them go again in reverse order.
//!
//! Such a copy stays a standby. Gateways send it the requests for which the copies before it have no room.

use super::candidates::{self, Destination, WithoutRoom};
use crate::{
    CopyReason, Lifecycle, Overflow, PlannedCopy, Saturation, Tier, Time, Update, Verdict,
    decision::{CopyChange, Decision, Decisions},
    reasons::Sufficiency,
    view::{CopyView, View},
};

fn rank(copy: &CopyView<'_>) -> u32 {
    copy.overflow.map_or(0, |overflow| overflow.rank)
}

fn newest<'v, 'a>(view: &'v View<'a>) -> Option<(&'v CopyView<'a>, Overflow)> {
    let called = view.copies.iter().filter_map(|copy| Some((copy, copy.overflow?)));
    called.max_by_key(|(_, overflow)| overflow.rank)
}

/// Until the agents have reported, the want of a signal says nothing.
fn is_in_doubt(view: &View<'_>) -> bool {
    view.any(|copy| copy.in_service() && copy.verdict == Verdict::Unknown)
}

/// Since when the copy has been full, or short of replicas. `None` if it is neither.
fn saturated_since(view: &View<'_>, copy: &CopyView<'_>, decisions: &mut Decisions<'_>) -> Option<Time> {
    let Saturation { full, short_since } = copy.observed.saturation;
    // A silent agent cannot take its word back.
    let short_since = if copy.is_live() { short_since } else { None };
    let full = full.filter(|(_, last)| !decisions.wait_until(*last + Saturation::GAP, view.now));
    full.map(|(first, _)| first).into_iter().chain(short_since).min()
}

/// Since when every copy that gets requests, of a rank below `limit`, has been saturated.
fn all_saturated_since(view: &View<'_>, limit: u32, decisions: &mut Decisions<'_>) -> Option<Time> {
    let gets_requests =
        |copy: &&CopyView<'_>| copy.health.can_serve && copy.route().is_some_and(|(_, tier)| tier != Tier::LastResort);
    let mut since = None;
    for copy in view
        .copies
        .iter()
        .filter(gets_requests)
        .filter(|copy| rank(copy) < limit)
    {
        since = since.max(Some(saturated_since(view, copy, decisions)?));
    }
    since
}

/// Keeps each overflow copy's timers. One that has become active, or is leaving, is an overflow copy no more.
pub fn keep_track<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        let Some(mut overflow) = copy.overflow else { continue };
        if copy.is_active() || !copy.in_service() {
            decisions.change(copy, CopyChange::SetOverflow(None));
            continue;
        }
        if is_in_doubt(view) {
            continue;
        }
        let is_full_size = copy.capacity_percent == 100 && copy.is_settled() && copy.has_reached_its_size();
        // A copy with a member of its own to wait in would only be followed by more that wait.
        let is_stuck = copy.lacks_room() && (copy.health.can_serve || !overflow.is_added) && copy.preempts.is_empty();
        if overflow.ready_at.is_none() && ((copy.verdict == Verdict::Serving && is_full_size) || is_stuck) {
            overflow.ready_at = Some(view.now);
        }
        let is_needed = all_saturated_since(view, overflow.rank, &mut decisions).is_some();
        overflow.calm_since = (!is_needed).then(|| overflow.calm_since.unwrap_or(view.now));
        decisions.change(copy, CopyChange::SetOverflow(Some(overflow)));
    }
    decisions
}

/// Lets the newest overflow copy go once it has not been needed for `calm`, or the spec no longer allows it.
pub fn release<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some((copy, overflow)) = newest(view) else {
        return decisions;
    };
    let settings = &view.desired.spec.placement.overflow;
    let is_excess =
        settings.max_copies == 0 || view.count(|copy| copy.is_added_for_overflow()) > settings.max_copies.into();
    let calm = settings.calm.duration();
    let is_calm = overflow
        .calm_since
        .is_some_and(|since| decisions.wait_until(since + calm, view.now));
    if is_excess || (is_calm && !is_in_doubt(view)) {
        decisions.change(copy, CopyChange::SetOverflow(None));
    }
    decisions
}

/// Calls on one more copy once all have been saturated for `after`, and says whether the copies are enough.
pub fn grow<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let settings = &view.desired.spec.placement.overflow;
    // One moment of being full counts for a whole gap.
    let after = settings.after.duration().max(Saturation::GAP);
    let newest = newest(view);
    let ready_at = newest.and_then(|(_, overflow)| overflow.ready_at);
    let since = all_saturated_since(view, u32::MAX, &mut decisions).map(|since| since.max(ready_at.unwrap_or(since)));
    let is_short = since.is_some_and(|since| decisions.wait_until(since + after, view.now));

    let sufficiency = match newest {
        Some((copy, overflow)) if overflow.ready_at.is_none() && overflow.calm_since.is_none() => starting(copy),
        _ if is_short && settings.max_copies == 0 => Sufficiency::CapacityShort,
        _ if is_short && !is_in_doubt(view) => call_on_another(view, &mut decisions),
        Some((copy, _)) if since.is_some() && !copy.health.can_serve => starting(copy),
        _ => {
            let serving = view.ranked(|copy| copy.health.can_serve.then_some(copy.overflow?.rank));
            if serving.is_empty() {
                return decisions;
            }
            Sufficiency::Overflowing {
                members: serving.iter().map(|copy| copy.member.clone()).collect(),
            }
        }
    };
    decisions.push(Decision::ReportSufficiency(sufficiency));
    decisions
}

fn starting(copy: &CopyView<'_>) -> Sufficiency {
    Sufficiency::OverflowStarting {
        member: copy.member.clone(),
    }
}

fn call_on_another<'a>(view: &View<'a>, decisions: &mut Decisions<'a>) -> Sufficiency {
    let placement = &view.desired.spec.placement;
    let mut overflow = Overflow {
        rank: view.copies.iter().map(rank).max().unwrap_or(0) + 1,
        is_added: false,
        ready_at: None,
        calm_since: None,
    };
    let can_be_raised = |copy: &CopyView<'_>| {
        let is_spare = copy.in_service() && copy.overflow.is_none() && copy.weight == 0 && !copy.awaits_room();
        is_spare && copy.is_live() && placement.standby.capacity_percent < 100
    };
    let standbys = view.ranked(|copy| copy.takeover_readiness().filter(|_| can_be_raised(copy)));
    if let Some(standby) = standbys.first() {
        decisions.change(standby, CopyChange::SetOverflow(Some(overflow)));
        return starting(standby);
    }
    let max_copies = placement.overflow.max_copies;
    if view.count(|copy| copy.is_added_for_overflow()) >= max_copies.into() {
        return Sufficiency::OverflowExhausted { max_copies };
    }
    let Destination { member, revision, room } =
        match candidates::destination(view, view.safe_revision(), WithoutRoom::Preempt) {
            Ok(destination) => destination,
            Err(refusal) => return Sufficiency::OverflowRefused { refusal },
        };
    overflow.is_added = true;
    let copy = PlannedCopy {
        room,
        overflow: Some(overflow),
        ..PlannedCopy::new(Lifecycle::Standby, Update::Proven, CopyReason::Overflow, revision, 100)
    };
    decisions.push(Decision::Place(member, copy.into()));
    Sufficiency::OverflowStarting { member: member.clone() }
}
