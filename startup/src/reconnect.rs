//! Back-off for reconnecting to the control plane, with jitter and without repeated log lines.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use crate::process::describe;

/// The longest delay before jitter, which can double it. Every client then still reconnects well within a restarted
/// control plane's grace period.
const MAX_DELAY: Duration = Duration::from_secs(1);
/// An attempt that lasts this long counts as a success: the back-off starts again, and the next failure is logged.
const RESET_AFTER: Duration = Duration::from_secs(10);

pub struct Reconnect {
    delays: ExponentialBackoff,
    attempt_started: Instant,
    last_cause: String,
}

impl Default for Reconnect {
    fn default() -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(MAX_DELAY)
            .with_jitter()
            .without_max_times()
            .build();
        Self {
            delays,
            attempt_started: Instant::now(),
            last_cause: String::new(),
        }
    }
}

impl Reconnect {
    /// Logs why an attempt ended, unless the last one had the same cause, and waits until the next one is due.
    pub async fn wait_before_retry(&mut self, error: &anyhow::Error) {
        if self.attempt_started.elapsed() > RESET_AFTER {
            *self = Self::default();
        }
        crate::metrics::set_control_plane_linked(false);
        let cause = describe(error);
        if cause != self.last_cause {
            tracing::warn!(cause, "no link to the control plane; trying again");
            self.last_cause = cause;
        }
        sleep(self.delays.next().unwrap_or(MAX_DELAY)).await;
        self.attempt_started = Instant::now();
    }
}
