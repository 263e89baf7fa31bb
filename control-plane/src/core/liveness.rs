//! Whether a member's agent is there, by its heartbeats.

use std::time::Duration;

use rayfleet_planner::{Presence, Time};

/// A member's copies are probed from then on, so that the probes have a result by the time that it counts as silent.
const LATE_AFTER: Duration = Duration::from_millis(1400);
/// Two missed heartbeats, and half of a third.
const SILENT_AFTER: Duration = Duration::from_millis(2500);
/// How long a member has to connect after it joins or the control plane starts.
const GRACE: Duration = Duration::from_secs(5);
/// Added for each member of the fleet, when all of them may be connecting at once.
const GRACE_FOR_EACH_MEMBER: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LivenessState {
    pub presence: Presence,
    /// The member is silent, or soon will be, so the control plane probes its copies.
    pub is_late: bool,
}

#[derive(Clone)]
pub struct Liveness {
    /// What [`Self::state_at`] gave when the member was last checked.
    pub state: LivenessState,
    pub last_heartbeat: Option<Time>,
    /// Silence before this time is not held against the member.
    listening_since: Time,
    grace: Duration,
}

impl Liveness {
    pub fn awaited(now: Time) -> Self {
        let state = LivenessState {
            presence: Presence::Awaited,
            is_late: false,
        };
        Self {
            state,
            last_heartbeat: None,
            listening_since: now,
            grace: GRACE,
        }
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.state.presence, Presence::Silent { .. })
    }

    pub fn state_at(&self, now: Time) -> LivenessState {
        let (presence, since, limit) = match self.last_heartbeat {
            Some(heartbeat) if heartbeat >= self.listening_since => (Presence::Live, heartbeat, SILENT_AFTER),
            _ => (Presence::Awaited, self.listening_since, self.grace),
        };
        let silent_at = since + limit;
        LivenessState {
            presence: if now >= silent_at {
                Presence::Silent { since }
            } else {
                presence
            },
            is_late: now + (SILENT_AFTER - LATE_AFTER) >= silent_at,
        }
    }

    /// For time in which no heartbeat could have been heard. A member that was silent before stays so.
    pub fn reset_grace_period(&mut self, fleet_size: usize, now: Time) {
        self.grace = GRACE + GRACE_FOR_EACH_MEMBER * fleet_size.try_into().unwrap_or(u32::MAX);
        if self.is_silent() {
            return;
        }
        self.listening_since = match self.last_heartbeat {
            Some(heartbeat) if heartbeat + LATE_AFTER > now => heartbeat,
            _ => now,
        };
    }

    /// Gives even a silent member a new grace period.
    pub fn await_again(&mut self, now: Time) {
        self.listening_since = now;
        self.state.presence = Presence::Awaited;
    }
}
