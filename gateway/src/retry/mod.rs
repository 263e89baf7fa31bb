//! Decides, for one request, when to send, hedge, wait or fail. It is a synchronous state machine with no I/O and
//! no clock: every time in it is a `Duration` since the request arrived.
//!
//! The pauses are fixed, and are not a back-off. They are kept for each copy, and a request goes to another at once.

mod history;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use rand::Rng;
use rayfleet_reasons::gateway::GatewayError;

pub use self::history::Failure;
use self::history::{COOLDOWN, History, MAX_DELIVERIES};
use crate::{
    balance::{Balancer, Candidate, CopyState, Eligibility},
    routing::RequestAttributes,
    upstream::member_name,
};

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
    /// Ends [`WaitFor::Turn`] and [`WaitFor::TurnAfterDeath`].
    TurnReached,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Send the request to the candidate with this index.
    Send(usize),
    /// Like `Send`, while earlier attempts go on. The first answer wins.
    Hedge(usize),
    Wait(WaitFor),
    Fail(GatewayError),
    /// Give the client the last error that a copy has answered with.
    PassOnError,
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
    /// The request's turn among those that a replica's death has sent back.
    TurnAfterDeath,
}

/// What a retry follows. Each kind has a budget of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BudgetKind {
    Loss,
    Error,
}

/// The outlook for an attempt on a copy. It differs from that copy's [`CopyState`], which is about new requests: an
/// attempt goes on undisturbed on a copy that has been ejected, or has left the route.
#[derive(Clone, Copy, PartialEq)]
pub enum Outlook {
    Good,
    /// The control plane suspects that the copy's replicas are dead. Its proxy would then never answer.
    Doubted,
    /// The copy takes connections, but fails its probes or seems to hang.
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
    pub withdraw_retry: &'a dyn Fn(BudgetKind) -> bool,
}

impl Snapshot<'_> {
    fn outlook(&self, member: &str) -> Outlook {
        let known = self.outlooks.iter().find(|(name, _)| *name == member);
        known.map_or(Outlook::Down, |(_, outlook)| *outlook)
    }

    /// Whether two copies that have failed a request share a possible cause that `candidate` lacks: a member, as the
    /// two RayClusters of an incremental upgrade do, or a revision.
    fn lacks_shared_cause(&self, candidate: &Candidate<'_>, [first, second]: [&str; 2]) -> bool {
        let revision = |member: &str| {
            let copy = self.balancer.candidates.iter().find(|copy| **copy.member == *member);
            copy.map(|copy| copy.revision)
        };
        let shared_member = Some(member_name(first)).filter(|name| *name == member_name(second));
        let shared_revision = revision(first).filter(|number| Some(*number) == revision(second));
        shared_member.is_some_and(|name| name != member_name(candidate.member))
            || shared_revision.is_some_and(|number| number != candidate.revision)
    }
}

/// One request's attempts so far.
pub struct Retry {
    request: RequestAttributes,
    /// An ejected copy that should get the first attempt, to show whether it has recovered.
    trial: Option<Arc<str>>,
    /// A member that gets the request only if no other is in as good a state.
    avoided: Option<Arc<str>>,
    /// The members that have the request now.
    in_flight: Vec<Arc<str>>,
    history: History,
    /// The member that last failed the request, until the retry has been taken from the budget.
    unpaid: Option<(Arc<str>, BudgetKind)>,
    next_budget_poll: Option<Duration>,
    hold_deadline: Option<Duration>,
    has_hedge_slot: bool,
    /// The turn that the request needs before it is sent again.
    needs_turn: Option<WaitFor>,
}

impl Retry {
    pub fn new(request: RequestAttributes, trial: Option<Arc<str>>) -> Self {
        Self {
            request,
            trial,
            avoided: None,
            in_flight: Vec::new(),
            history: History::default(),
            unpaid: None,
            next_budget_poll: None,
            hold_deadline: None,
            has_hedge_slot: false,
            needs_turn: None,
        }
    }

    pub fn avoiding(self, avoided: Option<Arc<str>>) -> Self {
        Self { avoided, ..self }
    }

