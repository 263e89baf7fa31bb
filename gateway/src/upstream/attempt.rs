//! Sends one request to one copy.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, header, uri::PathAndQuery};
use hyper::body::Incoming;
use rayfleet_probe::Address;

use super::{InFlightGuard, ResponseBody, SendError, Upstream, pool::Http1Connection};
use crate::message::{Body, BoxError, ForwardedRequest, RequestKind, grpc, headers};

pub struct Attempt<'a> {
    pub request: &'a ForwardedRequest,
    pub guard: InFlightGuard,
    /// The attempt is given up when the copy has been unreachable for this long.
    pub silence_limit: Duration,
    /// Whether to read the start of the response's body before the attempt counts as answered.
    pub reads_ahead: bool,
    pub cut_streams: &'a Arc<AtomicU64>,
}

impl Attempt<'_> {
    pub async fn run(self) -> Result<Response<ResponseBody>, SendError> {
        let silent = self.guard.upstream().clone().until_silent(self.silence_limit);
        tokio::select! {
            biased;
            outcome = self.exchange() => outcome,
            cause = silent => Err(SendError::Lost(cause)),
        }
    }

    async fn exchange(self) -> Result<Response<ResponseBody>, SendError> {
        let kind = self.request.kind;
        let upstream = self.guard.upstream();
        let (response, mut connection) = send(upstream, self.request).await?;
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
        head.version = Version::default();
        // A connection that is a tunnel now, or may still be uploading, is of no use to the next request.
        if is_upgrade || !self.request.body.is_replayable() {
            connection = None;
        }
        let mut body = ResponseBody::new(
            body,
            connection,
            self.guard,
            self.silence_limit,
            self.cut_streams.clone(),
        );
        if self.reads_ahead {
            body.read_ahead(kind, &head.headers).await.map_err(SendError::Lost)?;
        }
        Ok(Response::from_parts(head, body))
    }
}

/// Sends the request, and records the outcome. The connection is `None` for gRPC, whose calls share one.
async fn send(
    upstream: &Upstream,
    request: &ForwardedRequest,
) -> Result<(Response<Incoming>, Option<Http1Connection>), SendError> {
    let Upstream { pool, prober, .. } = upstream;
    let address = upstream.addresses.for_kind(request.kind).ok_or(SendError::NotSent)?;
    let outgoing = build_request(request, address).map_err(SendError::Lost)?;
    let outcome = if request.kind == RequestKind::Grpc {
        // Boxed, so that the other requests do not take its memory.
        Box::pin(pool.send_http2(address, prober, outgoing))
            .await
            .map(|response| (response, None))
    } else {
        pool.send_http1(address, prober, outgoing)
            .await
            .map(|(response, connection)| (response, Some(connection)))
    };
    match &outcome {
        Ok((response, _)) => record_response(upstream, request.kind, response),
        Err(_) if request.body.has_failed() => {}
        Err(_) => {
            upstream.outcomes.lock().record_connection_failure();
            // The connections that were opened along with this one are likely to be broken too.
            pool.discard_all();
        }
    }
    outcome
}

fn record_response(upstream: &Upstream, kind: RequestKind, response: &Response<Incoming>) {
    if !response.status().is_server_error() {
        upstream.prober.record_response();
    }
    let mut outcomes = upstream.outcomes.lock();
    outcomes.record_response(response.status());
    if kind == RequestKind::Grpc && grpc::is_server_error(response.headers()) {
        outcomes.record_grpc_error();
    }
}

fn build_request(source: &ForwardedRequest, address: &Address) -> Result<Request<Body>, BoxError> {
    let mut headers = source.head.headers.clone();
    // A member's own ingress routes by its own name for the copy.
    if address.is_tls() {
        headers.insert(header::HOST, address.authority().as_str().try_into()?);
    }
    let path = source
        .head
        .uri
        .path_and_query()
        .cloned()
        .unwrap_or(PathAndQuery::from_static("/"));
    let uri = if source.kind == RequestKind::Grpc {
        let host = headers.remove(header::HOST).ok_or("it has no host")?;
        Uri::builder()
            .scheme(address.scheme())
            .authority(host.as_bytes())
            .path_and_query(path)
            .build()?
    } else {
        // hyper would otherwise take a GET of unknown length to have no body.
        if !source.body.is_replayable() && !headers.contains_key(header::CONTENT_LENGTH) {
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        path.into()
    };
    let mut request = Request::new(source.body.for_attempt());
    *request.method_mut() = source.head.method.clone();
    *request.uri_mut() = uri;
    *request.headers_mut() = headers;
    Ok(request)
}
