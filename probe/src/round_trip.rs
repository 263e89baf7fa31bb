//! The measured round trip to a copy, and the time limits that follow from it.

use std::time::Duration;

/// Assumed until a connection has been timed.
const INITIAL: Duration = Duration::from_millis(100);
const MAX: Duration = Duration::from_secs(1);
/// The time between the repeats of a connection's first packet.
const REPEAT_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Default)]
pub struct RoundTrip(Option<Duration>);

impl RoundTrip {
    /// The estimate rises at once and falls slowly, so that jitter makes the limits longer.
    pub fn record(&mut self, sample: Duration) {
        let sample = sample.min(MAX);
        let before = self.0.unwrap_or(sample);
        self.0 = Some(sample.max((before * 3 + sample) / 4));
    }

    fn estimate(self) -> Duration {
        self.0.unwrap_or(INITIAL)
    }

    /// When to start a connection's attempt with this number. The kernel would repeat a lost packet only after a second.
    pub fn attempt_delay(self, number: u32) -> Duration {
        match number {
            0 => Duration::ZERO,
            _ => self.estimate() * 5 / 4 + REPEAT_INTERVAL * number,
        }
    }

    /// The copy's kernel accepts a connection however busy Ray is, so a connection is overdue sooner than an answer.
    pub fn connect_overdue_after(self) -> Duration {
        Duration::from_millis(200) + self.estimate() * 3
    }

    pub fn connect_timeout(self) -> Duration {
        Duration::from_millis(1500) + self.estimate() * 3
    }

    pub fn handshake_timeout(self) -> Duration {
        Duration::from_secs(2) + self.estimate() * 8
    }

    /// Counted from the connection on. It leaves time for a TLS handshake, and for a lost packet to be sent again.
    pub fn answer_overdue_after(self) -> Duration {
        Duration::from_millis(500) + self.estimate() * 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connector::ATTEMPTS;

    #[test]
    fn every_attempt_to_connect_can_be_answered_before_the_connection_is_overdue() {
        for millis in [0, 1, 80, 250, 1000] {
            let sample = Duration::from_millis(millis);
            let mut round_trip = RoundTrip::default();
            round_trip.record(sample);
            assert!(round_trip.attempt_delay(1) > sample, "{millis} ms");
            assert!(round_trip.attempt_delay(ATTEMPTS - 1) + sample < round_trip.connect_overdue_after());
        }
    }

    #[test]
    fn the_estimate_rises_at_once_and_falls_slowly() {
        let mut round_trip = RoundTrip::default();
        let estimates = [20, 100, 20, 20, 5000].map(|millis| {
            round_trip.record(Duration::from_millis(millis));
            round_trip.estimate().as_millis()
        });
        assert_eq!(estimates, [20, 100, 80, 65, 1000]);
    }
}
