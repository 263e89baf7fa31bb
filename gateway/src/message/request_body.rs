//! Request bodies, buffered so that they can be sent again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    Body, BoxError, RequestKind,
    grpc::{self, FirstMessage, Progress},
    timeout_unless_ready,
};
use crate::memory::{Purpose, Reservation};

/// A body up to this size may use its service's reserve.
const SMALL_BODY_BYTES: usize = 16 << 10;
/// The longest pause in a client's upload.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A client that trickles a body cannot hold its buffer for longer.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(300);
/// A gRPC client that has sent nothing for this long may be waiting for the server to speak first.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RequestBody {
    buffered: Bytes,
    /// What follows `buffered`, if the body is a stream or is too large to buffer.
    remainder: Option<Arc<Remainder>>,
    idle_timeout: Duration,
    /// The body streams through only because its service has had its share of the memory.
    pub lacked_memory: bool,
}

/// The part of a body that can be read only once.
pub struct Remainder {
    unread: Mutex<Option<Incoming>>,
    has_failed: AtomicBool,
}

impl Remainder {
    /// Whether the client has failed to send it, which is not a copy's fault.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}

impl From<Vec<u8>> for RequestBody {
    fn from(whole: Vec<u8>) -> Self {
        Self {
            buffered: whole.into(),
            remainder: None,
            idle_timeout: IDLE_TIMEOUT,
            lacked_memory: false,
        }
    }
}

/// A buffer grows only with what arrives, and never beyond the length that the request has stated.
fn make_room(buffer: &mut Vec<u8>, arrived: usize, still_to_come: Option<u64>) {
    if buffer.len() + arrived > buffer.capacity() {
        let ahead = (buffer.len() as u64).min(still_to_come.unwrap_or(u64::MAX));
        buffer.reserve_exact(arrived + ahead as usize);
    }
}

impl RequestBody {
    /// Buffers as many bytes as `limit` and `memory` allow.
    pub async fn read(
        mut body: Incoming,
        kind: RequestKind,
        limit: usize,
        started: Instant,
        memory: &mut Reservation,
    ) -> Result<Self, BoxError> {
        let mut buffer = Vec::new();
        let mut first_message = FirstMessage::default();
        let mut lacked_memory = false;
        let mut fits = body.size_hint().lower() <= limit as u64;
        let mut is_complete = body.is_end_stream();
        while fits && !is_complete {
            // A pause this long shows that a gRPC call is a stream.
            let stream_after = match (kind, first_message.progress()) {
                (RequestKind::Grpc, Progress::NotStarted) => Some(FIRST_MESSAGE_TIMEOUT),
                (RequestKind::Grpc, Progress::Complete) => Some(grpc::UNARY_END_TIMEOUT),
                (RequestKind::Grpc, Progress::Streaming) => break,
                _ => None,
            };
            let data = match timeout_unless_ready(stream_after.unwrap_or(IDLE_TIMEOUT), body.frame()).await {
                Ok(_) if started.elapsed() > BUFFERING_TIMEOUT => return Err("the upload is too slow".into()),
                Ok(frame) => frame.transpose()?.and_then(|frame| frame.into_data().ok()),
                Err(_) if stream_after.is_some() => break,
                Err(elapsed) => return Err(elapsed.into()),
            };
            is_complete = data.is_none() || body.is_end_stream();
            let data = data.unwrap_or_default();
            make_room(&mut buffer, data.len(), body.size_hint().exact());
            buffer.extend_from_slice(&data);
            if kind == RequestKind::Grpc {
                first_message.add(&data);
            }
            let purpose = if buffer.len() <= SMALL_BODY_BYTES {
                Purpose::Waiting
            } else {
                Purpose::Upload
            };
            lacked_memory = !memory.grow(data.len(), purpose);
            fits = !lacked_memory && buffer.len() <= limit;
        }
        // A buffer that has grown ahead would take more memory than was reserved for it.
        let buffered = buffer.into_boxed_slice().into();
        let remainder = if is_complete {
            None
        } else {
            Some(Arc::new(Remainder {
                unread: Mutex::new(Some(body)),
                has_failed: AtomicBool::new(false),
            }))
        };
        let idle_timeout = if kind == RequestKind::Grpc {
            Duration::MAX
        } else {
            IDLE_TIMEOUT
        };
        Ok(Self {
            buffered,
            remainder,
            idle_timeout,
            lacked_memory: lacked_memory && !is_complete,
        })
    }

    pub fn is_replayable(&self) -> bool {
        self.remainder.is_none()
    }

    /// `None` unless all of it is buffered.
    pub fn whole(&self) -> Option<&[u8]> {
        self.is_replayable().then_some(&self.buffered)
    }

    pub fn remainder(&self) -> Option<&Arc<Remainder>> {
        self.remainder.as_ref()
    }

    pub fn has_failed(&self) -> bool {
        self.remainder().is_some_and(|remainder| remainder.has_failed())
    }

    pub fn buffered(&self) -> &Bytes {
        &self.buffered
    }

    /// The body for one attempt, or `None` if all of it is buffered. The remainder is taken only when it is first read,
    /// so an attempt that cannot connect leaves it for the next.
    pub fn stream(&self) -> Option<Body> {
        let remainder = self.remainder.clone()?;
        let idle_timeout = self.idle_timeout;
        let next_frame = move |body: Option<Incoming>| async move {
            let mut body = body?;
            let frame = match timeout(idle_timeout, body.frame()).await {
                Ok(frame) => frame?.map_err(BoxError::from),
                Err(elapsed) => Err(elapsed.into()),
            };
            Some((frame, Some(body)))
        };
        let source = remainder.clone();
        let streamed = stream::once(async move { source.unread.lock().take() })
            .flat_map(move |body| stream::unfold(body, next_frame))
            .inspect_err(move |_| remainder.has_failed.store(true, Ordering::Relaxed));
        let buffered = (!self.buffered.is_empty()).then(|| Ok(Frame::data(self.buffered.clone())));
        Some(StreamBody::new(stream::iter(buffered).chain(streamed)).boxed_unsync())
    }
}
