//! How long a service usually takes, so that a slow model is not taken for one that hangs.

use std::{mem, time::Duration};

/// The slowest answer is remembered for between one and two windows of this many.
const WINDOW: u32 = 200;
const MULTIPLE_OF_SLOWEST: u32 = 4;
const MIN_HANG_AFTER: Duration = Duration::from_secs(3);
const HANG_AFTER_WITHOUT_ANSWERS: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct UsualLatency {
    /// `None` is below every duration, and means that the window has no answer.
    slowest: Option<Duration>,
    slowest_before: Option<Duration>,
    count: u32,
}

impl UsualLatency {
    pub fn record(&mut self, latency: Duration) {
        self.slowest = self.slowest.max(Some(latency));
        self.count += 1;
        if self.count == WINDOW {
            self.slowest_before = mem::take(&mut self.slowest);
            self.count = 0;
        }
    }

    pub fn hang_after(&self) -> Duration {
        match self.slowest.max(self.slowest_before) {
            Some(slowest) => (slowest * MULTIPLE_OF_SLOWEST).max(MIN_HANG_AFTER),
            None => HANG_AFTER_WITHOUT_ANSWERS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_slowest_of_the_recent_answers() {
        let mut latency = UsualLatency::default();
        assert_eq!(latency.hang_after(), HANG_AFTER_WITHOUT_ANSWERS);
        latency.record(Duration::from_secs(60));
        for _ in 1..2 * WINDOW {
            assert_eq!(latency.hang_after(), Duration::from_secs(240));
            latency.record(Duration::from_millis(10));
        }
        assert_eq!(latency.hang_after(), MIN_HANG_AFTER);
    }
}
