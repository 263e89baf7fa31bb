//! Notes that a copy has started, and how long starting takes.

use crate::{
    Room, StartupTimes, Verdict,
    decision::{CopyChange, Decision, Decisions},
    view::View,
};

pub(crate) fn record<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let mut times = view.startup;
    for copy in &view.copies {
        let is_starting = copy.placed_at.is_some() || copy.room != Room::Seen;
        if is_starting && (copy.health.has_served || copy.verdict == Verdict::Idle) {
            decisions.change(copy, CopyChange::MarkStarted);
            if let Some(placed_at) = copy.placed_at.filter(|_| copy.health.has_served) {
                let seconds = view.now.0.saturating_sub(placed_at.0).div_ceil(1000);
                times.copy = u32::try_from(seconds).ok().filter(|seconds| *seconds > 0);
            }
        }
    }
    let reports = view.copies.iter().filter_map(|copy| copy.live_report());
    let deployments = reports.flat_map(|report| &report.deployments);
    let slowest = deployments.map(|(_, size)| size.startup_seconds).max().unwrap_or(0);
    // Each change is a write to the store.
    if slowest > 0
        && times
            .replica
            .is_none_or(|known| known.abs_diff(slowest) > known / 4 + 1)
    {
        times = StartupTimes {
            replica: Some(slowest),
            ..times
        };
    }
    if times != view.startup {
        decisions.push(Decision::SetStartupTimes(times));
    }
    decisions
}
