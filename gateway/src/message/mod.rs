//! HTTP and gRPC messages, as every other module sees them.

pub mod grpc;
pub mod headers;
mod outcome;
mod request_body;

use bytes::Bytes;
use http::{HeaderMap, Method, Version, header::UPGRADE, request::Parts};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
pub use outcome::Outcome;
pub use request_body::RequestBody;

/// The HTTP/2 flow-control window of one stream, towards both clients and copies.
pub const STREAM_WINDOW: u32 = 512 << 10;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub fn full_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    Http,
    Grpc,
    WebSocket,
}

impl RequestKind {
    pub fn of(head: &Parts) -> Self {
        let asks_for_websocket = || head.method == Method::GET && headers::equals(&head.headers, UPGRADE, "websocket");
        match head.version {
            Version::HTTP_2 if is_grpc(&head.headers) => Self::Grpc,
            Version::HTTP_11 if asks_for_websocket() => Self::WebSocket,
            _ => Self::Http,
        }
    }
}

/// False for `application/grpc-web`, which is plain HTTP.
fn is_grpc(headers: &HeaderMap) -> bool {
    let suffix = headers::content_type(headers).strip_prefix(b"application/grpc");
    matches!(suffix, Some([] | [b'+' | b';', ..]))
}

/// A client's request, with its headers rewritten for the copies. Each attempt is made from it.
pub struct ForwardedRequest {
    pub head: Parts,
    pub kind: RequestKind,
    pub body: RequestBody,
}
