//! Status conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use rayfleet_reasons::Reason;

/// Ray's messages can be whole tracebacks, and every one is stored and sent on.
const MAX_MESSAGE_BYTES: usize = 2000;

/// Builds a status' conditions. A transition time moves only when its condition's status does.
pub struct Conditions<'a> {
    before: &'a [Condition],
    now: Timestamp,
    pub list: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn after(before: &'a [Condition], now: Timestamp) -> Self {
        Self {
            before,
            now,
            list: Vec::new(),
        }
    }

    pub fn set(&mut self, kind: &str, holds: bool, reason: impl Reason, message: &str) {
        self.set_verbatim(kind, holds, reason.name(), message);
    }

    /// For a reason that may come from Kubernetes, and so can be any word.
    pub fn set_verbatim(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        self.set_status(kind, if holds { "True" } else { "False" }, reason, message);
    }

    pub fn set_unknown(&mut self, kind: &str, reason: impl Reason, message: &str) {
        self.set_status(kind, "Unknown", reason.name(), message);
    }

    fn set_status(&mut self, kind: &str, status: &str, reason: &str, message: &str) {
        let unchanged = find(self.before, kind).filter(|old| old.status == status);
        self.list.push(Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: shorten(message),
            last_transition_time: unchanged.map_or(Time(self.now), |old| old.last_transition_time.clone()),
            observed_generation: None,
        });
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// Keeps both ends, because a traceback has its cause last.
pub fn shorten(message: &str) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.to_owned();
    }
    let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 4);
    let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
    format!("{} [...] {}", &message[..start], &message[end..])
}
