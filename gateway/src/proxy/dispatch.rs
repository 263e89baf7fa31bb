//! Drives one request's retry state machine: carries out its actions, and feeds it what happens.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering},
};

use futures::FutureExt;
use http::{HeaderValue, Response, header};
use rayfleet_probe::ProbeStatus;
use rayfleet_reasons::gateway::GatewayError;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tower::retry::budget::Budget;

use super::{Proxy, attempts::Attempts, race::Race, snapshot};
use crate::{
    balance::Balancer,
    message::{ForwardedRequest, Outcome, headers},
    queue::Ticket,
    retry::{Action, BudgetKind, Event, Failure, Retry, Snapshot, WaitFor},
    routing::{RequestAttributes, Route, Service},
    upstream::{Answer, Attempt, InFlightGuard, ResponseBody, SendError},
};

/// Returns the first good response that a copy gives, or else the last error.
pub async fn dispatch(
    proxy: &Proxy,
    service: &Arc<Service>,
    request: &Arc<ForwardedRequest>,
    arrived: Instant,
) -> Result<Response<ResponseBody>, GatewayError> {
    let mut route = service.subscribe();
    let attributes = RequestAttributes::of(request, &route.borrow());
    let outliers = route.borrow().applications.of(request).outliers.clone();
    // An answer that has broken off once is not risked on a copy that is known to fail.
    let trial = match request.hints.avoided {
        Some(_) => None,
        None => outliers.lock().take_trial(arrived),
    };
    let mut dispatch = Dispatch {
        proxy,
        service,
        request,
        arrived,
        is_retryable: attributes.is_retryable,
        retry: Retry::new(attributes, trial).avoiding(request.hints.avoided.clone()),
        attempts: Attempts::new(service, &proxy.table.changes, outliers),
        last_error: None,
    };
    service.retry_budget.deposit();
    service.error_budget.deposit();

    let mut ticket = Ticket::new(&service.queue, proxy.memory.reservation(&service.memory));
    // A request for which the queue has no memory left goes ahead.
    if ticket.join_backlog() && ticket.take_place(headers::size(request.fields())) {
        ticket.record_capacity(route.borrow().capacity());
        let hold = route.borrow().hold();
        let _ = timeout(hold, ticket.wait_for_turn(arrived)).await;
        ticket.leave();
    }
    let mut running = Race::new();
    let mut hedge_slot = None;
    let mut _turn_after_death = None;
    let mut event = Event::Arrived;
    loop {
        // Also after each wait, in which an equal request may have killed its second replica.
        if running.is_empty() && service.quarantine.refuses(request) {
            return Err(GatewayError::Quarantined);
        }
        let step = dispatch.step(event, &route.borrow_and_update());
        let Step {
            attempt,
            wait_for,
            _probes,
        } = match step {
            Ok(step) => step,
            Err(GiveUp::With(error)) => return Err(error),
            Err(GiveUp::WithLastError) => return dispatch.into_last_error(),
        };
        if !dispatch.retry.has_hedge_slot() {
            drop(hedge_slot.take());
        }
        if let Some(attempt) = attempt {
            ticket.leave();
            let member = attempt.guard.upstream().member.clone();
            running.push(attempt.run().map(|result| (member, result)));
        }
        if wait_for == WaitFor::Copy {
            if let Some(metrics) = service.metrics.get().filter(|_| !ticket.was_held()) {
                metrics.held.fetch_add(1, Ordering::Relaxed);
            }
            ticket.enter(headers::size(request.fields()))?;
            proxy.table.changes.mark_active(service);
        }
        if matches!(wait_for, WaitFor::Copy | WaitFor::Turn) {
            ticket.record_capacity(route.borrow().capacity());
        }
        let timer = dispatch.timer();
        event = match wait_for {
            // A request whose hold has ended goes without its turn.
            WaitFor::Turn => tokio::select! {
                () = ticket.wait_for_turn(arrived) => Event::TurnReached,
                () = sleep_until_or_forever(dispatch.hold_deadline()) => Event::TurnReached,
            },
            WaitFor::TurnAfterDeath => {
                _turn_after_death = Some(service.quarantine.wait_for_turn().await);
                Event::TurnReached
            }
            WaitFor::Answer | WaitFor::HedgeSlot | WaitFor::Copy => tokio::select! {
                biased;
                (member, result) = running.next() => match dispatch.judge(&member, result, !running.is_empty()) {
                    Ok(answer) => {
                        ticket.record_success();
                        dispatch.attempts.await_late_answer(running);
                        return Ok(dispatch.finish(answer));
                    }
                    Err(failure) => Event::AttemptFailed { member, failure },
                },
                Ok(slot) = service.hedge_slots.acquire(), if wait_for == WaitFor::HedgeSlot => {
                    hedge_slot = Some(slot);
                    Event::HedgeSlotAcquired
                }
                _ = route.changed() => Event::RouteChanged,
                () = sleep_until_or_forever(timer) => {
                    dispatch.attempts.find_hangs();
                    Event::TimerFired
                }
            },
        };
    }
}

