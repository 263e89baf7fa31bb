//! Finds a copy that passes its probes, but only errs or only hangs. It has no I/O and no clock.
//!
//! Failures alone prove nothing, since the requests may be at fault. So a copy that keeps failing is first a suspect,
//! and shares its traffic with another at random. It is an outlier only if that other copy does well meanwhile.

mod latency;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use self::latency::UsualLatency;

/// This many failures with no success in between make a copy a suspect.
pub const SUSPECT_AFTER: u32 = 3;
/// A suspect is an outlier once it has failed this often while another copy has succeeded as often, and never failed.
/// If both treat requests alike, the chance of that is below one in a million.
pub const EVIDENCE: u32 = 10;
/// An outlier is reported as failing once it has been one for this long, and has failed this often more.
const REPORT_AFTER: Duration = Duration::from_secs(5);
const REPORT_AFTER_FAILURES: u32 = 4;
const MIN_TRIAL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_TRIAL_INTERVAL: Duration = Duration::from_secs(30);
/// Without requests nothing shows that a copy has been mended, so old failures stop counting.
pub const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    #[default]
    Good,
    Suspect,
    /// The copy gets only a trial request now and then, while another can serve.
    Outlier,
    /// An outlier that has failed its trials too. The control plane is told.
    Failing,
}

/// The copies, as one application's requests show them.
#[derive(Default)]
pub struct OutlierDetector {
    latency: UsualLatency,
    /// One for each copy whose last request failed.
    streaks: Vec<Streak>,
}

struct Streak {
    member: Arc<str>,
    last_failure: Instant,
    stage: Stage,
}

enum Stage {
    Failures(u32),
    Suspect {
        since: Instant,
        comparisons: Vec<Comparison>,
    },
    Outlier {
        since: Instant,
        failures: u32,
        next_trial: Instant,
    },
}

/// What has happened since another copy last failed.
struct Comparison {
    other: Arc<str>,
    others_successes: u32,
    own_failures: u32,
}

impl Streak {
    fn standing(&self) -> Standing {
        match self.stage {
            Stage::Failures(_) => Standing::Good,
            Stage::Suspect { .. } => Standing::Suspect,
            Stage::Outlier { since, failures, .. } => {
                if failures >= REPORT_AFTER_FAILURES && self.last_failure >= since + REPORT_AFTER {
                    Standing::Failing
                } else {
                    Standing::Outlier
                }
            }
        }
    }

    fn record_own_failure(&mut self, sent: Instant, now: Instant) {
        self.last_failure = now;
        match &mut self.stage {
            Stage::Failures(count) if *count + 1 >= SUSPECT_AFTER => {
                self.stage = Stage::Suspect {
                    since: now,
                    comparisons: Vec::new(),
                };
            }
            // An earlier request was not shared out by chance, and may only be one of a burst of long ones.
            Stage::Suspect { since, .. } | Stage::Outlier { since, .. } if sent < *since => {}
            Stage::Failures(count) | Stage::Outlier { failures: count, .. } => *count = count.saturating_add(1),
            Stage::Suspect { comparisons, .. } => {
                for comparison in comparisons {
                    comparison.own_failures = comparison.own_failures.saturating_add(1);
                }
            }
        }
        self.weigh_evidence(now);
    }

    fn record_others_success(&mut self, other: &Arc<str>, now: Instant) {
        let Stage::Suspect { comparisons, .. } = &mut self.stage else {
            return;
        };
        match comparisons.iter_mut().find(|comparison| comparison.other == *other) {
            Some(comparison) => comparison.others_successes = comparison.others_successes.saturating_add(1),
            None => comparisons.push(Comparison {
                other: other.clone(),
                others_successes: 1,
                own_failures: 0,
            }),
        }
        self.weigh_evidence(now);
    }

    fn record_others_failure(&mut self, other: &Arc<str>) {
        if let Stage::Suspect { comparisons, .. } = &mut self.stage {
            comparisons.retain(|comparison| comparison.other != *other);
        }
    }

    fn weigh_evidence(&mut self, now: Instant) {
        let is_clear = |comparison: &Comparison| comparison.others_successes.min(comparison.own_failures) >= EVIDENCE;
        if matches!(&self.stage, Stage::Suspect { comparisons, .. } if comparisons.iter().any(is_clear)) {
            self.stage = Stage::Outlier {
                since: now,
                failures: 0,
                next_trial: now + MIN_TRIAL_INTERVAL,
            };
        }
    }
}

impl OutlierDetector {
    pub fn standing(&self, member: &str) -> Standing {
        let streak = self.streaks.iter().find(|streak| *streak.member == *member);
        streak.map_or(Standing::Good, Streak::standing)
    }

    /// How many copies the control plane should hear of.
    pub fn failing_copies(&self) -> usize {
        self.streaks
            .iter()
            .filter(|streak| streak.standing() == Standing::Failing)
            .count()
    }

    /// A request counts as hanging when its copy has answered nothing for this long.
    pub fn hang_after(&self) -> Duration {
        self.latency.hang_after()
    }

    /// Returns whether the standing of some copy has changed, as the other methods that return `bool` do.
    pub fn record_success(&mut self, member: &Arc<str>, latency: Duration, now: Instant) -> bool {
        self.latency.record(latency);
        self.change(|streaks| {
            streaks.retain(|streak| streak.member != *member);
            for streak in streaks {
                streak.record_others_success(member, now);
            }
        })
    }

    /// Records the failure of a request that another copy has failed before. That shows only that the request is bad.
    pub fn record_repeated_failure(&mut self, member: &Arc<str>) {
        for streak in &mut self.streaks {
            streak.record_others_failure(member);
        }
    }

    pub fn record_failure(&mut self, member: &Arc<str>, sent: Instant, now: Instant) -> bool {
        self.change(|streaks| {
            if !streaks.iter().any(|streak| streak.member == *member) {
                streaks.push(Streak {
                    member: member.clone(),
                    last_failure: now,
                    stage: Stage::Failures(0),
                });
            }
            for streak in streaks {
                if streak.member == *member {
                    streak.record_own_failure(sent, now);
                } else {
                    streak.record_others_failure(member);
                }
            }
        })
    }

    pub fn forget_old_failures(&mut self, now: Instant) -> bool {
        self.change(|streaks| streaks.retain(|streak| now < streak.last_failure + FORGET_AFTER))
    }

    /// The outlier that should get the next request, if one is due. One success ends its ejection.
    pub fn take_trial(&mut self, now: Instant) -> Option<Arc<str>> {
        self.streaks.iter_mut().find_map(|streak| match &mut streak.stage {
            Stage::Outlier { since, next_trial, .. } if now >= *next_trial => {
                *next_trial = now + ((now - *since) / 4).clamp(MIN_TRIAL_INTERVAL, MAX_TRIAL_INTERVAL);
                Some(streak.member.clone())
            }
            _ => None,
        })
    }

    fn change(&mut self, change: impl FnOnce(&mut Vec<Streak>)) -> bool {
        let standings = |streaks: &[Streak]| -> Vec<_> {
            let all = streaks.iter().map(Streak::standing);
            all.filter(|standing| *standing != Standing::Good).collect()
        };
        let before = standings(&self.streaks);
        change(&mut self.streaks);
        standings(&self.streaks) != before
    }
}
