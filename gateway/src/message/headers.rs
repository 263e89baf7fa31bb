//! The headers that a proxy must remove and add.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, FORWARDED, HOST, PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE, VIA,
    },
    request::Parts,
    uri::Authority,
};

use super::RequestKind;

/// Names the member whose copy answered.
pub const MEMBER: HeaderName = HeaderName::from_static("x-rayfleet-member");
/// How many copies may have acted on the request. Present only if that is more than one.
pub const DELIVERIES: HeaderName = HeaderName::from_static("x-rayfleet-deliveries");
/// Marks an answer that comes from the gateway itself, with the reason.
pub const ERROR: HeaderName = HeaderName::from_static("x-rayfleet-error");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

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
        [
            CONNECTION,
            PROXY_AUTHENTICATE,
            PROXY_AUTHORIZATION,
            TE,
            TRANSFER_ENCODING,
            UPGRADE,
        ]
        .contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let lists = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed = lists
        .flat_map(|list| list.split(','))
        .filter_map(|name| HeaderName::try_from(name.trim()).ok());
    let mut names: Vec<_> = headers.keys().filter(is_standard).cloned().chain(listed).collect();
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
pub fn size(headers: &HeaderMap) -> usize {
    headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum()
}

/// Joins all the values of a header into one, with `last` at the end.
fn join(headers: &mut HeaderMap, name: HeaderName, separator: &str, last: Option<&str>) {
    let mut joined = Vec::new();
    for value in headers
        .get_all(&name)
        .iter()
        .map(HeaderValue::as_bytes)
        .chain(last.map(str::as_bytes))
    {
        if !joined.is_empty() {
            joined.extend_from_slice(separator.as_bytes());
        }
        joined.extend_from_slice(value);
    }
    if !joined.is_empty()
        && let Ok(joined) = HeaderValue::try_from(joined)
    {
        headers.insert(name, joined);
    }
}

/// The hop from the client to the gateway, which the forwarding headers describe.
pub struct Hop<'a> {
    pub client: IpAddr,
    pub is_tls: bool,
    pub authority: &'a Authority,
    /// Whether to keep the forwarding headers that arrive. Anyone could have written them.
    pub is_trusted: bool,
}

/// Turns a client's headers into those that a copy gets.
pub fn rewrite_request(head: &mut Parts, kind: RequestKind, hop: &Hop<'_>) {
    let headers = &mut head.headers;
    remove_hop_by_hop(headers);
    // The gateway has already sent 100 Continue.
    headers.remove(EXPECT);
    match kind {
        RequestKind::Grpc => {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        RequestKind::WebSocket => set_websocket_upgrade(headers),
        // HTTP/2 may split the cookies over several fields (RFC 9113, section 8.2.3).
        RequestKind::Http if head.version == Version::HTTP_2 => join(headers, COOKIE, "; ", None),
        RequestKind::Http => {}
    }
    add_forwarding_headers(headers, head.version, hop);
}

fn add_forwarding_headers(headers: &mut HeaderMap, version: Version, hop: &Hop<'_>) {
    if !hop.is_trusted {
        for name in [FORWARDED, FORWARDED_FOR, REAL_IP] {
            headers.remove(name);
        }
    }
    let scheme = if hop.is_tls { "https" } else { "http" };
    let authority = hop.authority.as_str();
    let client = hop.client.to_canonical();
    let client_text = client.to_string();
    let (open, close) = if client.is_ipv6() { ("\"[", "]\"") } else { ("", "") };
    let forwarded = [
        "for=",
        open,
        &client_text,
        close,
        ";proto=",
        scheme,
        ";host=\"",
        authority,
        "\"",
    ]
    .concat();
    join(headers, FORWARDED, ", ", Some(&forwarded));
    join(headers, FORWARDED_FOR, ", ", Some(&client_text));
    let via = match version {
        Version::HTTP_2 => "2 rayfleet",
        Version::HTTP_10 => "1.0 rayfleet",
        _ => "1.1 rayfleet",
    };
    headers.append(VIA, HeaderValue::from_static(via));
    let Ok(host) = HeaderValue::from_str(authority) else {
        return;
    };
    for (name, value) in [
        (FORWARDED_HOST, host.clone()),
        (FORWARDED_PROTO, HeaderValue::from_static(scheme)),
    ] {
        if !hop.is_trusted || !headers.contains_key(&name) {
            headers.insert(name, value);
        }
    }
    headers.insert(HOST, host);
}