struct Dispatch<'a> {
    proxy: &'a Proxy,
    service: &'a Arc<Service>,
    request: &'a Arc<ForwardedRequest>,
    arrived: Instant,
    is_retryable: bool,
    retry: Retry,
    attempts: Attempts<'a>,
    /// The client gets this if no other copy does better. Boxed, since few requests have one.
    last_error: Option<Box<Answer>>,
}

/// What to do until the next event.
struct Step {
    attempt: Option<Attempt>,
    wait_for: WaitFor,
    /// Keeps some copies probed at the fast rate.
    _probes: Vec<watch::Receiver<ProbeStatus>>,
}

enum GiveUp {
    With(GatewayError),
    WithLastError,
}

impl Dispatch<'_> {
    /// The caller must keep `route` borrowed from its service. Then the table cannot drop the chosen copy before it
    /// has its in-flight guard, and a drain cannot miss the request.
    fn step(&mut self, event: Event, route: &Route) -> Result<Step, GiveUp> {
        let now = Instant::now();
        let action = self.decide(event, route, now);
        // A standby would not have the port either.
        if action != Action::Fail(GatewayError::NoGrpcPort) {
            self.proxy.waker.wake_if_needed(self.service, route);
        }
        let (attempt, wait_for) = match action {
            Action::Send(index) | Action::Hedge(index) => (Some(self.new_attempt(route, index, now)), WaitFor::Answer),
            Action::Wait(wait_for) => (None, wait_for),
            Action::Fail(error) => return Err(GiveUp::With(error)),
            Action::PassOnError => return Err(GiveUp::WithLastError),
        };
        Ok(Step {
            attempt,
            wait_for,
            _probes: probe_missed_copies(route, wait_for),
        })
    }

    fn decide(&mut self, event: Event, route: &Route, now: Instant) -> Action {
        let application = route.applications.of(self.request);
        let candidates = snapshot::candidates(route, application, now);
        if matches!(event, Event::Arrived) {
            snapshot::record_full_copies(route, &candidates);
        }
        let snapshot = Snapshot {
            now: now - self.arrived,
            hold: route.hold(),
            balancer: Balancer {
                candidates: &candidates,
                locality: self.proxy.options.locality(route),
            },
            outlooks: &self.attempts.outlooks(route, application),
            withdraw_retry: &|kind| match kind {
                BudgetKind::Loss => self.service.retry_budget.withdraw(),
                BudgetKind::Error => self.service.error_budget.withdraw(),
            },
        };
        self.retry.handle(event, &snapshot, &mut rand::rng())
    }

    fn new_attempt(&mut self, route: &Route, index: usize, now: Instant) -> Attempt {
        let backend = &route.backends[index];
        let upstream = &backend.upstream;
        let overloads_copy = backend
            .max_ongoing_requests
            .is_some_and(|limit| upstream.in_flight() >= limit);
        let guard = InFlightGuard::new(upstream.clone());
        self.proxy.table.changes.mark_active(self.service);
        let follows_error = self.retry.has_erred();
        self.attempts
            .record_start(upstream, follows_error, !self.request.body.is_replayable(), now);
        Attempt {
            request: self.request.clone(),
            guard,
            silence_limit: route.silence_limit(),
            response_timeout: route.response_timeout(),
            follows_error,
            overloads_copy,
            read_ahead_bytes: self.is_retryable.then(|| self.proxy.options.replay_bytes()),
            memory: self.proxy.memory.reservation(&self.service.memory),
            cut_streams: self.proxy.cut_streams.clone(),
        }
    }

    fn timer(&self) -> Option<Instant> {
        let of_retry = self.retry.timer().map(|due| self.arrived + due);
        [of_retry, self.attempts.timer()].into_iter().flatten().min()
    }

    fn hold_deadline(&self) -> Option<Instant> {
        Some(self.arrived + self.retry.hold_deadline()?)
    }

    /// Returns the answer that the client should get, or how the attempt has failed.
    fn judge(
        &mut self,
        member: &Arc<str>,
        result: Result<Answer, SendError>,
        has_rival: bool,
    ) -> Result<Answer, Failure> {
        let answer = result.map_err(|error| self.judge_send_error(member, error))?;
        let sent = self.attempts.record_end(member, answer.outcome);
        let failure = match answer.outcome {
            Outcome::Success => {
                self.service.quarantine.record_success(self.request);
                return Ok(answer);
            }
            // An application may say this because the other attempt is still running.
            Outcome::ClientError if has_rival && matches!(answer.response.status().as_u16(), 409 | 429) => {
                Failure::Shed { may_have_run: true }
            }
            Outcome::ClientError => return Ok(answer),
            Outcome::Shed { may_have_run } => Failure::Shed { may_have_run },
            Outcome::ReplicaDied => Failure::ReplicaDied {
                is_innocent: self.service.quarantine.record_death(self.request, sent),
            },
            Outcome::ServerError | Outcome::TimedOut | Outcome::ConnectionFailed => Failure::ServerError,
        };
        self.last_error = Some(answer.into());
        Err(failure)
    }

    fn judge_send_error(&mut self, member: &Arc<str>, error: SendError) -> Failure {
        let failure = match error {
            _ if self.request.body.has_failed() => Failure::ClientBody,
            SendError::NotSent => Failure::NotSent,
            SendError::TimedOut => Failure::TimedOut,
            SendError::Refused(cause) => {
                tracing::debug!(member = &**member, %cause, "a request was refused");
                Failure::Refused
            }
            SendError::Lost(cause) => {
                tracing::debug!(member = &**member, %cause, "a request was lost");
                Failure::Lost
            }
        };
        let outcome = match failure {
            Failure::TimedOut => Outcome::TimedOut,
            _ => Outcome::ConnectionFailed,
        };
        self.attempts.record_end(member, outcome);
        failure
    }

    fn into_last_error(mut self) -> Result<Response<ResponseBody>, GatewayError> {
        let answer = self.last_error.take().ok_or(GatewayError::CopyLost)?;
        Ok(self.finish(*answer))
    }

    fn finish(&self, Answer { mut response, outcome }: Answer) -> Response<ResponseBody> {
        let head = response.headers_mut();
        if self.retry.deliveries() > 1 {
            head.insert(headers::DELIVERIES, self.retry.deliveries().into());
        }
        if matches!(outcome, Outcome::Shed { .. }) {
            head.entry(header::RETRY_AFTER).or_insert(HeaderValue::from_static("1"));
        }
        response
    }
}

/// A copy that is out of use is probed often for as long as a request might have gone there.
fn probe_missed_copies(route: &Route, wait_for: WaitFor) -> Vec<watch::Receiver<ProbeStatus>> {
    let upstreams = route.backends.iter().map(|backend| &backend.upstream);
    let missed = upstreams.filter(|upstream| wait_for == WaitFor::Copy || upstream.health().is_unhealthy());
    missed.map(|upstream| upstream.prober.subscribe()).collect()
}

async fn sleep_until_or_forever(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
