//! What has become of the requests that were sent to one copy.

use std::{mem, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

/// So many broken connections in a row take a copy out of use, although it passes its probes.
pub const FAILURES_UNTIL_SHUNNED: u32 = 5;
const SHUNNED_FOR: Duration = Duration::from_secs(2);
const BUSY_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcomes {
    /// Since they were last taken.
    answers: u64,
    errors: u64,
    failures_in_a_row: u32,
    shunned_until: Option<Instant>,
    busy_until: Option<Instant>,
}

fn lasts(until: Option<Instant>) -> bool {
    until.is_some_and(|until| until > Instant::now())
}

impl Outcomes {
    pub fn note_answer(&mut self, status: StatusCode) {
        (self.failures_in_a_row, self.shunned_until) = (0, None);
        self.answers += 1;
        self.errors += u64::from(status.is_server_error());
        // Serve answers 503 at `max_queued_requests`.
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            self.busy_until = Some(Instant::now() + BUSY_FOR);
        }
    }

    /// It comes at the end of an answer that has been counted, perhaps in an earlier report.
    pub fn note_grpc_error(&mut self) {
        self.errors += 1;
        self.answers = self.answers.max(self.errors);
    }

    pub fn note_failure(&mut self) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failures_in_a_row >= FAILURES_UNTIL_SHUNNED {
            self.shunned_until = Some(Instant::now() + SHUNNED_FOR);
        }
    }

    pub fn is_shunned(&self) -> bool {
        lasts(self.shunned_until)
    }

    pub fn is_busy(&self) -> bool {
        lasts(self.busy_until)
    }

    /// How many answers it has given since the last call, and how many of those were errors.
    pub fn take_counts(&mut self) -> (u64, u64) {
        (mem::take(&mut self.answers), mem::take(&mut self.errors))
    }
}
