//! Decides, for one request, when to send, hedge, wait or fail. It is a synchronous state machine with no I/O and
//! no clock: every time in it is a `Duration` since the request arrived.
//!
//! The pauses are fixed, and are not a back-off. They are kept for each copy, and a request goes to another at once.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use rand::Rng;
use rayfleet_reasons::gateway::GatewayError;

use crate::{
    balance::{Balancer, Candidate, CopyState, Eligibility},
    routing::RequestAttributes,
};

/// Bounds the harm of a request that crashes whatever it is sent to.
const MAX_DELIVERIES: usize = 3;
/// A copy that has just failed a request does not get it again for this long, which lets its probes catch up.
const COOLDOWN: Duration = Duration::from_secs(1);
/// How often a request asks an empty retry budget again.
const BUDGET_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub enum Event {
    Arrived,
    /// The route, or the state of one of its copies, has changed.
    RouteChanged,
    /// The time that [`Retry::timer`] gave has come.
    TimerFired,
    AttemptFailed {
        member: Arc<str>,
        failure: Failure,
    },
    /// Ends [`WaitFor::HedgeSlot`].
    HedgeSlotAcquired,
    /// Ends [`WaitFor::Turn`].
    TurnReached,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// No byte of the request left the gateway.
    NotSent,
    /// The copy says that it has not acted on the request, but a body that streams has been used up.
    Refused,
    /// The copy may have acted on the request.
    Lost,
    /// The client did not send the whole body.
    ClientBody,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Send the request to the candidate with this index.
    Send(usize),
    /// Like `Send`, while earlier attempts go on. The first answer wins.
    Hedge(usize),
    Wait(WaitFor),
    Fail(GatewayError),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitFor {
    /// The answer to an attempt in flight.
    Answer,
    /// An answer, or else one of the service's hedge slots.
    HedgeSlot,
    /// A copy that may take the request. The request is held in the service's queue meanwhile.
    Copy,
    /// The held request's turn in the queue's slow start.
    Turn,
}

/// The outlook for an attempt on a copy. It differs from that copy's [`CopyState`], which is about new requests: an
/// attempt goes on undisturbed on a copy that has been ejected, or has left the route.
#[derive(Clone, Copy, PartialEq)]
pub enum Outlook {
    Good,
    /// The control plane suspects that the copy's replicas are dead. Its proxy would then never answer.
    Doubted,
    /// The copy takes connections, but fails its probes.
    Degraded,
    Down,
}

/// The world at the moment of an event.
pub struct Snapshot<'a> {
    pub now: Duration,
    /// How long the request may wait while no copy can serve.
    pub hold: Duration,
    pub balancer: Balancer<'a>,
    /// For each member that the request has been sent to.
    pub outlooks: &'a [(&'a str, Outlook)],
    /// Takes one retry from the service's budget, or returns false if that is empty.
    pub withdraw_retry: &'a dyn Fn() -> bool,
}

impl Snapshot<'_> {
    fn outlook(&self, member: &str) -> Outlook {
        let known = self.outlooks.iter().find(|(name, _)| *name == member);
        known.map_or(Outlook::Down, |(_, outlook)| *outlook)
    }
}

struct Cooldown {
    member: Arc<str>,
    until: Duration,
}

/// One request's attempts so far.
pub struct Retry {
    request: RequestAttributes,
    /// The members that have the request now.
    in_flight: Vec<Arc<str>>,
    /// The members that may have acted on the request, and did not answer.
    lost: Vec<Arc<str>>,
    cooldowns: Vec<Cooldown>,
    /// The member that last lost the request, until the retry has been taken from the budget.
    unpaid_loss: Option<Arc<str>>,
    next_budget_poll: Option<Duration>,
    hold_deadline: Option<Duration>,
    has_hedge_slot: bool,
    /// The request has been held, and has not had its turn since.
    needs_turn: bool,
}

impl Retry {
    pub fn new(request: RequestAttributes) -> Self {
        Self {
            request,
            in_flight: Vec::new(),
            lost: Vec::new(),
            cooldowns: Vec::new(),
            unpaid_loss: None,
            next_budget_poll: None,
            hold_deadline: None,
            has_hedge_slot: false,
            needs_turn: false,
        }
    }

