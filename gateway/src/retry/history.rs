//! The attempts of one request that have failed.

use std::{sync::Arc, time::Duration};

/// Bounds the harm of a request that breaks the connections to whatever it is sent to.
pub const MAX_DELIVERIES: usize = 3;
/// A request that two copies have answered with an error is most likely at fault itself.
const MAX_ERRORS: usize = 2;
/// A copy that has just lost a request does not get it again for this long, which lets its probes catch up.
pub const COOLDOWN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// No byte of the request left the gateway.
    NotSent,
    /// The copy says that it has not acted on the request, but a body that streams has been used up.
    Refused,
    /// The connection broke, and the copy may have acted on the request.
    Lost,
    /// The copy answered that it has no room.
    Shed {
        may_have_run: bool,
    },
    ServerError,
    TimedOut,
    /// The copy answered that the replica has died. An innocent request is known not to have caused that.
    ReplicaDied {
        is_innocent: bool,
    },
    /// The client did not send the whole body.
    ClientBody,
}

impl Failure {
    fn is_delivery(self) -> bool {
        !matches!(
            self,
            Self::NotSent | Self::Refused | Self::ClientBody | Self::Shed { may_have_run: false }
        )
    }

    /// Whether the request may be the cause, and may harm the next copy too.
    fn is_error(self) -> bool {
        matches!(
            self,
            Self::ServerError | Self::TimedOut | Self::ReplicaDied { is_innocent: false }
        )
    }

    /// Whether the application has failed the request, or has had its time.
    fn is_server_error(self) -> bool {
        matches!(self, Self::ServerError | Self::TimedOut)
    }

    /// Whether the copy has had its say. After any other failure it may get the request again.
    pub fn is_final_for_copy(self) -> bool {
        matches!(self, Self::Shed { .. } | Self::ServerError | Self::TimedOut)
    }
}

#[derive(Default)]
pub struct History {
    /// The latest last. Repeated failures that delivered nothing are kept once for each member.
    failures: Vec<(Arc<str>, Failure)>,
    /// Each member with the end of its cooldown.
    cooldowns: Vec<(Arc<str>, Duration)>,
}

impl History {
    pub fn record(&mut self, member: Arc<str>, failure: Failure, now: Duration) {
        if !failure.is_final_for_copy() {
            self.cooldowns.push((member.clone(), now + COOLDOWN));
        }
        // A copy that was full before this attempt may have room by now, and its refusal no longer says that nothing ran.
        if matches!(failure, Failure::Lost | Failure::ReplicaDied { .. }) {
            self.failures
                .retain(|(_, earlier)| *earlier != Failure::Shed { may_have_run: false });
        }
        self.failures
            .retain(|(other, earlier)| *other != member || earlier.is_delivery());
        self.failures.push((member, failure));
    }

    pub fn is_empty(&self) -> bool {
        self.failures.is_empty()
    }

    /// How often a copy may have acted on the request.
    pub fn deliveries(&self) -> usize {
        self.count(Failure::is_delivery)
    }

    /// Whether one more attempt beside `in_flight` others could take the request past its limit of errors.
    pub fn has_erred_enough(&self, in_flight: usize) -> bool {
        let errors = self.count(Failure::is_error);
        errors > 0 && errors + in_flight >= MAX_ERRORS
    }

    pub fn has_server_error(&self) -> bool {
        self.count(Failure::is_server_error) > 0
    }

    /// The members of the first two server errors, or `None` if there have been fewer.
    pub fn two_server_errors(&self) -> Option<[&str; 2]> {
        let mut errors = self.failures.iter().filter(|(_, failure)| failure.is_server_error());
        Some([&errors.next()?.0, &errors.next()?.0])
    }

    /// Whether some copy has answered with an error, or has had its time.
    pub fn has_final_answer(&self) -> bool {
        self.count(Failure::is_final_for_copy) > 0
    }

    /// The latest failure that was more than a broken connection.
    pub fn last_answer(&self) -> Option<Failure> {
        let mut failures = self.failures.iter().map(|(_, failure)| *failure);
        failures.rfind(|failure| failure.is_final_for_copy() || matches!(failure, Failure::ReplicaDied { .. }))
    }

    pub fn was_delivered_to(&self, member: &str) -> bool {
        self.has(member, Failure::is_delivery)
    }

    pub fn has_had_its_say(&self, member: &str) -> bool {
        self.has(member, Failure::is_final_for_copy)
    }

    pub fn is_cooling_down(&self, member: &str) -> bool {
        self.cooldowns.iter().any(|(other, _)| **other == *member)
    }

    pub fn next_cooldown_end(&self) -> Option<Duration> {
        self.cooldowns.iter().map(|(_, until)| *until).min()
    }

    pub fn end_cooldowns(&mut self, now: Duration) {
        self.cooldowns.retain(|(_, until)| *until > now);
    }

    fn count(&self, test: fn(Failure) -> bool) -> usize {
        self.failures.iter().filter(|(_, failure)| test(*failure)).count()
    }

    fn has(&self, member: &str, test: fn(Failure) -> bool) -> bool {
        self.failures
            .iter()
            .any(|(other, failure)| **other == *member && test(*failure))
    }
}
