//! The outcomes of a copy's requests: counts for the control plane and the metrics, and passive health checking.

use std::{mem, time::Duration};

use tokio::time::Instant;

use crate::message::Outcome;

/// This many broken connections in a row eject a copy, even if it passes its probes.
pub const EJECTION_THRESHOLD: u32 = 5;
const EJECTION_TIME: Duration = Duration::from_secs(2);
/// For this long, a copy that has refused a request for lack of room is given no more than it had then.
const BUSY_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcomes {
    /// By [`Outcome::index`].
    pub totals: [u64; Outcome::LABELS.len()],
    unreported: Counts,
    consecutive_failures: u32,
    ejected_until: Option<Instant>,
    busy: Option<Busy>,
}

struct Busy {
    in_flight: usize,
    until: Instant,
}

#[derive(Default)]
pub struct Counts {
    pub responses: u64,
    /// The responses that were server errors, and the attempts that timed out.
    pub errors: u64,
    /// The copy has shed a request, or was full when one arrived.
    pub was_full: bool,
}

impl Outcomes {
    pub fn record(&mut self, outcome: Outcome, follows_error: bool, now: Instant) {
        self.totals[outcome.index()] += 1;
        if outcome == Outcome::ConnectionFailed {
            self.consecutive_failures = self.consecutive_failures.saturating_add(1);
            if self.consecutive_failures >= EJECTION_THRESHOLD {
                self.ejected_until = Some(now + EJECTION_TIME);
            }
            return;
        }
        self.consecutive_failures = 0;
        self.unreported.was_full |= matches!(outcome, Outcome::Shed { .. });
        self.ejected_until = None;
        // A lack of room is no evidence about a revision, and nor is a request that has failed elsewhere.
        if !follows_error && !matches!(outcome, Outcome::Shed { .. }) {
            self.unreported.responses += 1;
            self.unreported.errors += u64::from(!matches!(outcome, Outcome::Success | Outcome::ClientError));
        }
    }

    /// A gRPC error may come at the end of a response that has already been counted, perhaps in an earlier report.
    pub fn record_late_grpc_error(&mut self) {
        self.unreported.errors += 1;
        self.unreported.responses = self.unreported.responses.max(self.unreported.errors);
    }

    /// Records that the copy had no room for a request while it had `in_flight` others.
    pub fn record_busy(&mut self, in_flight: usize, now: Instant) {
        self.busy = Some(Busy {
            in_flight,
            until: now + BUSY_TIME,
        });
    }

    pub fn record_full(&mut self) {
        self.unreported.was_full = true;
    }

    pub fn is_ejected(&self, now: Instant) -> bool {
        self.ejected_until.is_some_and(|until| until > now)
    }

    /// The number of requests at which the copy has just refused one, or `None` if it has refused none lately.
    pub fn busy_at(&self, now: Instant) -> Option<usize> {
        let busy = self.busy.as_ref()?;
        (busy.until > now).then_some(busy.in_flight)
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> Counts {
        mem::take(&mut self.unreported)
    }
}
