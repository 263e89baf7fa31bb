//! A copy's response on its way to the client.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::{body::BoxError, upstream::Upstream};

const MAX_GATHERED_BYTES: usize = 64 << 10;
/// Longer than the probes need to notice that a copy has died.
const LINGER: Duration = Duration::from_secs(1);

/// Passes a response on as it arrives, and ends it with an error if its copy falls silent.
pub struct Guarded {
    gathered: VecDeque<Frame<Bytes>>,
    /// Nothing once it has all been read.
    rest: Option<Incoming>,
    upstream: Arc<Upstream>,
    silence_limit: Duration,
    /// Starts anew after each frame, which is a sign of life whatever the probes say.
    silence: Option<BoxFuture<'static, BoxError>>,
}

impl Guarded {
    pub fn new(body: Incoming, upstream: Arc<Upstream>, silence_limit: Duration) -> Self {
        let rest = Some(body).filter(|body| !body.is_end_stream());
        Self { gathered: VecDeque::new(), rest, upstream, silence_limit, silence: None }
    }

    /// Reads ahead before the client gets anything, so that a copy which dies between the head and the end of a short
    /// answer does not fail the request. Serve sends most answers as one chunk, so a second chunk marks a stream.
    pub async fn gather(&mut self) -> Result<(), BoxError> {
        let mut bytes = 0;
        while let Some(rest) = &mut self.rest {
            if bytes > MAX_GATHERED_BYTES || (self.gathered.len() > 1 && rest.size_hint().exact().is_none()) {
                break;
            }
            match timeout(LINGER, rest.frame()).await {
                Ok(Some(frame)) => {
                    let frame = frame?;
                    bytes += frame.data_ref().map_or(0, Bytes::len);
                    self.gathered.push_back(frame);
                }
                Ok(None) => self.rest = None,
                Err(_) if self.upstream.health().is_bad() => {}
                Err(_) => break,
            }
        }
        Ok(())
    }
}

impl Body for Guarded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { gathered, rest, upstream, silence_limit, silence } = self.get_mut();
        let Some(rest) = rest.as_mut().filter(|_| gathered.is_empty()) else {
            return Poll::Ready(gathered.pop_front().map(Ok));
        };
        match Pin::new(rest).poll_frame(context) {
            Poll::Pending => {
                let silence = silence.get_or_insert_with(|| upstream.clone().fallen_silent(*silence_limit).boxed());
                silence.poll_unpin(context).map(|error| Some(Err(error)))
            }
            ready => {
                *silence = None;
                ready.map_err(BoxError::from)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.gathered.is_empty() && self.rest.is_none()
    }
}
