//! Starts the drills that `spec.drill` asks for.

use std::time::Duration;

use rayfleet_resources::fleet::DrillSchedule;

use super::start;
use crate::{
    DrillOrder, Time,
    decision::{Decision, Decisions},
    reasons::CommandRefusal,
    view::View,
};

/// A drill that is due waits until the service is at rest, and if its window closes first, for the next window.
pub fn start_if_due<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some(schedule) = view
        .desired
        .spec
        .drill
        .as_ref()
        .filter(|_| view.failovers.drill.is_none())
    else {
        return decisions;
    };
    let (due, closes) = next_chance(view, schedule);
    if !decisions.wait_until(due, view.now) {
        return decisions;
    }
    match start::start(view, None, DrillOrder::default()) {
        Ok(started) => return started,
        Err(CommandRefusal::Placement(_)) => decisions.push(Decision::AwaitOtherServices),
        Err(CommandRefusal::Command(_)) => {}
    }
    if let Some(closes) = closes {
        decisions.push(Decision::ReplanAt(closes));
    }
    decisions
}

/// When the next drill is due, and when its window closes.
fn next_chance(view: &View<'_>, schedule: &DrillSchedule) -> (Time, Option<Time>) {
    let every = schedule.every.duration();
    let last = view.failovers.scheduled_at;
    let Some(window) = &schedule.window else {
        return (last.map_or(Time(0), |last| last + every), None);
    };
    // A window has one drill. `every` counts from its opening, or a drill that began late would miss the next.
    let earliest = last.map_or(Time(0), |last| match window.at_or_after(last.0) {
        opening if opening.contains(&last.0) => (Time(opening.start) + every).max(Time(opening.end)),
        _ => last + every,
    });
    let opening = window.at_or_after(earliest.max(view.now).0);
    let delay = spread(view, (opening.end - opening.start) / 2);
    ((Time(opening.start) + delay).max(earliest), Some(Time(opening.end)))
}

/// Services that share a window start at different times in it, so that they do not compete for spare room.
fn spread(view: &View<'_>, within_millis: u64) -> Duration {
    let name = view.desired.key.to_string();
    let hash = name.bytes().fold(0u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    Duration::from_millis(hash % within_millis.max(1))
}
