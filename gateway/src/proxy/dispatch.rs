//! Drives one request's retry state machine: carries out its actions, and feeds it what happens.

use std::{future::pending, sync::Arc};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::Response;
use rayfleet_probe::ProbeStatus;
use rayfleet_reasons::gateway::GatewayError;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tower::retry::budget::Budget;

use super::{
    Proxy,
    snapshot::{self, Recipients},
};
use crate::{
    balance::Balancer,
    message::{ForwardedRequest, headers},
    queue::Ticket,
    retry::{Action, Event, Failure, Retry, Snapshot, WaitFor},
    routing::{RequestAttributes, Route, Service},
    upstream::{Attempt, InFlightGuard, ResponseBody, SendError},
};

/// Returns the first response that a copy gives.
pub async fn dispatch(
    proxy: &Proxy,
    service: &Arc<Service>,
    request: &ForwardedRequest,
    arrived: Instant,
) -> Result<Response<ResponseBody>, GatewayError> {
    let mut route = service.subscribe();
    let attributes = RequestAttributes::of(request, &route.borrow());
    let mut dispatch = Dispatch {
        proxy,
        service,
        request,
        arrived,
        is_retryable: attributes.is_retryable,
        retry: Retry::new(attributes),
        recipients: Recipients::default(),
    };
    service.retry_budget.deposit();

    let mut ticket = Ticket::new(&service.queue, &proxy.memory);
    let mut attempts = FuturesUnordered::new();
    let mut hedge_slot = None;
    let mut event = Event::Arrived;
    loop {
        let Step {
            attempt,
            wait_for,
            _probes,
        } = dispatch.step(event, &route.borrow_and_update())?;
        if !dispatch.retry.has_hedge_slot() {
            drop(hedge_slot.take());
        }
        if let Some(attempt) = attempt {
            ticket.leave();
            let member = attempt.guard.upstream().member.clone();
            attempts.push(attempt.run().map(|outcome| (member, outcome)));
        }
        match wait_for {
            WaitFor::Answer | WaitFor::HedgeSlot => {}
            WaitFor::Copy => ticket.enter(headers::size(&request.head.headers))?,
            WaitFor::Turn => {
                ticket.wait_for_turn().await;
                event = Event::TurnReached;
                continue;
            }
        }
        let timer = dispatch.retry.timer().map(|due| arrived + due);
        event = tokio::select! {
            biased;
            Some((member, outcome)) = attempts.next() => match outcome {
                Ok(response) => return Ok(finish(response, &dispatch.retry, &ticket)),
                Err(error) => failure_event(member, error, request),
            },
            Ok(slot) = service.hedge_slots.acquire(), if wait_for == WaitFor::HedgeSlot => {
                hedge_slot = Some(slot);
                Event::HedgeSlotAcquired
            }
            _ = route.changed() => Event::RouteChanged,
            () = sleep_until_or_forever(timer) => Event::TimerFired,
        };
    }
}

struct Dispatch<'a> {
    proxy: &'a Proxy,
    service: &'a Arc<Service>,
    request: &'a ForwardedRequest,
    arrived: Instant,
    is_retryable: bool,
    retry: Retry,
    recipients: Recipients,
}

/// What to do until the next event.
struct Step<'a> {
    attempt: Option<Attempt<'a>>,
    wait_for: WaitFor,
    /// Keeps some copies probed at the fast rate.
    _probes: Vec<watch::Receiver<ProbeStatus>>,
}

impl<'a> Dispatch<'a> {
    /// The caller must keep `route` borrowed from its service. Then the table cannot drop the chosen copy before it
    /// has its in-flight guard, and a drain cannot miss the request.
    fn step(&mut self, event: Event, route: &Route) -> Result<Step<'a>, GatewayError> {
        let action = self.decide(event, route);
        // A standby would not have the port either.
        if action != Action::Fail(GatewayError::NoGrpcPort)
            && let Some(waker) = &self.proxy.waker
        {
            waker.wake_if_needed(self.service, route);
        }
        let (attempt, wait_for) = match action {
            Action::Send(index) | Action::Hedge(index) => (Some(self.new_attempt(route, index)), WaitFor::Answer),
            Action::Wait(wait_for) => (None, wait_for),
            Action::Fail(error) => return Err(error),
        };
        Ok(Step {
            attempt,
            wait_for,
            _probes: probe_missed_copies(route, wait_for),
        })
    }

    fn decide(&mut self, event: Event, route: &Route) -> Action {
        let now = Instant::now();
        let snapshot = Snapshot {
            now: now - self.arrived,
            hold: route.hold(),
            balancer: Balancer {
                candidates: &snapshot::candidates(route, now),
                locality: self.proxy.options.locality(route),
            },
            outlooks: &self.recipients.outlooks(route),
            withdraw_retry: &|| self.service.retry_budget.withdraw(),
        };
        self.retry.handle(event, &snapshot, &mut rand::rng())
    }

    fn new_attempt(&mut self, route: &Route, index: usize) -> Attempt<'a> {
        let upstream = &route.backends[index].upstream;
        let guard = InFlightGuard::new(upstream.clone());
        self.proxy.table.changes.mark_active(self.service);
        self.recipients.record(upstream);
        Attempt {
            request: self.request,
            guard,
            silence_limit: route.silence_limit(),
            reads_ahead: self.is_retryable,
            cut_streams: &self.proxy.cut_streams,
        }
    }
}

/// A copy that is out of use is probed often for as long as a request might have gone there.
fn probe_missed_copies(route: &Route, wait_for: WaitFor) -> Vec<watch::Receiver<ProbeStatus>> {
    let upstreams = route.backends.iter().map(|backend| &backend.upstream);
    let missed = upstreams.filter(|upstream| wait_for == WaitFor::Copy || upstream.health().is_unhealthy());
    missed.map(|upstream| upstream.prober.subscribe()).collect()
}

fn finish(mut response: Response<ResponseBody>, retry: &Retry, ticket: &Ticket<'_>) -> Response<ResponseBody> {
    if !response.status().is_server_error() {
        ticket.record_success();
    }
    if retry.deliveries() > 1 {
        response
            .headers_mut()
            .insert(headers::DELIVERIES, retry.deliveries().into());
    }
    response
}

fn failure_event(member: Arc<str>, error: SendError, request: &ForwardedRequest) -> Event {
    let failure = match error {
        _ if request.body.has_failed() => Failure::ClientBody,
        SendError::NotSent => Failure::NotSent,
        SendError::Refused(cause) => {
            tracing::debug!(member = &*member, %cause, "a request was refused");
            Failure::Refused
        }
        SendError::Lost(cause) => {
            tracing::debug!(member = &*member, %cause, "a request was lost");
            Failure::Lost
        }
    };
    Event::AttemptFailed { member, failure }
}

async fn sleep_until_or_forever(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
