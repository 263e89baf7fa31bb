//! What gateways have counted of one revision's responses, and of a service's requests.

use serde::{Deserialize, Serialize};

/// Fewer responses than this give no rate and no typical time that another revision could be held to.
const MIN_FOR_BASELINE: u64 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResponseCounts {
    pub total: u64,
    /// Server errors, time-outs, hangs and cut streams.
    pub errors: u64,
    pub not_found: u64,
    /// How many were timed, and the geometric mean of the time until each began.
    pub timed: u64,
    pub typical_millis: f64,
}

impl ResponseCounts {
    pub const NONE: Self = Self {
        total: 0,
        errors: 0,
        not_found: 0,
        timed: 0,
        typical_millis: 0.0,
    };
    /// Above this all counts are halved, so that a long calm cannot hide new errors.
    const MAX_TOTAL: u64 = 10_000;

    pub fn add(&mut self, more: Self) {
        let timed = more.timed.min(more.total);
        if timed > 0 {
            let share = timed as f64 / (self.timed as f64 + timed as f64);
            self.typical_millis = self.typical_millis.powf(1.0 - share) * more.typical_millis.max(1.0).powf(share);
        }
        self.total = self.total.saturating_add(more.total);
        self.errors = self.errors.saturating_add(more.errors.min(more.total));
        self.not_found = self.not_found.saturating_add(more.not_found.min(more.total));
        self.timed = self.timed.saturating_add(timed);
        while self.total > Self::MAX_TOTAL {
            for count in [&mut self.total, &mut self.errors, &mut self.not_found, &mut self.timed] {
                *count /= 2;
            }
        }
    }

    /// Those that are neither errors nor 404s.
    pub fn sound(self) -> u64 {
        self.total.saturating_sub(self.errors + self.not_found)
    }

    pub fn percent(self, count: u64) -> u64 {
        (count * 100).checked_div(self.total).unwrap_or(0)
    }
}

/// How the last good revision answers. A field is `None` if it has not answered enough to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Baseline {
    pub error_percent: u64,
    pub not_found_percent: Option<u64>,
    pub typical_millis: Option<u64>,
}

impl Baseline {
    pub fn of(counts: ResponseCounts) -> Self {
        let percent = |count| (counts.total >= MIN_FOR_BASELINE).then(|| counts.percent(count));
        Self {
            error_percent: percent(counts.errors).unwrap_or(0),
            not_found_percent: percent(counts.not_found),
            typical_millis: (counts.timed >= MIN_FOR_BASELINE).then(|| counts.typical_millis.round() as u64),
        }
    }

    /// The more lenient of the two, in each field.
    pub fn max(self, other: Self) -> Self {
        Self {
            error_percent: self.error_percent.max(other.error_percent),
            not_found_percent: self.not_found_percent.max(other.not_found_percent),
            typical_millis: self.typical_millis.max(other.typical_millis),
        }
    }
}

/// What has become of a service's requests, as its clients saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub total: u32,
    pub resent: u32,
    pub held: u32,
    pub failed: u32,
}

impl RequestCounts {
    pub fn add(&mut self, more: Self) {
        self.total = self.total.saturating_add(more.total);
        self.resent = self.resent.saturating_add(more.resent);
        self.held = self.held.saturating_add(more.held);
        self.failed = self.failed.saturating_add(more.failed);
    }
}
