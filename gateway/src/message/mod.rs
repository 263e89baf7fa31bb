//! HTTP and gRPC messages, as every other module sees them.

mod forwarding;
pub mod grpc;
pub mod headers;
mod outcome;
mod request_body;

use std::{pin::pin, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
pub use forwarding::{Forwarding, Hop};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Version,
    header::{CONTENT_LENGTH, UPGRADE},
    request::Parts,
};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
pub use outcome::Outcome;
pub use request_body::{Remainder, RequestBody};
use tokio::time::{error::Elapsed, timeout};

/// The HTTP/2 flow-control window of one stream, towards both clients and copies.
pub const STREAM_WINDOW: u32 = 512 << 10;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub fn full_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// Like `timeout`, but sets no timer for a frame that is there already, as most are.
pub async fn timeout_unless_ready<T>(limit: Duration, frame: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut frame = pin!(frame);
    match futures::poll!(&mut frame) {
        Poll::Ready(frame) => Ok(frame),
        Poll::Pending => timeout(limit, frame).await,
    }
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
    /// `None` for a request of the gateway's own.
    pub forwarding: Option<Arc<Forwarding>>,
    pub kind: RequestKind,
    pub body: RequestBody,
    pub hints: Hints,
}

impl ForwardedRequest {
    pub fn with_body(&self, body: Vec<u8>) -> Self {
        Self {
            forwarding: self.forwarding.clone(),
            ..Self::new(self.head.clone(), body, self.hints.clone())
        }
    }

    /// All the headers that a copy gets.
    pub fn fields(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        let added = self.forwarding.iter().flat_map(|forwarding| forwarding.fields());
        self.head.headers.iter().chain(added)
    }

    /// A plain HTTP request whose body the gateway has written.
    pub fn new(mut head: Parts, body: Vec<u8>, hints: Hints) -> Self {
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        Self {
            head,
            forwarding: None,
            kind: RequestKind::Http,
            body: body.into(),
            hints,
        }
    }
}

/// What a request's content says about where it should go, and how often.
#[derive(Clone, Default)]
pub struct Hints {
    /// It only computes an answer, so it is safe to run twice.
    pub changes_nothing: bool,
    /// Requests with the same value should go to the same copy.
    pub affinity: Option<u64>,
    /// Only a copy that runs this revision may have it.
    pub revision: Option<u32>,
    /// The member whose copy has broken off the answer that this request goes on with.
    pub avoided: Option<Arc<str>>,
}
