//! Passes a token stream on in whole events, and has another copy continue it when it breaks off.
//!
//! `rayfleet_openai` decides what the client gets and what a copy is asked. This module does the waiting and sending.

mod resume;
mod source;

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use async_stream::stream;
use http::{
    Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use rayfleet_openai::{Answer, Call, Obstacle, Request};
use rayfleet_proto::Continuation;
use tokio::time::{Instant, sleep};

use self::{
    resume::{Cut, Resumer},
    source::Source,
};
use super::Proxy;
use crate::{
    memory::{Purpose, Reservation},
    message::{Body, BoxError, ForwardedRequest, headers},
    routing::{Route, Service},
    upstream::ResponseBody,
};

/// The connection is broken off this long after an error event, so that the event reaches the client first.
const FLUSH_TIME: Duration = Duration::from_millis(200);

/// Whether the gateway can follow the response's events.
pub fn is_readable(response: &Response<ResponseBody>) -> bool {
    let head = response.headers();
    response.status() == StatusCode::OK
        && headers::content_type(head).starts_with(b"text/event-stream")
        && !head.contains_key(CONTENT_ENCODING)
}

/// One client's answer, whichever copies it comes from.
pub struct TokenStream {
    call: Call,
    answer: Answer,
    /// As the client sent it. `None` once it can be of no more use.
    request: Option<Arc<ForwardedRequest>>,
    /// That of the copy which began the answer, or 0 if it is not known.
    revision: u32,
    arrived: Instant,
    /// The most tokens that the answer has had, and when the last of them came.
    counted: Option<(u64, Instant)>,
}

impl TokenStream {
    /// Replaces `request` with the one that the first copy should get.
    pub fn prepare(
        call: Call,
        request: &mut Arc<ForwardedRequest>,
        route: &Route,
        arrived: Instant,
        memory: &mut Reservation,
    ) -> Option<Box<Self>> {
        let own = request.clone();
        let content = Request::parse(own.body.whole()?)?;
        let mut obstacle = if route.config.open_ai.as_ref()?.resume_streams {
            content.obstacle(call)
        } else {
            Some(Obstacle::NotEnabled)
        };
        if obstacle.is_none() {
            let body = content.continued(call, "", 0);
            if memory.grow(body.len(), Purpose::Waiting) {
                *request = Arc::new(own.with_body(body));
            } else {
                obstacle = Some(Obstacle::Memory);
            }
        }
        Some(Box::new(Self {
            call,
            answer: Answer::new(call, &content, obstacle),
            request: Some(own),
            revision: 0,
            arrived,
            counted: None,
        }))
    }

    /// Takes the first copy's response, and returns the client's.
    pub fn relay(
        mut self: Box<Self>,
        response: Response<ResponseBody>,
        proxy: Arc<Proxy>,
        service: Arc<Service>,
    ) -> Response<Body> {
        let (mut head, body) = response.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        let frames = stream! {
            let mut memory = proxy.memory.reservation(&service.memory);
            let mut resumer = Resumer::new(&proxy, &service);
            let mut source = Source::new(body, &service, None);
            let mut out = Vec::new();
            let Cut { event } = loop {
                self.keep_within(&mut memory);
                let outcome = self.read(&mut source, &service, resumer.may_resume(), &mut out).await;
                if !out.is_empty() {
                    yield Ok(Frame::data(mem::take(&mut out).into()));
                }
                if self.answer.has_ended() {
                    return source.finish().await;
                }
                let Err(cause) = outcome else { continue };
                let broken = source.close(cause, self.answer.is_whole());
                // Boxed, since few streams get here.
                match Box::pin(resumer.resume(&mut self, broken, &mut out)).await {
                    Ok(Some(next)) => source = next,
                    Ok(None) => {
                        yield Ok(Frame::data(out.into()));
                        return;
                    }
                    Err(cut) => break cut,
                }
            };
            proxy.cut_streams.fetch_add(1, Ordering::Relaxed);
            yield Ok(Frame::data(format!("data: {event}\n\n").into()));
            // A client that ignores the event must not take the stream for complete either.
            sleep(FLUSH_TIME).await;
            yield Err(BoxError::from("a token stream was cut"));
        };
        Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
    }

    /// Waits for the source's next bytes, and adds to `out` what the client should get of them.
    async fn read(
        &mut self,
        source: &mut Source,
        service: &Service,
        may_resume: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), source::Cause> {
        if !self.answer.has_begun() {
            self.revision = source.revision;
        }
        let bytes = source
            .read(service, || may_resume && self.could_go_on_now(service))
            .await?;
        let parts = self.answer.parts();
        let outcome = self.answer.receive(&bytes, out);
        if self.answer.parts() > parts {
            source.record_content();
        }
        self.count_tokens(source);
        outcome.map_err(source::Cause::Content)
    }

    fn count_tokens(&mut self, source: &mut Source) {
        let tokens = self.answer.tokens();
        let before = self.counted.map_or(0, |(tokens, _)| tokens);
        if tokens <= before {
            return;
        }
        let now = Instant::now();
        let metrics = &source.metrics;
        match self.counted.replace((tokens, now)) {
            Some((_, last)) => metrics.between_tokens_seconds.observe((now - last).as_secs_f64()),
            None => metrics.first_token_seconds.observe((now - self.arrived).as_secs_f64()),
        }
        metrics.tokens.fetch_add(tokens - before, Ordering::Relaxed);
        source.record_progress(now);
    }

    /// What is kept so that the answer can be continued.
    fn bytes(&self) -> usize {
        let body = self.request.as_ref().and_then(|request| request.body.whole());
        body.map_or(0, <[u8]>::len) + self.answer.bytes()
    }

    /// Charges the request and the text to the service. If it has had its share, the answer gives them up.
    fn keep_within(&mut self, memory: &mut Reservation) {
        if self.request.is_none() {
            return;
        }
        let fits = memory.grow_to(self.bytes(), Purpose::Upload);
        if !fits {
            self.answer.obstruct(Obstacle::Memory);
        }
        if !fits || (self.answer.has_begun() && self.answer.obstacle().is_some()) {
            self.request = None;
            memory.release();
        }
    }

    /// `None` if the answer could be sent again or continued, given a copy.
    fn obstacle(&self, service: &Service) -> Option<Obstacle> {
        if let Some(request) = &self.request
            && !self.answer.has_begun()
        {
            return (!request.hints.changes_nothing).then_some(Obstacle::Stored);
        }
        if let Some(obstacle) = self.answer.obstacle() {
            Some(obstacle)
        } else if self.answer.has_thought_aloud() {
            Some(Obstacle::Reasoning)
        } else if self.revision == 0 {
            Some(Obstacle::Revision)
        } else if self.call == Call::Chat && service.engines.get(self.revision) != Continuation::Continues {
            Some(Obstacle::Engine)
        } else {
            None
        }
    }

    /// `None` if any copy may have the request.
    fn needed_revision(&self) -> Option<u32> {
        self.answer.has_begun().then_some(self.revision)
    }

    /// Whether a healthy copy could take the answer over.
    fn could_go_on_now(&self, service: &Service) -> bool {
        let route = service.route();
        let mut backends = route.backends.iter();
        self.obstacle(service).is_none()
            && backends.any(|backend| {
                backend.is_sound()
                    && self
                        .needed_revision()
                        .is_none_or(|it| it == backend.upstream.revision())
            })
    }
}
