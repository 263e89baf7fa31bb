//! What a proxy must read in, take out of and add to headers.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, FORWARDED, HOST, PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE, VIA,
    },
    request::Parts,
    uri::Authority,
};
use rayfleet_reasons::gateway::GatewayError;

use crate::server::Client;

/// Names the member whose copy answered.
pub const MEMBER: HeaderName = HeaderName::from_static("x-rayfleet-member");
/// How many copies may have acted on the request. Present only if that is more than one.
pub const DELIVERIES: HeaderName = HeaderName::from_static("x-rayfleet-deliveries");
/// Marks an answer that comes from the gateway itself, with the reason.
pub const ERROR: HeaderName = HeaderName::from_static("x-rayfleet-error");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Http,
    Grpc,
    WebSocket,
}

fn content_type(headers: &HeaderMap) -> &[u8] {
    headers.get(CONTENT_TYPE).map_or(&[], HeaderValue::as_bytes)
}

fn is(headers: &HeaderMap, name: HeaderName, value: &str) -> bool {
    headers.get(name).is_some_and(|own| own.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
}

impl Kind {
    pub fn of(request: &Parts) -> Self {
        let rest = content_type(&request.headers).strip_prefix(b"application/grpc");
        match request.version {
            // Not `application/grpc-web`.
            Version::HTTP_2 if matches!(rest, Some([] | [b'+' | b';', ..])) => Self::Grpc,
            Version::HTTP_11 if request.method == Method::GET && is(&request.headers, UPGRADE, "websocket") => {
                Self::WebSocket
            }
            _ => Self::Http,
        }
    }
}

/// Refuses what a copy might read in another way than the gateway does (RFC 9112, sections 3.2 and 6.1).
pub fn check(request: &Parts) -> Result<(), GatewayError> {
    let count = |name| request.headers.get_all(name).iter().count();
    let has_one_length = match count(TRANSFER_ENCODING) {
        0 => true,
        1 => count(CONTENT_LENGTH) == 0 && is(&request.headers, TRANSFER_ENCODING, "chunked"),
        _ => false,
    };
    (has_one_length && count(HOST) <= 1 && request.method != Method::CONNECT)
        .then_some(())
        .ok_or(GatewayError::BadRequest)
}

pub fn authority(request: &Parts) -> Option<Authority> {
    let from_header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    request.uri.authority().cloned().or_else(from_header).filter(|authority| !authority.as_str().contains('@'))
}

/// As the route table has it: lower case, with no port or final dot.
pub fn route_host(authority: &Authority) -> String {
    authority.host().trim_end_matches('.').to_ascii_lowercase()
}

pub fn is_idempotent(request: &Parts) -> bool {
    request.method.is_idempotent() || request.headers.contains_key(IDEMPOTENCY_KEY)
}

/// A response whose parts the client wants as they come.
pub fn is_stream(headers: &HeaderMap) -> bool {
    ["text/event-stream", "application/x-ndjson"].iter().any(|kind| content_type(headers).starts_with(kind.as_bytes()))
}

/// Removes what describes one connection rather than the message (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = lists.flat_map(|list| list.split(',')).filter_map(|name| HeaderName::try_from(name.trim()).ok());
    let is_fixed = |name: &&HeaderName| {
        [CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE].contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let mut doomed: Vec<_> = headers.keys().filter(is_fixed).cloned().chain(listed).collect();
    // Beside a transfer coding, a length is not the body's.
    doomed.extend(doomed.contains(&TRANSFER_ENCODING).then_some(CONTENT_LENGTH));
    doomed.into_iter().for_each(|name| drop(headers.remove(name)));
}

pub fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Joins all the values of a header, and one more if there is one.
fn join(headers: &mut HeaderMap, name: HeaderName, separator: &str, last: Option<&str>) {
    let mut joined = Vec::new();
    for value in headers.get_all(&name).iter().map(HeaderValue::as_bytes).chain(last.map(str::as_bytes)) {
        joined.extend_from_slice(if joined.is_empty() { b"" } else { separator.as_bytes() });
        joined.extend_from_slice(value);
    }
    if let Some(joined) = HeaderValue::try_from(joined).ok().filter(|joined| !joined.is_empty()) {
        headers.insert(name, joined);
    }
}

/// Turns a client's headers into those that a copy gets.
pub fn prepare(request: &mut Parts, kind: Kind, authority: &Authority, client: &Client, is_behind_proxy: bool) {
    let headers = &mut request.headers;
    remove_hop_by_hop(headers);
    // The gateway has already told the client to go on.
    headers.remove(EXPECT);
    match kind {
        Kind::Grpc => drop(headers.insert(TE, HeaderValue::from_static("trailers"))),
        Kind::WebSocket => ask_for_websocket(headers),
        // HTTP/2 may split it (RFC 9113, section 8.2.3).
        Kind::Http if request.version == Version::HTTP_2 => join(headers, COOKIE, "; ", None),
        Kind::Http => {}
    }

    let (address, scheme) = (client.address.to_canonical(), if client.is_tls { "https" } else { "http" });
    let text = address.to_string();
    let (open, close) = if matches!(address, IpAddr::V6(_)) { ("\"[", "]\"") } else { ("", "") };
    let hop = ["for=", open, &text, close, ";proto=", scheme, ";host=\"", authority.as_str(), "\""].concat();
    join(headers, FORWARDED, ", ", Some(&hop));
    join(headers, FORWARDED_FOR, ", ", Some(&text));
    let via = match request.version {
        Version::HTTP_2 => "2 rayfleet",
        Version::HTTP_10 => "1.0 rayfleet",
        _ => "1.1 rayfleet",
    };
    headers.append(VIA, HeaderValue::from_static(via));
    let Ok(host) = HeaderValue::from_str(authority.as_str()) else { return };
    for (name, value) in [(FORWARDED_HOST, host.clone()), (FORWARDED_PROTO, HeaderValue::from_static(scheme))] {
        if !is_behind_proxy || !headers.contains_key(&name) {
            headers.insert(name, value);
        }
    }
    headers.insert(HOST, host);
}
