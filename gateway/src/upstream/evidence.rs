//! What a copy's answers show about the revision that it runs. The control plane judges a rollout by this.

use std::{mem, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

use crate::message::Outcome;

/// For this long after a copy's revision has changed, a new connection may still lead to the RayCluster before.
pub const SWITCH_TIME: Duration = Duration::from_secs(2);
/// A node that dies breaks all its requests at once. So after [`CALM`], those that break within this count as one.
const INCIDENT_TIME: Duration = Duration::from_secs(2);
const CALM: Duration = Duration::from_secs(30);

/// What one attempt has shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// With the time until the response began.
    Success(Duration),
    /// The request was at fault.
    Refusal,
    NotFound,
    /// An error, a time-out or a hang.
    Error,
    /// The replica died, or the response was cut.
    Break,
}

impl Finding {
    /// `None` if the outcome says nothing about a revision, as a lack of room does not.
    pub fn of(outcome: Outcome, status: StatusCode, latency: Duration) -> Option<Self> {
        match outcome {
            Outcome::Success => Some(Self::Success(latency)),
            Outcome::ClientError if status == StatusCode::NOT_FOUND => Some(Self::NotFound),
            Outcome::ClientError => Some(Self::Refusal),
            Outcome::ServerError | Outcome::TimedOut => Some(Self::Error),
            Outcome::ReplicaDied => Some(Self::Break),
            Outcome::Shed { .. } | Outcome::ConnectionFailed => None,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    pub answers: u64,
    pub errors: u64,
    pub not_found: u64,
    pub timed: u64,
    sum_of_log_millis: f64,
}

impl Counts {
    /// The geometric mean, which a few long requests do not dominate.
    pub fn typical_millis(&self) -> u32 {
        (self.sum_of_log_millis / self.timed.max(1) as f64).exp().round() as u32
    }
}

#[derive(Default)]
pub struct Evidence {
    /// An attempt that was sent before this may have reached another revision.
    counts_from: Option<Instant>,
    /// The first and the last break, with no [`CALM`] in between.
    breaks: Option<(Instant, Instant)>,
    /// An attempt that was in flight then is not timed, since the load may be what made it slow.
    last_overload: Option<Instant>,
    unreported: Counts,
}

impl Evidence {
    pub fn of_new_revision(now: Instant) -> Self {
        Self {
            counts_from: Some(now + SWITCH_TIME),
            ..Self::default()
        }
    }

    pub fn record_overload(&mut self, at: Instant) {
        self.last_overload = self.last_overload.max(Some(at));
    }

    pub fn record(&mut self, finding: Finding, sent: Instant, now: Instant) {
        if self.counts_from.is_some_and(|from| sent < from) || (finding == Finding::Break && self.repeats_break(now)) {
            return;
        }
        let counts = &mut self.unreported;
        counts.answers += 1;
        match finding {
            Finding::Success(_) if self.last_overload.is_some_and(|at| sent <= at) => {}
            Finding::Success(latency) => {
                counts.timed += 1;
                counts.sum_of_log_millis += (latency.as_secs_f64() * 1000.0).max(1.0).ln();
            }
            Finding::Refusal => {}
            Finding::NotFound => counts.not_found += 1,
            Finding::Error | Finding::Break => counts.errors += 1,
        }
    }

    fn repeats_break(&mut self, now: Instant) -> bool {
        let first = self
            .breaks
            .filter(|(_, last)| now < *last + CALM)
            .map(|(first, _)| first);
        self.breaks = Some((first.unwrap_or(now), now));
        first.is_some_and(|first| now < first + INCIDENT_TIME)
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> Counts {
        mem::take(&mut self.unreported)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_may_have_reached_the_revision_before_does_not_count() {
        let changed = Instant::now();
        let mut evidence = Evidence::of_new_revision(changed);
        evidence.record(Finding::Success(CALM), changed + SWITCH_TIME / 2, changed + CALM);
        assert_eq!(evidence.take_counts(), Counts::default());
        evidence.record(Finding::Error, changed + SWITCH_TIME, changed + CALM);
        assert_eq!(evidence.take_counts().errors, 1);
    }

    #[test]
    fn one_incident_is_one_error_and_breaks_that_go_on_all_count() {
        let (start, mut evidence) = (Instant::now(), Evidence::default());
        let mut errors_at = |second| {
            for _ in 0..100 {
                evidence.record(Finding::Break, start, start + Duration::from_secs(second));
            }
            evidence.take_counts().errors
        };
        assert_eq!([0, 1, 2, 20, 60].map(&mut errors_at), [1, 0, 100, 100, 1]);
    }

    #[test]
    fn the_typical_time_is_the_geometric_mean() {
        let (now, mut evidence) = (Instant::now(), Evidence::default());
        for millis in [10, 100, 1000] {
            evidence.record(Finding::Success(Duration::from_millis(millis)), now, now);
        }
        assert_eq!(evidence.take_counts().typical_millis(), 100);
    }
}
