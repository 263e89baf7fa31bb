//! The headers that a proxy must remove, and those of rayfleet's own.

use http::{
    HeaderMap, HeaderName, HeaderValue, Version,
    header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};

use super::RequestKind;

/// Names the member whose copy answered.
pub const MEMBER: HeaderName = HeaderName::from_static("x-rayfleet-member");
/// How many copies may have acted on the request. Present only if that is more than one.
pub const DELIVERIES: HeaderName = HeaderName::from_static("x-rayfleet-deliveries");
/// Marks an answer that comes from the gateway itself, with the reason.
pub const ERROR: HeaderName = HeaderName::from_static("x-rayfleet-error");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub fn content_type(headers: &HeaderMap) -> &[u8] {
    headers.get(CONTENT_TYPE).map_or(&[], HeaderValue::as_bytes)
}

/// Ignores case.
pub fn equals(headers: &HeaderMap, name: HeaderName, value: &str) -> bool {
    headers
        .get(name)
        .is_some_and(|actual| actual.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
}

/// Whether the client wants each part of this response as soon as it arrives.
pub fn is_stream(headers: &HeaderMap) -> bool {
    ["text/event-stream", "application/x-ndjson"]
        .iter()
        .any(|kind| content_type(headers).starts_with(kind.as_bytes()))
}

/// Removes the headers that describe one connection rather than the message (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_standard = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let mut names: Vec<_> = headers.keys().filter(is_standard).cloned().collect();
    if names.is_empty() {
        return;
    }
    let lists = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed = lists
        .flat_map(|list| list.split(','))
        .filter_map(|name| HeaderName::try_from(name.trim()).ok());
    names.extend(listed.filter(|name| name != HOST));
    // Beside a transfer coding, Content-Length is not the body's length.
    if names.contains(&TRANSFER_ENCODING) {
        names.push(CONTENT_LENGTH);
    }
    for name in names {
        headers.remove(name);
    }
}

pub fn set_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// The bytes in all names and values.
pub fn size<'a>(fields: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>) -> usize {
    fields.map(|(name, value)| name.as_str().len() + value.len()).sum()
}

/// All the values of a header as one, with `last` at the end. `None` if that is empty.
pub fn joined(headers: &HeaderMap, name: &HeaderName, separator: &str, last: Option<&str>) -> Option<HeaderValue> {
    let values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
    let mut joined = Vec::new();
    for value in values.chain(last.map(str::as_bytes)) {
        if !joined.is_empty() {
            joined.extend_from_slice(separator.as_bytes());
        }
        joined.extend_from_slice(value);
    }
    HeaderValue::try_from(joined).ok().filter(|joined| !joined.is_empty())
}

/// Turns the headers of a client's connection into those of the connection to a copy.
pub fn rewrite_request(head: &mut Parts, kind: RequestKind) {
    let headers = &mut head.headers;
    remove_hop_by_hop(headers);
    // The gateway's own server sends 100 Continue, when the body is first read.
    headers.remove(EXPECT);
    match kind {
        RequestKind::Grpc => {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        RequestKind::WebSocket => set_websocket_upgrade(headers),
        // HTTP/2 may split the cookies over several fields (RFC 9113, section 8.2.3).
        RequestKind::Http if head.version == Version::HTTP_2 => {
            if let Some(cookies) = joined(headers, &COOKIE, "; ", None) {
                headers.insert(COOKIE, cookies);
            }
        }
        RequestKind::Http => {}
    }
}
