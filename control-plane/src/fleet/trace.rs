//! Ties a service's decisions together into one trace, from an order or a fault until the service is at rest again.

use std::time::Duration;

use rayfleet_planner::{Phase, Time};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{step, traces};
use tracing::Span;

use crate::{clock, store::records::EventRecord};

/// A service that never comes to rest starts a new trace after so long a pause.
const LAPSES_AFTER: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub struct Trace {
    /// The `traceparent` of the span that began it, and until when it holds.
    root: Option<(String, Time)>,
    /// That of the latest decision, for instructions.
    pub latest: String,
}

impl Trace {
    /// Under the call that is being served.
    pub fn begin(&mut self) {
        self.latest = traces::traceparent(&Span::current());
        self.root = (!self.latest.is_empty()).then(|| (self.latest.clone(), clock::now() + LAPSES_AFTER));
    }

    /// The span lasts until the decisions are stored and published.
    pub fn note(&mut self, key: &ObjectKey, decisions: &[EventRecord], phase: Phase, now: Time) -> Option<Span> {
        self.root.take_if(|(_, until)| *until < now || (decisions.is_empty() && phase == Phase::Healthy));
        let reason = &decisions.first()?.reason;
        // Not the evidence, which may quote a Serve config.
        let changes =
            || decisions.iter().map(|it| format!("{} {}", it.member, it.message)).collect::<Vec<_>>().join("; ");
        let parent = self.root.take().map(|(parent, _)| parent);
        let span = step!(parent.as_deref().unwrap_or_default(), "decide", service = %key, reason, changes = changes());
        self.latest = traces::traceparent(&span);
        self.root =
            (!self.latest.is_empty()).then(|| (parent.unwrap_or_else(|| self.latest.clone()), now + LAPSES_AFTER));
        Some(span)
    }
}

/// A value, and the decision that made it. A later decision that comes to the same value is no change.
#[derive(Clone)]
pub struct Traced<T> {
    pub value: T,
    pub traceparent: String,
}

impl<T: PartialEq> PartialEq for Traced<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}
