//! The time, as the planner sees it.

use std::{
    sync::LazyLock,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use parking_lot::RwLock;
use rayfleet_planner::Time;

const MAX_DRIFT: Duration = Duration::from_secs(30);

/// A reading of the wall clock, and when it was taken.
static BASE: LazyLock<RwLock<(Time, Instant)>> = LazyLock::new(|| RwLock::new((wall_clock(), Instant::now())));

fn wall_clock() -> Time {
    Time(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Counts on from one reading of the wall clock, so that a clock that is stepped cannot silence every member.
pub fn now() -> Time {
    let (time, taken) = *BASE.read();
    time + taken.elapsed()
}

/// Whether the wall clock has been corrected. Tokens would then expire at the wrong time, so the term must end.
pub fn has_drifted() -> bool {
    Duration::from_millis(now().0.abs_diff(wall_clock().0)) > MAX_DRIFT
}

/// For the start of a term, when nothing in memory holds a time.
pub fn follow_wall_clock() {
    if has_drifted() {
        tracing::warn!("the wall clock has been changed, and is followed from now on");
        *BASE.write() = (wall_clock(), Instant::now());
    }
}
