//! Finds a copy for an answer that has broken off.

use std::{
    fmt::Display,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::StatusCode;
use rayfleet_openai::{Break, Next, Obstacle, Request, error_json};
use rayfleet_reasons::{Reason, gateway::StreamError};
use tokio::time::{Instant, sleep};

use super::{
    TokenStream, is_readable,
    source::{Broken, Cause, Source},
};
use crate::{
    memory::{Purpose, Reservation},
    message::{ForwardedRequest, headers},
    proxy::{Proxy, dispatch::dispatch, local_reply},
    routing::Service,
    upstream::{ResponseBody, Upstream},
};

const MAX_RESUMPTIONS: usize = 4;
/// Probes need this long to show that a copy whose connections broke has died.
const PROBE_TIME: Duration = Duration::from_millis(700);
/// The pause before room that was lacking, in a copy or in memory, is asked for again.
const BUSY_PAUSE: Duration = Duration::from_millis(500);

/// The end of an answer that is not whole.
pub struct Cut {
    /// The data of the last event.
    pub event: String,
}

impl Cut {
    /// The engine's own error says more than the gateway could.
    fn new(cause: &Cause, error: StreamError, why: impl Display) -> Self {
        let event = match cause {
            Cause::Content(Break::Error { data, .. }) => data.clone(),
            _ => {
                let message = format!("the answer broke off because {cause}, and was not continued: {why}");
                error_json("server_error", error.name(), &message)
            }
        };
        Self { event }
    }
}

pub struct Resumer<'a> {
    proxy: &'a Proxy,
    service: &'a Arc<Service>,
    /// The copies on which the answer has broken off, the latest last.
    left: Vec<Arc<Upstream>>,
}

impl<'a> Resumer<'a> {
    pub fn new(proxy: &'a Proxy, service: &'a Arc<Service>) -> Self {
        Self {
            proxy,
            service,
            left: Vec::new(),
        }
    }

    pub fn may_resume(&self) -> bool {
        self.left.len() < MAX_RESUMPTIONS
    }

    /// Returns `None` if the answer was whole after all. Its last events are then in `out`.
    pub async fn resume(
        &mut self,
        stream: &mut TokenStream,
        broken: Broken,
        out: &mut Vec<u8>,
    ) -> Result<Option<Source>, Cut> {
        if stream.answer.end_if_whole(out) {
            return Ok(None);
        }
        self.left.push(broken.upstream.clone());
        let outcome = self.find_source(stream, &broken, out).await;
        let count = if outcome.is_ok() {
            &broken.metrics.continued
        } else {
            &broken.metrics.cut
        };
        count.fetch_add(1, Ordering::Relaxed);
        outcome
    }

    async fn find_source(
        &self,
        stream: &mut TokenStream,
        broken: &Broken,
        out: &mut Vec<u8>,
    ) -> Result<Option<Source>, Cut> {
        let refused = |obstacle: Obstacle| Cut::new(&broken.cause, StreamError::NotResumable, obstacle);
        let failed = |why: &str| Cut::new(&broken.cause, StreamError::ResumeFailed, why);
        if let Some(obstacle) = stream.obstacle(self.service) {
            return Err(refused(obstacle));
        }
        let revision = stream.needed_revision();
        if revision.is_some_and(|revision| self.has_only_others_than(revision)) {
            return Err(refused(Obstacle::Revision));
        }
        if self.is_requests_fault(broken).await {
            return Err(failed("it has broken off too often"));
        }

        let hold = self.service.route().hold();
        let turn = self.service.prefills.wait(hold).await;
        let _memory = self
            .reserve(stream.bytes(), Instant::now() + hold)
            .await
            .map_err(refused)?;
        let Some(mut request) = next_request(stream, out).map_err(refused)? else {
            return Ok(None);
        };
        request.hints.avoided = Some(broken.upstream.member.clone());
        match self.send(Arc::new(request), Instant::now() + hold).await {
            Ok(body) => Ok(Some(Source::new(body, self.service, Some(turn)))),
            Err(_) if revision.is_some_and(|revision| self.is_served_only_by_others_than(revision)) => {
                Err(refused(Obstacle::Revision))
            }
            Err(why) => Err(failed(&why)),
        }
    }

    /// A continuation's request is a second copy of the first. When many streams break at once, they take turns with the
    /// service's reserve, which each needs only until its response begins.
    async fn reserve(&self, bytes: usize, deadline: Instant) -> Result<Reservation, Obstacle> {
        let mut memory = self.proxy.memory.reservation(&self.service.memory);
        while !memory.grow(bytes, Purpose::Waiting) {
            if Instant::now() >= deadline {
                return Err(Obstacle::Memory);
            }
            sleep(BUSY_PAUSE).await;
        }
        Ok(memory)
    }

    /// With no copy at all, one may still come in time.
    fn has_only_others_than(&self, revision: u32) -> bool {
        let route = self.service.route();
        !route.backends.is_empty() && route.backends.iter().all(|it| it.upstream.revision() != revision)
    }

    /// A lost copy stays in the route for a while, so only the end of the wait shows that its revision has gone with it.
    fn is_served_only_by_others_than(&self, revision: u32) -> bool {
        let route = self.service.route();
        let mut sound = route.backends.iter().filter(|backend| backend.is_sound()).peekable();
        sound.peek().is_some() && sound.all(|backend| backend.upstream.revision() != revision)
    }

    /// A request that breaks whatever runs it must not tour the fleet. It gets no further than it was, and the copies
    /// that it leaves behind still pass their probes.
    async fn is_requests_fault(&self, broken: &Broken) -> bool {
        if broken.cause.blames_request() || self.left.len() > MAX_RESUMPTIONS {
            return true;
        }
        let Some(last_two) = self.left.last_chunk::<2>().filter(|_| !broken.has_progressed) else {
            return false;
        };
        let _probes = last_two.each_ref().map(|upstream| upstream.prober.subscribe());
        sleep(PROBE_TIME).await;
        last_two.iter().all(|upstream| !upstream.health().is_unhealthy())
    }

    /// A stream is worth more than a new request, so a refusal for lack of room does not end it before `deadline`.
    async fn send(&self, request: Arc<ForwardedRequest>, deadline: Instant) -> Result<ResponseBody, String> {
        loop {
            let response = dispatch(self.proxy, self.service, &request, Instant::now()).await;
            let response = response.map_err(local_reply::message)?;
            if is_readable(&response) {
                return Ok(response.into_body());
            }
            let status = response.status();
            drop(response);
            let is_busy = matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS);
            if !is_busy || Instant::now() >= deadline {
                return Err(format!("the next copy answered {status}, with no stream"));
            }
            sleep(BUSY_PAUSE).await;
        }
    }
}

/// `None` if the answer has reached its limit of tokens, and has been ended in `out`.
fn next_request(stream: &mut TokenStream, out: &mut Vec<u8>) -> Result<Option<ForwardedRequest>, Obstacle> {
    let own = stream.request.as_ref().ok_or(Obstacle::Memory)?;
    let body = own.body.whole().unwrap_or_default();
    let content = Request::parse(body).ok_or(Obstacle::NotPlainText)?;
    let mut request = match stream.answer.next(&content, out)? {
        Next::Send(body) => own.with_body(body),
        Next::SendAgain => own.with_body(body.to_vec()),
        Next::Ended => return Ok(None),
    };
    request.hints.revision = stream.needed_revision();
    if stream.answer.has_begun() {
        // An application that honours the key would answer with the first request's stream.
        request.head.headers.remove(headers::IDEMPOTENCY_KEY);
    }
    Ok(Some(request))
}
