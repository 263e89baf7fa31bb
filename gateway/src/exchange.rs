//! One request's way to an answer: choose a copy, send it again when that is safe, and wait while none can serve.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderValue, Request, Response, Uri, header, request::Parts};

use http_body_util::BodyExt;
use rayfleet_probe::Health;
use rayfleet_proto::Tier;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};

use crate::{
    body::{Body, RequestBody},
    headers,
    response::Guarded,
    route::{Backend, Route, Service},
    upstream::Failure,
};

/// Bounds the harm of a request that crashes whatever it is sent to.
const MAX_DELIVERIES: usize = 3;
/// A copy that has just failed this request is left alone for this long, which lets its probes catch up.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Why the gateway has no copy's answer to give.
#[derive(Clone, Copy, Debug)]
pub enum Unanswered {
    NoCopyServing,
    TooManyHeld,
    /// A copy may have acted on the request, and it is not safe to send it again.
    CopyLost,
}

pub struct Exchange<'a> {
    pub service: &'a Service,
    pub request: Parts,
    pub body: RequestBody,
    /// One permit for each request that may wait.
    pub waiting_room: &'a Semaphore,
}

/// What has been tried so far.
#[derive(Default)]
struct Attempts {
    in_flight: Vec<Backend>,
    /// The members that failed it, and until when each is left alone.
    paused: Vec<(String, Instant)>,
    /// How many may have reached a copy and were lost.
    lost: usize,
}

impl Attempts {
    fn deliveries(&self) -> usize {
        self.lost + self.in_flight.len()
    }

    fn next_copy(&mut self, route: &Route, may_repeat: bool) -> Option<Backend> {
        let now = Instant::now();
        self.paused.retain(|(_, until)| *until > now);
        let is_untried = |backend: &Backend| {
            let mut tried =
                self.in_flight.iter().map(|sent| &sent.member).chain(self.paused.iter().map(|(member, _)| member));
            !tried.any(|member| *member == backend.member)
        };
        if self.in_flight.is_empty() {
            // When every copy looks bad, one that still takes connections is better than none.
            let healths = [Health::Answering, Health::Untried, Health::Ailing];
            return healths.into_iter().find_map(|health| route.choose(health, is_untried)).cloned();
        }
        // An ejected copy may only be slow, so its attempt goes on, and the first answer wins.
        let fails_probes = |sent: &Backend| sent.upstream.health().is_bad();
        // A proxy whose replicas are dead passes its probes and never answers. Only the plan knows of that.
        let is_doubted = |sent: &Backend| {
            route.backends.iter().any(|backend| backend.member == sent.member && backend.tier == Tier::LastResort)
        };
        let is_ejected = |sent: &Backend| fails_probes(sent) || is_doubted(sent);
        if !may_repeat || self.deliveries() >= MAX_DELIVERIES || !self.in_flight.iter().all(is_ejected) {
            return None;
        }
        let is_better = |backend: &Backend| !is_doubted(backend) || self.in_flight.iter().all(fails_probes);
        route.choose(Health::Answering, |backend| is_untried(backend) && is_better(backend)).cloned()
    }
}

