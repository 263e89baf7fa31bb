//! Request bodies that can be sent again.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

pub const MAX_REPLAY_BYTES: usize = 8 << 20;
/// The longest pause in a client's upload.
const UPLOAD_PAUSE: Duration = Duration::from_secs(60);

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

pub struct RequestBody {
    kept: Bytes,
    /// What follows `kept`, if the body was too large to keep whole. It can be read once.
    rest: Option<Arc<Mutex<Option<Incoming>>>>,
    _memory: Option<OwnedSemaphorePermit>,
}

async fn next_frame(body: &mut Incoming) -> Option<Result<Frame<Bytes>, BoxError>> {
    match timeout(UPLOAD_PAUSE, body.frame()).await {
        Ok(frame) => Some(frame?.map_err(BoxError::from)),
        Err(elapsed) => Some(Err(elapsed.into())),
    }
}

impl RequestBody {
    /// Keeps as much as its own limit and the shared `memory`, counted in bytes, allow.
    pub async fn read(mut body: Incoming, memory: &Arc<Semaphore>) -> Result<Self, BoxError> {
        let mut kept = BytesMut::new();
        let mut reserved: Option<OwnedSemaphorePermit> = None;
        let mut fits = body.size_hint().lower() <= MAX_REPLAY_BYTES as u64;
        while fits {
            let Some(frame) = next_frame(&mut body).await else {
                return Ok(Self { kept: kept.freeze(), rest: None, _memory: reserved });
            };
            let Ok(data) = frame?.into_data() else { continue };
            kept.extend_from_slice(&data);
            let more = memory.clone().try_acquire_many_owned(data.len().try_into()?).ok();
            fits = more.is_some() && kept.len() <= MAX_REPLAY_BYTES;
            reserved = reserved.into_iter().chain(more).reduce(|mut all, more| {
                all.merge(more);
                all
            });
        }
        Ok(Self { kept: kept.freeze(), rest: Some(Arc::new(Mutex::new(Some(body)))), _memory: reserved })
    }

    pub fn is_replayable(&self) -> bool {
        self.rest.is_none()
    }

    /// The rest is claimed only when it is first read, so an attempt that cannot connect leaves it for the next.
    pub fn for_attempt(&self) -> Body {
        let Some(rest) = self.rest.clone() else { return full(self.kept.clone()) };
        let rest = stream::once(async move { rest.lock().take() }).flat_map(|body| {
            stream::unfold(body, async |body| {
                let mut body = body?;
                Some((next_frame(&mut body).await?, Some(body)))
            })
        });
        StreamBody::new(BodyStream::new(full(self.kept.clone())).chain(rest)).boxed_unsync()
    }
}
