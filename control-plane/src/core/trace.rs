//! Ties a service's decisions together into one trace, from a command or a fault until the service is at rest again.

use std::time::Duration;

use rayfleet_planner::{Phase, Time};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{step, traces};
use tracing::Span;

use crate::store::records::EventRecord;

/// A service that never comes to rest starts a new trace after so long a pause.
const LAPSES_AFTER: Duration = Duration::from_secs(30 * 60);

/// Both are `traceparent`s, which are empty unless traces are exported.
#[derive(Clone, Default)]
pub struct Trace {
    /// The span that began the trace.
    root: String,
    lapses_at: Time,
    /// The latest decision, which instructions and routes carry.
    pub latest: String,
}

impl Trace {
    /// Starts a trace under the call that is being served.
    pub fn begin(&mut self, traceparent: &str, now: Time) {
        *self = Self {
            root: traceparent.to_owned(),
            lapses_at: now + LAPSES_AFTER,
            latest: traceparent.to_owned(),
        };
    }

    /// Returns a span for the decisions, if there are any.
    pub fn record(&mut self, key: &ObjectKey, decisions: &[EventRecord], phase: Phase, now: Time) -> Option<Span> {
        if self.lapses_at < now || (decisions.is_empty() && phase == Phase::Healthy) {
            self.root.clear();
        }
        let reason = &decisions.first()?.reason;
        // The evidence is left out, since it may quote a Serve config.
        let changes = || {
            decisions
                .iter()
                .map(|event| format!("{} {}", event.member, event.message))
                .collect::<Vec<_>>()
                .join("; ")
        };
        let span = step!(&self.root, "decide", service = %key, reason, changes = changes());
        self.latest = traces::traceparent(&span);
        if self.root.is_empty() {
            self.root.clone_from(&self.latest);
        }
        self.lapses_at = now + LAPSES_AFTER;
        Some(span)
    }
}
