//! Request bodies that can be sent again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use crate::{
    grpc::{self, FirstMessage, Progress},
    headers::Kind,
};

/// The longest pause in a client's upload.
const UPLOAD_PAUSE: Duration = Duration::from_secs(60);
/// A client that trickles a body cannot hold on to its memory for longer.
const KEPT_UPLOAD_LIMIT: Duration = Duration::from_secs(300);
/// A gRPC client that has said nothing for this long may be waiting for the server to speak first.
const FIRST_MESSAGE_WITHIN: Duration = Duration::from_secs(1);

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

pub struct RequestBody {
    kept: Bytes,
    /// What follows `kept`, if the body was too large to keep whole or is a stream. It can be read once.
    rest: Option<Arc<Rest>>,
    longest_pause: Duration,
    _memory: Option<OwnedSemaphorePermit>,
}

struct Rest {
    unread: Mutex<Option<Incoming>>,
    has_broken: AtomicBool,
}

impl RequestBody {
    /// Keeps as much as `limit` and the shared `memory`, counted in bytes, allow.
    pub async fn read(mut body: Incoming, kind: Kind, limit: usize, memory: &Arc<Semaphore>) -> Result<Self, BoxError> {
        let (mut kept, mut first, started) = (BytesMut::new(), FirstMessage::default(), Instant::now());
        let mut reserved: Option<OwnedSemaphorePermit> = None;
        let (mut fits, mut is_whole) = (body.size_hint().lower() <= limit as u64, body.is_end_stream());
        while fits && !is_whole {
            let stream_after = match first.progress() {
                _ if kind != Kind::Grpc => None,
                Progress::NotBegun => Some(FIRST_MESSAGE_WITHIN),
                Progress::Partial => None,
                Progress::Whole => Some(grpc::END_FOLLOWS_WITHIN),
                Progress::Followed => break,
            };
            let data = match timeout(stream_after.unwrap_or(UPLOAD_PAUSE), body.frame()).await {
                Ok(_) if started.elapsed() > KEPT_UPLOAD_LIMIT => return Err("the upload is too slow".into()),
                Ok(frame) => frame.transpose()?.and_then(|frame| frame.into_data().ok()),
                Err(_) if stream_after.is_some() => break,
                Err(elapsed) => return Err(elapsed.into()),
            };
            is_whole = data.is_none() || body.is_end_stream();
            let data = data.unwrap_or_default();
            kept.extend_from_slice(&data);
            if kind == Kind::Grpc {
                first.add(&data);
            }
            let more = memory.clone().try_acquire_many_owned(data.len().try_into()?).ok();
            fits = more.is_some() && kept.len() <= limit;
            reserved = reserved.into_iter().chain(more).reduce(|mut all, more| {
                all.merge(more);
                all
            });
        }
        // A buffer that has doubled would take more than was reserved for it.
        let kept = if kept.capacity() > kept.len() + 64 { Bytes::copy_from_slice(&kept) } else { kept.freeze() };
        let rest = (!is_whole).then(|| Arc::new(Rest { unread: Mutex::new(Some(body)), has_broken: false.into() }));
        let longest_pause = if kind == Kind::Grpc { Duration::MAX } else { UPLOAD_PAUSE };
        Ok(Self { kept, rest, longest_pause, _memory: reserved })
    }

    pub fn is_replayable(&self) -> bool {
        self.rest.is_none()
    }

    /// The client has failed to send the rest, which is no fault of a copy's.
    pub fn has_broken(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| rest.has_broken.load(Ordering::Relaxed))
    }

    /// The rest is claimed only when it is first read, so an attempt that cannot connect leaves it for the next.
    pub fn for_attempt(&self) -> Body {
        let Some(rest) = self.rest.clone() else { return full(self.kept.clone()) };
        let longest_pause = self.longest_pause;
        let next = move |body: Option<Incoming>| async move {
            let mut body = body?;
            let frame = match timeout(longest_pause, body.frame()).await {
                Ok(frame) => frame?.map_err(BoxError::from),
                Err(elapsed) => Err(elapsed.into()),
            };
            Some((frame, Some(body)))
        };
        let watched = rest.clone();
        let rest =
            stream::once(async move { rest.unread.lock().take() }).flat_map(move |body| stream::unfold(body, next));
        let rest = rest.inspect_err(move |_| watched.has_broken.store(true, Ordering::Relaxed));
        let kept = Some(self.kept.clone()).filter(|kept| !kept.is_empty()).map(|kept| Ok(Frame::data(kept)));
        StreamBody::new(stream::iter(kept).chain(rest)).boxed_unsync()
    }
}
