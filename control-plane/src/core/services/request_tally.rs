//! Counts a service's requests for the reports on its drills and failovers.

use std::time::Duration;

use rayfleet_planner::{Failovers, RequestCounts, Time};

/// Gateways fail over before the control plane notices. So a failover's count begins with the last one or two of these.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub struct RequestTally {
    pub in_drill: RequestCounts,
    /// While there is no failover, this has the present interval and the one before.
    pub in_failover: RequestCounts,
    interval_began: Time,
    in_interval: RequestCounts,
}

impl RequestTally {
    pub fn record(&mut self, counts: RequestCounts, failovers: &Failovers, now: Time) {
        self.forget_old(failovers, now);
        self.in_interval.add(counts);
        self.in_failover.add(counts);
        if failovers.drill.is_some() {
            self.in_drill.add(counts);
        }
    }

    /// For a plan that has gone from `before` to `after`.
    pub fn follow(&mut self, before: &Failovers, after: &Failovers, now: Time) {
        self.forget_old(before, now);
        if after.drill.is_none() {
            self.in_drill = RequestCounts::default();
        }
        if before.real.is_some() && after.real.is_none() {
            (self.in_failover, self.in_interval) = Default::default();
        }
    }

    fn forget_old(&mut self, failovers: &Failovers, now: Time) {
        if failovers.real.is_some() || now < self.interval_began + INTERVAL {
            return;
        }
        let is_recent = now < self.interval_began + 2 * INTERVAL;
        self.in_failover = if is_recent {
            self.in_interval
        } else {
            RequestCounts::default()
        };
        self.in_interval = RequestCounts::default();
        self.interval_began = if is_recent { self.interval_began + INTERVAL } else { now };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_a_failover_only_the_last_seconds_are_kept() {
        let (mut tally, none) = (RequestTally::default(), Failovers::default());
        let one = RequestCounts {
            total: 1,
            ..RequestCounts::default()
        };
        for second in 100..132 {
            tally.record(one, &none, Time(second * 1000));
        }
        assert_eq!((tally.in_failover.total, tally.in_drill.total), (7, 0));
        tally.follow(&none, &none, Time(200_000));
        assert_eq!(tally.in_failover.total, 0);
    }
}
