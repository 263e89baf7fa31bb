//! The outcomes of a copy's requests: counts for the control plane, and passive health checking.

use std::{mem, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

/// This many broken connections in a row eject a copy, even if it passes its probes.
pub const EJECTION_THRESHOLD: u32 = 5;
const EJECTION_TIME: Duration = Duration::from_secs(2);
const BUSY_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcomes {
    unreported: Counts,
    consecutive_failures: u32,
    ejected_until: Option<Instant>,
    busy_until: Option<Instant>,
}

#[derive(Default)]
pub struct Counts {
    pub responses: u64,
    /// The responses that were server errors.
    pub errors: u64,
}

impl Outcomes {
    pub fn record_response(&mut self, status: StatusCode) {
        self.consecutive_failures = 0;
        self.ejected_until = None;
        self.unreported.responses += 1;
        self.unreported.errors += u64::from(status.is_server_error());
        // Serve answers 503 at `max_queued_requests`.
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            self.busy_until = Some(Instant::now() + BUSY_TIME);
        }
    }

    /// A gRPC error comes at the end of a response that has already been counted, perhaps in an earlier report.
    pub fn record_grpc_error(&mut self) {
        self.unreported.errors += 1;
        self.unreported.responses = self.unreported.responses.max(self.unreported.errors);
    }

    pub fn record_connection_failure(&mut self) {
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        if self.consecutive_failures >= EJECTION_THRESHOLD {
            self.ejected_until = Some(Instant::now() + EJECTION_TIME);
        }
    }

    pub fn is_ejected(&self, now: Instant) -> bool {
        self.ejected_until.is_some_and(|until| until > now)
    }

    /// Whether the copy has just answered 429 or 503.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| until > now)
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> Counts {
        mem::take(&mut self.unreported)
    }
}
