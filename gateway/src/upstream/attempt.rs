//! Sends one request to one copy.

use std::{
    future::pending,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::{
    Finding, InFlightGuard, ResponseBody, SendError, Upstream, outgoing, pending_finding::PendingFinding,
    response_body::SHORT_RESPONSE_BYTES, unread::Unread,
};
use crate::memory::Reservation;
use crate::message::{ForwardedRequest, Outcome, RequestKind, grpc, headers};

pub struct Attempt {
    pub request: Arc<ForwardedRequest>,
    pub guard: InFlightGuard,
    /// The attempt is given up when the copy has been unreachable for this long.
    pub silence_limit: Duration,
    /// The attempt is given up when its response has not begun after this long.
    pub response_timeout: Option<Duration>,
    /// So much of the response's body is read before the attempt counts as answered. `None` unless it is retryable.
    pub read_ahead_bytes: Option<usize>,
    pub memory: Reservation,
    /// Another copy has answered the request with an error, so a second error is no evidence against a revision.
    pub follows_error: bool,
    /// The copy already has as many requests as it can run.
    pub overloads_copy: bool,
    pub cut_streams: Arc<AtomicU64>,
}

pub struct Answer {
    pub response: Response<ResponseBody>,
    pub outcome: Outcome,
}

impl Attempt {
    /// Also records how the attempt has ended, with its copy.
    pub async fn run(self) -> Result<Answer, SendError> {
        let request = self.request.clone();
        let upstream = self.guard.upstream().clone();
        let silent = upstream.clone().until_silent(self.silence_limit);
        let began = Instant::now();
        if self.overloads_copy {
            upstream.record_overload(began);
        }
        let result = tokio::select! {
            biased;
            result = self.exchange(began) => result,
            cause = silent => Err(SendError::Lost(cause)),
        };
        let now = Instant::now();
        match &result {
            Ok(answer) => record_answer(&upstream, answer, began, now),
            Err(_) if request.body.has_failed() => {}
            Err(SendError::TimedOut) => upstream.outcomes.lock().record(Outcome::TimedOut, now),
            Err(_) => {
                upstream.outcomes.lock().record(Outcome::ConnectionFailed, now);
                // The connections that were opened along with this one are likely to be broken too.
                upstream.pool.discard_all();
            }
        }
        result
    }

    async fn exchange(self, sent: Instant) -> Result<Answer, SendError> {
        let kind = self.request.kind;
        let upstream = self.guard.upstream();
        let mut finding = PendingFinding::new((!self.follows_error).then(|| upstream.clone()), sent);
        let timed_out = async {
            match self.response_timeout {
                Some(limit) => sleep(limit).await,
                None => pending().await,
            }
        };
        let response = tokio::select! {
            biased;
            result = send(upstream, &self.request, sent) => result?,
            () = timed_out => {
                finding.set(Finding::Error);
                return Err(SendError::TimedOut);
            }
        };
        let (mut head, body) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgrade {
            if kind != RequestKind::WebSocket {
                return Err(SendError::Lost("the copy switched protocols unasked".into()));
            }
            headers::set_websocket_upgrade(&mut head.headers);
        }
        if let Some(member) = &upstream.member_header {
            head.headers.append(headers::MEMBER, member.clone());
        }
        head.version = http::Version::default();
        let read_ahead_bytes = match self.read_ahead_bytes {
            _ if is_upgrade => None,
            Some(bytes) => Some(bytes.max(SHORT_RESPONSE_BYTES)),
            None if Outcome::depends_on_body(head.status) => Some(SHORT_RESPONSE_BYTES),
            // Ray's errors follow an empty message. Any other message is passed on without a wait for the status.
            None if kind == RequestKind::Grpc && self.request.body.is_replayable() => Some(grpc::PREFIX_BYTES),
            None => None,
        };
        let mut body = ResponseBody::new(body, finding, self);
        // An upgraded connection belongs to its WebSocket.
        if !is_upgrade {
            body.finish_if_read(false);
        }
        if let Some(bytes) = read_ahead_bytes {
            body.read_ahead(kind, &head.headers, bytes)
                .await
                .map_err(SendError::Lost)?;
        }
        let of_http = || Outcome::of_http(head.status, &head.headers, body.start());
        let outcome = match kind {
            RequestKind::Http => of_http(),
            RequestKind::Grpc => Outcome::of_grpc(body.trailers().unwrap_or(&head.headers)).unwrap_or_else(of_http),
            // An application that raises during the handshake gets the same answer as a replica that dies.
            RequestKind::WebSocket if of_http() == Outcome::ReplicaDied => Outcome::ServerError,
            RequestKind::WebSocket => of_http(),
        };
        if let Some(finding) = Finding::of(outcome, head.status, sent.elapsed()) {
            body.finding().set(finding);
        }
        if outcome != Outcome::Success {
            body.finding().record();
            body.release_if_read();
        }
        Ok(Answer {
            response: Response::from_parts(head, body),
            outcome,
        })
    }
}

async fn send(upstream: &Upstream, request: &ForwardedRequest, now: Instant) -> Result<Response<Unread>, SendError> {
    if request.kind == RequestKind::Grpc {
        // Boxed, so that the other requests do not take its memory.
        return Box::pin(send_grpc(upstream, request)).await;
    }
    let outgoing = || outgoing::http1(request, upstream.http_host.as_ref());
    let response = upstream
        .pool
        .send_http1(&upstream.http, &upstream.prober, outgoing, now);
    Ok(response.await?.map(Unread::Http1))
}

async fn send_grpc(upstream: &Upstream, request: &ForwardedRequest) -> Result<Response<Unread>, SendError> {
    let endpoint = upstream.grpc.as_ref().ok_or(SendError::NotSent)?;
    let host = upstream.addresses.host_for(&endpoint.address);
    let outgoing = outgoing::grpc(request, &endpoint.address, host.as_ref()).map_err(SendError::Lost)?;
    let response = upstream.pool.send_http2(endpoint, &upstream.prober, outgoing);
    Ok(response.await?.map(Unread::Http2))
}

fn record_answer(upstream: &Upstream, Answer { response, outcome }: &Answer, began: Instant, now: Instant) {
    if *outcome == Outcome::Success {
        upstream.prober.record_answer(now);
    }
    let is_shed = matches!(outcome, Outcome::Shed { .. });
    if is_shed {
        upstream.record_overload(now);
    }
    let mut outcomes = upstream.outcomes.lock();
    outcomes.record(*outcome, now);
    if *outcome == Outcome::Success {
        outcomes.record_latency(now - began);
    }
    // An application may refuse for lack of room in its own words.
    let is_busy = matches!(
        response.status(),
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS
    );
    if is_busy || is_shed {
        outcomes.record_busy(upstream.in_flight(), now);
    }
}
