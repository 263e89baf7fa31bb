//! Which copies get traffic, and how much of it. Those that get some are the primaries.

use super::{is_avoided, scaling};
use crate::{
    CopyRole, Verdict,
    decision::{CopyChange, Decisions},
    rollout::relocation,
    view::{CopyView, View},
};

/// Weights that follow replicas change only by more than this, since every change is a write to the store.
const WEIGHT_TOLERANCE: u32 = 10;

/// Lower gets traffic first, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TrafficRank {
    /// Traffic that is being served moves only to a copy that has finished growing.
    is_growing: bool,
    role: CopyRole,
    is_leaving: bool,
    has_no_traffic: bool,
}

pub fn share_traffic<'a>(view: &View<'a>) -> Decisions<'a> {
    let primaries = primaries(view);
    let weights = weights(view, &primaries);
    let weight_of = |copy: &CopyView<'_>| {
        primaries
            .iter()
            .position(|primary| primary.member == copy.member)
            .map_or(0, |index| weights[index])
    };
    let shift = shift(view);
    let shifted = shift
        .as_ref()
        .map_or(0, |shift| (weight_of(shift.from) * shift.percent).div_ceil(100));

    let mut decisions = Decisions::none();
    for copy in &view.copies {
        let weight = match &shift {
            Some(shift) if shift.from.member == copy.member => weight_of(copy) - shifted,
            Some(shift) if shift.to.member == copy.member => weight_of(copy) + shifted,
            _ => weight_of(copy),
        };
        decisions.change(copy, CopyChange::SetWeight(weight));
    }
    decisions
}

/// The part of an old copy's traffic that a relocation's present step gives to the new one.
struct Shift<'v, 'a> {
    from: &'v CopyView<'a>,
    to: &'v CopyView<'a>,
    percent: u32,
}

fn shift<'v, 'a>(view: &'v View<'a>) -> Option<Shift<'v, 'a>> {
    let (to, relocation) = relocation::current(view)?;
    let runs_revision = to.baking_since().is_some() || to.is_proven();
    if !to.health.can_serve || !runs_revision {
        return None;
    }
    let steps = &view.desired.spec.rollout.steps;
    let percent = *steps.get(relocation.step).or(steps.last())?;
    Some(Shift {
        from: view.copy_in(&relocation.from)?,
        to,
        percent,
    })
}

/// Whether a relocation is taking the copy's traffic, perhaps all of it.
fn is_being_shifted_from(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    view.any(|other| {
        other.weight > 0
            && other
                .relocation()
                .is_some_and(|relocation| relocation.from == *copy.member)
    })
}

fn can_take_traffic(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    // An inconclusive verdict neither takes traffic away nor brings any.
    let is_known = copy.weight > 0 || !copy.verdict.is_inconclusive() || is_being_shifted_from(view, copy);
    copy.health.can_serve && is_known && !copy.is_draining()
}