impl Exchange<'_> {
    pub async fn run(self) -> Result<Response<Body>, Unanswered> {
        let mut changes = self.service.subscribe();
        let may_repeat = self.body.is_replayable()
            && (self.service.route().source.retry_always || headers::is_idempotent(&self.request));
        let mut attempts = Attempts::default();
        let mut answers = FuturesUnordered::new();
        let mut held_until = None;
        let (mut seat, mut hedge) = (None, None);
        loop {
            let route = changes.borrow_and_update().clone();
            let (hold, silence_limit) = (route.hold(), route.silence_limit());
            let mut next = attempts.next_copy(&route, may_repeat);
            let is_only_slow = attempts.in_flight.iter().any(|sent| sent.upstream.health() == Health::Ailing);
            let awaits_hedge = next.take_if(|_| is_only_slow && hedge.is_none()).is_some();
            hedge.take_if(|_| next.is_none() && attempts.in_flight.len() < 2);
            if next.is_none() && attempts.in_flight.is_empty() {
                route.backends.iter().for_each(|backend| backend.upstream.prober.note_use());
            }
            // A waiting request must not keep a retired copy alive, or its drain would never end.
            drop(route);

            if let Some(backend) = next {
                if let Some(_seat) = seat.take() {
                    self.service.wait_for_release().await;
                    continue;
                }
                attempts.in_flight.push(backend.clone());
                answers.push(self.attempt(backend, silence_limit, may_repeat));
            }
            let mut wake_at = attempts.paused.iter().map(|(_, until)| *until).min();
            if attempts.in_flight.is_empty() {
                let deadline = *held_until.get_or_insert_with(|| Instant::now() + hold);
                if deadline <= Instant::now() {
                    return Err(if attempts.lost > 0 { Unanswered::CopyLost } else { Unanswered::NoCopyServing });
                }
                if seat.is_none() {
                    seat = Some(self.waiting_room.try_acquire().map_err(|_| Unanswered::TooManyHeld)?);
                }
                wake_at = Some(wake_at.map_or(deadline, |at| at.min(deadline)));
            }

            tokio::select! {
                Some((member, answer)) = answers.next() => {
                    match answer {
                        Ok(mut response) => {
                            if attempts.deliveries() > 1 {
                                response.headers_mut().insert(headers::DELIVERIES, attempts.deliveries().into());
                            }
                            return Ok(response);
                        }
                        Err(Failure::NotSent) => {}
                        Err(Failure::Lost(cause)) => {
                            tracing::debug!(member, %cause, "a request was lost");
                            attempts.lost += 1;
                            held_until = None;
                        }
                    }
                    attempts.in_flight.retain(|sent| sent.member != member);
                    attempts.paused.push((member, Instant::now() + RETRY_PAUSE));
                    if attempts.lost >= if may_repeat { MAX_DELIVERIES } else { 1 } {
                        return Err(Unanswered::CopyLost);
                    }
                    // Copies that look well but refuse connections must not keep it going for ever.
                    if attempts.in_flight.is_empty() && held_until.is_some_and(|deadline| deadline <= Instant::now()) {
                        return Err(Unanswered::NoCopyServing);
                    }
                    held_until.get_or_insert_with(|| Instant::now() + hold.max(RETRY_PAUSE));
                }
                permit = self.service.hedges.acquire(), if awaits_hedge => hedge = permit.ok(),
                _ = changes.changed() => {}
                () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    async fn attempt(
        &self,
        Backend { member, upstream, .. }: Backend,
        silence_limit: Duration,
        may_repeat: bool,
    ) -> (String, Result<Response<Body>, Failure>) {
        let exchange = async {
            let mut request = Request::new(self.body.for_attempt());
            let path = self.request.uri.path_and_query().map_or("/", |path| path.as_str());
            let uri =
                Uri::builder().scheme("http").authority(upstream.address.authority().clone()).path_and_query(path);
            *request.uri_mut() = uri.build().map_err(|error| Failure::Lost(error.into()))?;
            *request.method_mut() = self.request.method.clone();
            *request.headers_mut() = self.request.headers.clone();
            if !self.body.is_replayable() && !request.headers().contains_key(header::CONTENT_LENGTH) {
                // hyper would otherwise take a GET of unknown length to have no body.
                request.headers_mut().insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }

            let (mut head, body) = upstream.send(request).await?.into_parts();
            headers::remove_hop_by_hop(&mut head.headers);
            head.headers.extend(HeaderValue::from_str(&member).map(|name| (headers::MEMBER, name)));
            let mut body = Guarded::new(body, upstream.clone(), silence_limit);
            if may_repeat && !headers::is_stream(&head.headers) {
                body.gather().await.map_err(Failure::Lost)?;
            }
            Ok(Response::from_parts(head, body.boxed_unsync()))
        };
        let answer = tokio::select! {
            biased;
            answer = exchange => answer,
            cause = Arc::clone(&upstream).fallen_silent(silence_limit) => Err(Failure::Lost(cause)),
        };
        (member, answer)
    }
}