    pub fn handle(&mut self, event: Event, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Action {
        match event {
            Event::Arrived | Event::RouteChanged | Event::TimerFired => {}
            Event::HedgeSlotAcquired => self.has_hedge_slot = true,
            Event::TurnReached => self.needs_turn = None,
            Event::AttemptFailed { member, failure } => {
                if let Some(end) = self.record_failure(member, failure, snapshot) {
                    return end;
                }
            }
        }
        self.next_action(snapshot, rng)
    }

    /// When [`Event::TimerFired`] is due, or `None` if only another event can change anything.
    pub fn timer(&self) -> Option<Duration> {
        [
            self.history.next_cooldown_end(),
            self.next_budget_poll,
            self.hold_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// `None` while the request is not waiting for a copy.
    pub fn hold_deadline(&self) -> Option<Duration> {
        if self.in_flight.is_empty() {
            self.hold_deadline
        } else {
            None
        }
    }

    /// How many copies may have acted on the request.
    pub fn deliveries(&self) -> usize {
        self.history.deliveries() + self.in_flight.len()
    }

    /// Whether a copy has answered with an error, so that the next one gets a request which is likely to be bad.
    pub fn has_erred(&self) -> bool {
        self.history.has_server_error()
    }

    /// Once this turns false, the slot must go back to the service.
    pub fn has_hedge_slot(&self) -> bool {
        self.has_hedge_slot
    }

    /// Returns the request's end, if this failure is that. No failure ends a request while an answer may still come.
    fn record_failure(&mut self, member: Arc<str>, failure: Failure, snapshot: &Snapshot<'_>) -> Option<Action> {
        let failure = match failure {
            Failure::ClientBody => return Some(Action::Fail(GatewayError::IncompleteBody)),
            Failure::Refused if !self.request.is_replayable => Failure::Lost,
            Failure::Shed { .. } if !self.request.is_replayable => Failure::Shed { may_have_run: true },
            other => other,
        };
        match failure {
            Failure::Lost => self.unpaid = Some((member.clone(), BudgetKind::Loss)),
            Failure::ServerError | Failure::TimedOut => self.unpaid = Some((member.clone(), BudgetKind::Error)),
            Failure::ReplicaDied { is_innocent: false } => self.needs_turn = Some(WaitFor::TurnAfterDeath),
            _ => {}
        }
        if !matches!(failure, Failure::NotSent | Failure::Refused) {
            self.hold_deadline = None;
        }
        self.in_flight.retain(|other| *other != member);
        self.history.record(member, failure, snapshot.now);

        // Copies that look healthy but refuse connections must not keep the request going for ever.
        let deadline = *self
            .hold_deadline
            .get_or_insert(snapshot.now + snapshot.hold.max(COOLDOWN));
        let is_over = self.in_flight.is_empty() && (!self.may_send_again() || deadline <= snapshot.now);
        is_over.then(|| self.give_up())
    }

    fn may_send_again(&self) -> bool {
        let max_deliveries = if self.request.is_retryable { MAX_DELIVERIES } else { 1 };
        // After two server errors, `is_worth_trying` decides.
        let has_erred_enough =
            self.history.has_erred_enough(self.in_flight.len()) && self.history.two_server_errors().is_none();
        self.deliveries() < max_deliveries && !has_erred_enough
    }

    fn give_up(&self) -> Action {
        match self.history.last_answer() {
            Some(Failure::TimedOut) => Action::Fail(GatewayError::ResponseTimeout),
            Some(_) => Action::PassOnError,
            None if self.history.deliveries() > 0 => Action::Fail(GatewayError::CopyLost),
            None => Action::Fail(GatewayError::NoCopyServing),
        }
    }

    fn next_action(&mut self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Action {
        self.history.end_cooldowns(snapshot.now);
        self.next_budget_poll = None;
        let is_hedge = !self.in_flight.is_empty();
        if !is_hedge && snapshot.balancer.lacks_port_for(&self.request) {
            return Action::Fail(GatewayError::NoGrpcPort);
        }

        let choice = if is_hedge {
            self.choose_hedge(snapshot, rng)
        } else {
            self.take_trial(snapshot).or_else(|| self.choose(snapshot, rng))
        };
        let Some(index) = choice else {
            let has_hope = is_hedge || !self.history.has_final_answer() || self.has_copy_to_wait_for(snapshot);
            return if has_hope { self.wait(snapshot) } else { self.give_up() };
        };
        if !self.pay_for_retry(snapshot) {
            // Errors beyond their budget are most likely the requests' own, so they are not kept waiting.
            if !is_hedge && matches!(self.unpaid, Some((_, BudgetKind::Error))) {
                return self.give_up();
            }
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
        if !is_hedge && let Some(turn) = self.needs_turn {
            return Action::Wait(turn);
        }
        self.in_flight.push(snapshot.balancer.candidates[index].member.clone());
        if is_hedge {
            Action::Hedge(index)
        } else {
            Action::Send(index)
        }
    }

    fn take_trial(&mut self, snapshot: &Snapshot<'_>) -> Option<usize> {
        let member = self.trial.take()?;
        let is_on_trial = |candidate: &Candidate<'_>| {
            *candidate.member == member && candidate.state == CopyState::Outlier && candidate.suits(&self.request)
        };
        snapshot.balancer.candidates.iter().position(is_on_trial)
    }

    fn choose(&self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Option<usize> {
        let eligibility = |candidate: &Candidate<'_>| {
            if self.history.is_cooling_down(candidate.member) || !self.is_worth_trying(candidate, snapshot) {
                Eligibility::Excluded
            } else if self.history.was_delivered_to(candidate.member) || self.avoided.as_ref() == Some(candidate.member)
            {
                Eligibility::Avoided
            } else if !self.history.is_empty() && candidate.state == CopyState::Suspect {
                // A request has few attempts, and has used one.
                Eligibility::Avoided
            } else {
                Eligibility::Preferred
            }
        };
        snapshot.balancer.choose(&self.request, eligibility, rng)
    }

    /// Once the request has an answer to fall back on, it goes only to a copy that is likely to do better.
    fn is_worth_trying(&self, candidate: &Candidate<'_>, snapshot: &Snapshot<'_>) -> bool {
        if !self.history.has_final_answer() {
            return true;
        }
        let is_promising = matches!(
            candidate.state,
            CopyState::Healthy | CopyState::Suspect | CopyState::Unprobed
        );
        // A last resort takes no overflow, which would keep it from draining.
        let takes_request = !candidate.is_last_resort() || self.history.has_server_error();
        let errors = self.history.two_server_errors();
        let may_do_better = errors.is_none_or(|members| snapshot.lacks_shared_cause(candidate, members));
        is_promising && takes_request && may_do_better && !self.history.has_had_its_say(candidate.member)
    }

    fn has_copy_to_wait_for(&self, snapshot: &Snapshot<'_>) -> bool {
        let mut candidates = snapshot.balancer.candidates.iter();
        candidates.any(|candidate| {
            self.history.is_cooling_down(candidate.member) && self.is_worth_trying(candidate, snapshot)
        })
    }

    /// A request is hedged when all its attempts look bad, and only to a copy that looks better than those.
    fn choose_hedge(&self, snapshot: &Snapshot<'_>, rng: &mut impl Rng) -> Option<usize> {
        let has_attempt = |outlook| self.in_flight.iter().any(|member| snapshot.outlook(member) == outlook);
        if !self.may_send_again() || has_attempt(Outlook::Good) {
            return None;
        }
        let eligibility = |candidate: &Candidate<'_>| {
            let is_better = match candidate.state {
                CopyState::Healthy => true,
                CopyState::Suspect => has_attempt(Outlook::Down),
                CopyState::Doubted => !has_attempt(Outlook::Doubted),
                _ => false,
            };
            let is_free = !self.in_flight.contains(candidate.member) && !self.history.is_cooling_down(candidate.member);
            if is_better && is_free && self.is_worth_trying(candidate, snapshot) {
                Eligibility::Preferred
            } else {
                Eligibility::Excluded
            }
        };
        snapshot.balancer.choose(&self.request, eligibility, rng)
    }

    /// Returns false if the budget is empty. A retry from a copy that is down is free, since the other copies have
    /// to take its load in any case.
    fn pay_for_retry(&mut self, snapshot: &Snapshot<'_>) -> bool {
        if let Some((member, kind)) = &self.unpaid
            && (snapshot.outlook(member) == Outlook::Down || (snapshot.withdraw_retry)(*kind))
        {
            self.unpaid = None;
        }
        self.unpaid.is_none()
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
            return self.give_up();
        }
        self.needs_turn.get_or_insert(WaitFor::Turn);
        Action::Wait(WaitFor::Copy)
    }
}