/// The copies that can take traffic and pass the test, best first.
fn best_first<'v, 'a>(view: &'v View<'a>, share: u32, test: impl Fn(&CopyView<'a>) -> bool) -> Vec<&'v CopyView<'a>> {
    view.ranked(|copy| {
        if !can_take_traffic(view, copy) || !test(copy) {
            return None;
        }
        let has_traffic = copy.weight > 0 || (!copy.is_relocating() && is_being_shifted_from(view, copy));
        Some(TrafficRank {
            is_growing: !has_traffic && !has_grown(copy, share),
            role: copy.role(),
            is_leaving: !copy.is_counted(),
            has_no_traffic: !has_traffic,
        })
    })
}

pub fn has_grown(copy: &CopyView<'_>, share: u32) -> bool {
    copy.is_settled() && copy.capacity_percent >= share && copy.has_reached_its_size()
}

/// By preference, and then by name.
fn primaries<'v, 'a>(view: &'v View<'a>) -> Vec<&'v CopyView<'a>> {
    let share = scaling::active_capacity_percent(view);
    let mut primaries = best_first(view, share, |copy| !is_avoided(view, copy) && !copy.is_relocating());
    primaries.truncate(view.wanted_actives());

    // A copy gives up its traffic for an update only to others that are ready for all of it. One with a failed
    // revision gives it up to any.
    let is_ready = |copy: &CopyView<'_>| (copy.weight > 0 && copy.capacity_percent == 100) || has_grown(copy, share);
    if primaries.is_empty() || !primaries.iter().all(|copy| is_ready(copy)) {
        let leaving = best_first(view, share, |copy| {
            is_avoided(view, copy) && copy.weight > 0 && !copy.runs_failed_revision
        });
        if !leaving.is_empty() {
            primaries.retain(|copy| copy.weight > 0);
            primaries.extend(leaving);
        }
    }
    if primaries.is_empty() {
        primaries = best_first(view, share, |_| true);
        if primaries.iter().any(|copy| !copy.runs_failed_revision) {
            primaries.retain(|copy| !copy.runs_failed_revision);
        }
    }
    if primaries.is_empty() {
        // With nowhere to go, traffic stays on a failing copy: part of it may still work.
        primaries = view.preferred_first(|copy| {
            let is_in_doubt = copy.verdict.is_inconclusive() && !copy.health.given_up;
            copy.weight > 0 && (copy.verdict == Verdict::Failing || is_in_doubt)
        });
    }
    primaries.truncate(view.wanted_actives());

    let is_wanted = |copy: &&CopyView<'_>| explicit_weight(view, copy) != Some(0);
    if primaries.iter().any(is_wanted) {
        primaries.retain(is_wanted);
    }
    primaries.sort_by_key(|copy| (copy.preference, copy.member));
    primaries
}

pub(super) fn explicit_weight(view: &View<'_>, copy: &CopyView<'_>) -> Option<u32> {
    view.desired.spec.placement.weights.get(copy.member.as_str()).copied()
}

/// In percent, in the order of `primaries`.
fn weights(view: &View<'_>, primaries: &[&CopyView<'_>]) -> Vec<u32> {
    if primaries.iter().any(|copy| explicit_weight(view, copy).is_some()) {
        return percentages(primaries.iter().map(|copy| explicit_weight(view, copy)));
    }
    let replicas = primaries.iter().map(|copy| match copy.live_report() {
        Some(report) if !report.replicas_unknown => Some(report.ready_replicas),
        _ => None,
    });
    let new = percentages(replicas.clone());
    let old: Vec<_> = primaries.iter().map(|copy| copy.weight).collect();
    let are_same_copies = !old.contains(&0) && old.iter().sum::<u32>() == 100;
    let is_close = old
        .iter()
        .zip(&new)
        .all(|(old, new)| old.abs_diff(*new) <= WEIGHT_TOLERANCE);
    let is_any_unknown = replicas.clone().any(|replicas| replicas.is_none());
    if are_same_copies && (is_close || is_any_unknown) {
        old
    } else {
        new
    }
}

/// Each is at least 1, and up to a hundred of them add up to 100. A score of `None` stands for the average.
fn percentages(scores: impl Iterator<Item = Option<u32>> + Clone) -> Vec<u32> {
    let scores = scores.map(|score| score.map(|score| u64::from(score.max(1))));
    let known = scores.clone().flatten();
    let average = known
        .clone()
        .sum::<u64>()
        .checked_div(known.count() as u64)
        .unwrap_or(1);
    let scores = scores.map(|score| score.unwrap_or(average));
    let total = scores.clone().sum::<u64>().max(1);

    let mut weights: Vec<u32> = scores
        .map(|score| u32::try_from(score * 100 / total).unwrap_or(100).max(1))
        .collect();
    let missing = 100usize.saturating_sub(weights.iter().sum::<u32>() as usize);
    for weight in weights.iter_mut().take(missing) {
        *weight += 1;
    }
    while weights.iter().sum::<u32>() > 100
        && let Some(largest) = weights.iter_mut().max().filter(|largest| **largest > 1)
    {
        *largest -= 1;
    }
    weights
}
