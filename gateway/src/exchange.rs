//! One request's way to an answer: choose a copy, send it again when that is safe, and wait while none can serve.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, header, request::Parts, uri::PathAndQuery};
use http_body_util::BodyExt;
use rayfleet_probe::{Address, Health};
use rayfleet_reasons::gateway::GatewayError;
use tokio::time::{Instant, sleep_until};
use tower::retry::budget::Budget;

use crate::{
    body::{Body, BoxError, RequestBody},
    connections::Failure,
    headers::{self, Kind},
    proxy::Proxy,
    release::Release,
    response::Guarded,
    route::{Backend, Route},
    service::Service,
    upstream::{InFlight, Upstream},
};

/// Bounds the harm of a request that crashes whatever it is sent to.
const MAX_DELIVERIES: usize = 3;
/// A copy that has just failed this request is left alone for this long, which lets its probes catch up.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How often a request asks again for a place in the retry budget.
const BUDGET_PAUSE: Duration = Duration::from_millis(200);
/// What a waiting request is taken to cost beside its headers and its body: mostly its connection's buffers.
pub const WAITING_BYTES: usize = 16 << 10;

/// With what keeps it counted among its copy's requests.
type Answer = (Response<Body>, Arc<InFlight>);

pub struct Exchange<'a> {
    pub proxy: &'a Proxy,
    pub service: &'a Arc<Service>,
    pub request: Parts,
    pub kind: Kind,
    pub body: RequestBody,
}

/// What has been tried so far.
#[derive(Default)]
struct Attempts {
    in_flight: Vec<Backend>,
    /// The members that failed it, and until when each is left alone.
    paused: Vec<(String, Instant)>,
    /// Where it may have arrived, and was lost.
    lost: Vec<String>,
    /// The copy on which it last broke, until the retry has been paid for.
    broke_on: Option<Weak<Upstream>>,
}

impl Attempts {
    fn deliveries(&self) -> usize {
        self.lost.len() + self.in_flight.len()
    }

    /// A dead copy's requests are free: the survivors have to take its load in any case.
    fn can_afford_retry(&mut self, service: &Service) -> bool {
        let is_gone = |it: Arc<Upstream>| it.health().is_gone();
        self.broke_on.take_if(|copy| copy.upgrade().is_none_or(is_gone) || service.retries.withdraw());
        self.broke_on.is_none()
    }

    fn next_copy(&mut self, route: &Route, exchange: &Exchange<'_>, may_repeat: bool) -> Option<Backend> {
        let settings = &exchange.proxy.settings;
        self.paused.retain(|(_, until)| *until > Instant::now());
        let is_untried = |backend: &Backend| {
            let mut tried =
                self.in_flight.iter().map(|sent| &sent.member).chain(self.paused.iter().map(|(member, _)| member));
            !tried.any(|member| *member == backend.member) && backend.upstream.address_for(exchange.kind).is_some()
        };
        if self.in_flight.is_empty() {
            // When every copy looks bad, one that still takes connections is better than none.
            let healths = [Health::Answering, Health::Untried, Health::Ailing];
            // But an ingress with nothing behind it is worse than waiting for a standby to wake.
            let is_of_use = |it: &Backend| {
                is_untried(it) && !(it.upstream.prober.liveness().is_erring && route.sleepers().next().is_some())
            };
            let is_fresh = |it: &Backend| !self.lost.contains(&it.member) && is_of_use(it);
            let best =
                |health| route.choose(health, settings, is_fresh).or_else(|| route.choose(health, settings, is_of_use));
            return healths.into_iter().find_map(best).cloned();
        }
        // An ejected copy may only be slow, so its attempt goes on, and the first answer wins.
        let fails_probes = |sent: &Backend| sent.upstream.health().is_bad();
        // A proxy whose replicas are dead passes its probes and never answers. Only the plan knows of that.
        let is_doubted =
            |sent: &Backend| route.backends.iter().any(|backend| backend.member == sent.member && backend.is_doubted);
        let is_ejected = |sent: &Backend| fails_probes(sent) || is_doubted(sent);
        if !may_repeat || self.deliveries() >= MAX_DELIVERIES || !self.in_flight.iter().all(is_ejected) {
            return None;
        }
        let is_better = |backend: &Backend| !is_doubted(backend) || self.in_flight.iter().all(fails_probes);
        route.choose(Health::Answering, settings, |backend| is_untried(backend) && is_better(backend)).cloned()
    }
}

