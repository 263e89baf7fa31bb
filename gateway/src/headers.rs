//! What a proxy must read in, take out of and add to headers.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        CONNECTION, CONTENT_TYPE, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING,
        UPGRADE,
    },
    request::Parts,
    uri::Authority,
};

/// Names the member whose copy answered.
pub const MEMBER: HeaderName = HeaderName::from_static("x-rayfleet-member");
/// How many copies may have acted on the request. Present only if that is more than one.
pub const DELIVERIES: HeaderName = HeaderName::from_static("x-rayfleet-deliveries");
/// Marks an answer that comes from the gateway itself, with the reason.
pub const ERROR: HeaderName = HeaderName::from_static("x-rayfleet-error");
const FORWARDED_FOR: &str = "x-forwarded-for";

/// The requested host as the route table has it: lower case, with no port or final dot.
pub fn host(request: &Parts) -> Option<String> {
    let from_header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    let authority = request.uri.authority().cloned().or_else(from_header)?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

pub fn is_idempotent(request: &Parts) -> bool {
    request.method.is_idempotent() || request.headers.contains_key("idempotency-key")
}

/// A response whose parts the client wants as they come.
pub fn is_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    ["text/event-stream", "application/x-ndjson"].iter().any(|streamed| kind.starts_with(streamed.as_bytes()))
}

/// Removes what describes one connection rather than the message (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<String> = lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in listed.iter().map(String::as_str).chain(["keep-alive", "proxy-connection"]) {
        headers.remove(name);
    }
    for name in [CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE] {
        headers.remove(name);
    }
}

pub fn add_forwarded_for(headers: &mut HeaderMap, client: IpAddr) {
    let client = client.to_canonical().to_string();
    let earlier = headers.get_all(FORWARDED_FOR).iter().map(HeaderValue::as_bytes);
    let chain = earlier.chain([client.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
    if let Ok(chain) = HeaderValue::from_bytes(&chain) {
        headers.insert(FORWARDED_FOR, chain);
    }
}