    pub fn handle(&mut self, event: Event, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Action {
        match event {
            Event::Arrived | Event::RouteChanged | Event::TimerFired => {}
            Event::HedgeSlotAcquired => self.has_hedge_slot = true,
            Event::TurnReached => self.needs_turn = false,
            Event::AttemptFailed { member, failure } => {
                if let Err(error) = self.record_failure(member, failure, snapshot) {
                    return Action::Fail(error);
                }
            }
        }
        self.next_action(snapshot, rng)
    }

    /// When [`Event::TimerFired`] is due, or `None` if only another event can change anything.
    pub fn timer(&self) -> Option<Duration> {
        let hold_deadline = if self.in_flight.is_empty() {
            self.hold_deadline
        } else {
            None
        };
        self.cooldowns
            .iter()
            .map(|cooldown| cooldown.until)
            .chain(self.next_budget_poll)
            .chain(hold_deadline)
            .min()
    }

    /// How many copies may have acted on the request.
    pub fn deliveries(&self) -> usize {
        self.lost.len() + self.in_flight.len()
    }

    /// Once this turns false, the slot must go back to the service.
    pub fn has_hedge_slot(&self) -> bool {
        self.has_hedge_slot
    }

    /// Returns an error if this failure ends the request.
    fn record_failure(
        &mut self,
        member: Arc<str>,
        failure: Failure,
        snapshot: &Snapshot<'_>,
    ) -> Result<(), GatewayError> {
        let is_lost = match failure {
            Failure::ClientBody => return Err(GatewayError::IncompleteBody),
            Failure::NotSent => false,
            Failure::Refused => !self.request.is_replayable,
            Failure::Lost => true,
        };
        if is_lost {
            self.lost.push(member.clone());
            self.unpaid_loss = Some(member.clone());
            self.hold_deadline = None;
        }
        self.in_flight.retain(|other| *other != member);
        self.cooldowns.push(Cooldown {
            member,
            until: snapshot.now + COOLDOWN,
        });

        if self.lost.len() >= self.max_deliveries() {
            return Err(GatewayError::CopyLost);
        }
        // Copies that look healthy but refuse connections must not keep the request going for ever.
        let deadline = *self
            .hold_deadline
            .get_or_insert(snapshot.now + snapshot.hold.max(COOLDOWN));
        if self.in_flight.is_empty() && deadline <= snapshot.now {
            return Err(GatewayError::NoCopyServing);
        }
        Ok(())
    }

    fn max_deliveries(&self) -> usize {
        if self.request.is_retryable { MAX_DELIVERIES } else { 1 }
    }

    fn next_action(&mut self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Action {
        self.cooldowns.retain(|cooldown| cooldown.until > snapshot.now);
        self.next_budget_poll = None;
        let is_hedge = !self.in_flight.is_empty();
        if !is_hedge && snapshot.balancer.lacks_port_for(&self.request) {
            return Action::Fail(GatewayError::NoGrpcPort);
        }

        let choice = if is_hedge {
            self.choose_hedge(snapshot, rng)
        } else {
            self.choose(snapshot, rng)
        };
        let Some(index) = choice else {
            return self.wait(snapshot);
        };
        if !self.pay_for_retry(snapshot) {
            self.next_budget_poll = Some(snapshot.now + BUDGET_POLL_INTERVAL);
            return self.wait(snapshot);
        }
        let needs_hedge_slot = self
            .in_flight
            .iter()
            .any(|member| snapshot.outlook(member) == Outlook::Degraded);
        if needs_hedge_slot && !self.has_hedge_slot {
            return Action::Wait(WaitFor::HedgeSlot);
        }
        if self.needs_turn {
            return Action::Wait(WaitFor::Turn);
        }
        self.in_flight.push(snapshot.balancer.candidates[index].member.clone());
        if is_hedge {
            Action::Hedge(index)
        } else {
            Action::Send(index)
        }
    }

    fn choose(&self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Option<usize> {
        let eligibility = |candidate: &Candidate<'_>| {
            if self.is_cooling_down(candidate.member) {
                Eligibility::Excluded
            } else if self.lost.contains(candidate.member) {
                Eligibility::Avoided
            } else {
                Eligibility::Preferred
            }
        };
        snapshot.balancer.choose(&self.request, eligibility, rng)
    }

    /// A request is hedged when all its attempts look bad, and only to a copy that looks better than those.
    fn choose_hedge(&self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Option<usize> {
        let has_attempt = |outlook| self.in_flight.iter().any(|member| snapshot.outlook(member) == outlook);
        if self.deliveries() >= self.max_deliveries() || has_attempt(Outlook::Good) {
            return None;
        }
        let eligibility = |candidate: &Candidate<'_>| {
            let is_better = match candidate.state {
                CopyState::Healthy => true,
                CopyState::Doubted => !has_attempt(Outlook::Doubted),
                _ => false,
            };
            if is_better && !self.in_flight.contains(candidate.member) && !self.is_cooling_down(candidate.member) {
                Eligibility::Preferred
            } else {
                Eligibility::Excluded
            }
        };
        snapshot.balancer.choose(&self.request, eligibility, rng)
    }

    fn is_cooling_down(&self, member: &str) -> bool {
        self.cooldowns.iter().any(|cooldown| *cooldown.member == *member)
    }

    /// Returns false if the budget is empty. A retry from a copy that is down is free, since the other copies have
    /// to take its load in any case.
    fn pay_for_retry(&mut self, snapshot: &Snapshot<'_>) -> bool {
        if let Some(member) = &self.unpaid_loss
            && (snapshot.outlook(member) == Outlook::Down || (snapshot.withdraw_retry)())
        {
            self.unpaid_loss = None;
        }
        self.unpaid_loss.is_none()
    }

    /// What to do when the request cannot be sent anywhere now.
    fn wait(&mut self, snapshot: &Snapshot<'_>) -> Action {
        if self.in_flight.len() < 2 {
            self.has_hedge_slot = false;
        }
        if !self.in_flight.is_empty() {
            return Action::Wait(WaitFor::Answer);
        }
        let deadline = *self.hold_deadline.get_or_insert(snapshot.now + snapshot.hold);
        if deadline <= snapshot.now {
            return Action::Fail(if self.lost.is_empty() {
                GatewayError::NoCopyServing
            } else {
                GatewayError::CopyLost
            });
        }
        self.needs_turn = true;
        Action::Wait(WaitFor::Copy)
    }
}