impl Exchange<'_> {
    pub async fn run(self) -> Result<Answer, GatewayError> {
        let mut changes = self.service.subscribe();
        self.proxy.table.news.stir(self.service);
        self.service.retries.deposit();
        let may_repeat = self.body.is_replayable()
            && (changes.borrow().source.retry_always || headers::is_idempotent(&self.request));
        let mut attempts = Attempts::default();
        let mut answers = FuturesUnordered::new();
        let mut held_until = None;
        let (mut seat, mut hedge, mut release) = (None, None, None::<Arc<Release>>);
        let mut has_turn = true;
        loop {
            let route = changes.borrow_and_update().clone();
            let (hold, silence_limit) = (route.hold(), route.silence_limit());
            let lacks_port = |backend: &Backend| backend.upstream.address_for(self.kind).is_none();
            if !route.backends.is_empty() && route.backends.iter().all(lacks_port) && attempts.in_flight.is_empty() {
                return Err(GatewayError::NoGrpcPort);
            }
            self.proxy.waker.iter().for_each(|waker| waker.rouse(self.service, &route));
            let mut next = attempts.next_copy(&route, &self, may_repeat);
            let awaits_budget = next.take_if(|_| !attempts.can_afford_retry(self.service)).is_some();
            let is_only_slow = attempts.in_flight.iter().any(|sent| sent.upstream.health() == Health::Ailing);
            let awaits_hedge = next.take_if(|_| is_only_slow && hedge.is_none()).is_some();
            hedge.take_if(|_| next.is_none() && attempts.in_flight.len() < 2);
            // A copy that is out of use is probed often for as long as a request might have gone there.
            let is_held = next.is_none() && attempts.in_flight.is_empty();
            let missed = route.backends.iter().filter(|backend| is_held || backend.upstream.health().is_bad());
            let _probed: Vec<_> = missed.map(|backend| backend.upstream.prober.subscribe()).collect();
            // A waiting request must not keep a retired copy alive, or its drain would never end.
            drop(route);

            if let Some(backend) = next {
                if let Some(release) = release.as_ref().filter(|_| !has_turn) {
                    drop(backend);
                    release.wait_for_turn().await;
                    has_turn = true;
                    continue;
                }
                seat = None;
                attempts.in_flight.push(backend.clone());
                answers.push(self.attempt(backend, silence_limit, may_repeat));
            }
            let pauses = attempts.paused.iter().map(|(_, until)| *until);
            let mut wake_at = pauses.chain(awaits_budget.then(|| Instant::now() + BUDGET_PAUSE)).min();
            if attempts.in_flight.is_empty() {
                let deadline = *held_until.get_or_insert_with(|| Instant::now() + hold);
                if deadline <= Instant::now() {
                    return Err(if attempts.lost.is_empty() {
                        GatewayError::NoCopyServing
                    } else {
                        GatewayError::CopyLost
                    });
                }
                if seat.is_none() {
                    seat = Some(
                        self.proxy
                            .memory
                            .try_acquire_many(self.cost_of_waiting())
                            .map_err(|_| GatewayError::TooManyHeld)?,
                    );
                    release = Some(self.service.release());
                }
                has_turn = false;
                wake_at = Some(wake_at.map_or(deadline, |at| at.min(deadline)));
            }

            tokio::select! {
                biased;
                Some((Backend { member, upstream, .. }, answer)) = answers.next() => {
                    match answer {
                        Ok((mut response, in_flight)) => {
                            release.iter().filter(|_| !response.status().is_server_error()).for_each(|it| it.note_answer());
                            if attempts.deliveries() > 1 {
                                response.headers_mut().insert(headers::DELIVERIES, attempts.deliveries().into());
                            }
                            return Ok((response, in_flight));
                        }
                        Err(_) if self.body.has_broken() => return Err(GatewayError::IncompleteBody),
                        Err(Failure::NotSent) => {}
                        Err(Failure::Declined(_)) if self.body.is_replayable() => {}
                        Err(Failure::Lost(cause) | Failure::Declined(cause)) => {
                            tracing::debug!(member, %cause, "a request was lost");
                            attempts.lost.push(member.clone());
                            (attempts.broke_on, held_until) = (Some(Arc::downgrade(&upstream)), None);
                        }
                    }
                    attempts.in_flight.retain(|sent| sent.member != member);
                    attempts.paused.push((member, Instant::now() + RETRY_PAUSE));
                    if attempts.lost.len() >= if may_repeat { MAX_DELIVERIES } else { 1 } {
                        return Err(GatewayError::CopyLost);
                    }
                    // Copies that look well but refuse connections must not keep it going for ever.
                    if attempts.in_flight.is_empty() && held_until.is_some_and(|deadline| deadline <= Instant::now()) {
                        return Err(GatewayError::NoCopyServing);
                    }
                    held_until.get_or_insert_with(|| Instant::now() + hold.max(RETRY_PAUSE));
                }
                permit = self.service.hedges.acquire(), if awaits_hedge => hedge = permit.ok(),
                _ = changes.changed() => {}
                () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    fn cost_of_waiting(&self) -> u32 {
        let head: usize = self.request.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        (WAITING_BYTES + head).try_into().unwrap_or(u32::MAX)
    }

    async fn attempt(
        &self,
        backend: Backend,
        silence_limit: Duration,
        may_repeat: bool,
    ) -> (Backend, Result<Answer, Failure>) {
        let (upstream, in_flight) = (&backend.upstream, backend.upstream.begin());
        let exchange = async {
            let address = upstream.address_for(self.kind).ok_or(Failure::NotSent)?;
            let (response, lease) =
                upstream.send(self.request_to(address).map_err(Failure::Lost)?, self.kind, &self.body).await?;
            let (mut head, body) = response.into_parts();
            headers::remove_hop_by_hop(&mut head.headers);
            let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
            match self.kind {
                Kind::WebSocket if is_upgrade => headers::ask_for_websocket(&mut head.headers),
                _ if is_upgrade => return Err(Failure::Lost("the copy switched protocols unasked".into())),
                _ => {}
            }
            head.headers.extend(HeaderValue::from_str(&backend.member).map(|name| (headers::MEMBER, name)));
            head.version = Version::default();
            // One that may still be uploading is of no use to the next request.
            let lease = lease.filter(|_| self.body.is_replayable() && !is_upgrade);
            let mut body = Guarded::new(body, lease, in_flight.clone(), silence_limit, self.proxy.cut_streams.clone());
            if may_repeat {
                body.gather(self.kind, &head.headers).await.map_err(Failure::Lost)?;
            }
            Ok((Response::from_parts(head, body.boxed_unsync()), in_flight))
        };
        let answer = tokio::select! {
            biased;
            answer = exchange => answer,
            cause = upstream.clone().fallen_silent(silence_limit) => Err(Failure::Lost(cause)),
        };
        (backend, answer)
    }

    fn request_to(&self, address: &Address) -> Result<Request<Body>, BoxError> {
        let mut request = Request::new(self.body.for_attempt());
        (*request.method_mut(), *request.headers_mut()) = (self.request.method.clone(), self.request.headers.clone());
        // A member's own ingress routes by its own name for the copy.
        if address.is_tls() {
            request.headers_mut().insert(header::HOST, address.authority().as_str().try_into()?);
        }
        let path = self.request.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        *request.uri_mut() = if self.kind == Kind::Grpc {
            let host = request.headers_mut().remove(header::HOST).ok_or("it has no host")?;
            Uri::builder().scheme(address.scheme()).authority(host.as_bytes()).path_and_query(path).build()?
        } else {
            path.into()
        };
        if !self.body.is_replayable()
            && self.kind != Kind::Grpc
            && !request.headers().contains_key(header::CONTENT_LENGTH)
        {
            // hyper would otherwise take a GET of unknown length to have no body.
            request.headers_mut().insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        Ok(request)
    }
}
