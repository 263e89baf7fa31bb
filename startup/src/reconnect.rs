//! Keeps trying to reach the control plane, without a stampede and without flooding the log.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use crate::process::describe;

/// Jitter can double it. That still brings everyone back well within a restarted control plane's grace period.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// An attempt that lasted this long had worked, so the next failure is news.
const WORKED_AFTER: Duration = Duration::from_secs(10);

pub struct Reconnect {
    pauses: ExponentialBackoff,
    attempt_started: Instant,
    last_cause: String,
}

impl Default for Reconnect {
    fn default() -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times()
            .build();
        Self { pauses, attempt_started: Instant::now(), last_cause: String::new() }
    }
}

impl Reconnect {
    /// Logs why an attempt ended, if that is new, and waits until the next one is due.
    pub async fn pause_after(&mut self, error: &anyhow::Error) {
        if self.attempt_started.elapsed() > WORKED_AFTER {
            *self = Self::default();
        }
        crate::metrics::note_link(false);
        let cause = describe(error);
        if cause != self.last_cause {
            tracing::warn!(cause, "no link to the control plane; trying again");
            self.last_cause = cause;
        }
        sleep(self.pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        self.attempt_started = Instant::now();
    }
}
