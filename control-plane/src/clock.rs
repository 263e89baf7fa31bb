//! The time, as the planner sees it.

use std::{
    sync::LazyLock,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use rayfleet_planner::Time;

/// Reads the wall clock once and counts on from there, so that a clock that is stepped cannot silence every member.
pub fn now() -> Time {
    static START: LazyLock<(Time, Instant)> = LazyLock::new(|| {
        (
            Time(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
            Instant::now(),
        )
    });
    START.0 + START.1.elapsed()
}
