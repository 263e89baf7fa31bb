//! A copy's response on its way to the client.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::{
    body::BoxError,
    connections::Lease,
    grpc::{self, FirstMessage, Progress},
    headers::{self, Kind},
    upstream::InFlight,
};

const MAX_GATHERED_BYTES: usize = 64 << 10;
/// Longer than the probes need to notice that a copy has died.
const LINGER: Duration = Duration::from_secs(1);

/// Passes a response on as it arrives, and ends it with an error if its copy falls silent.
pub struct Guarded {
    gathered: VecDeque<Frame<Bytes>>,
    /// Nothing once it has all been read.
    rest: Option<Incoming>,
    lease: Option<Lease>,
    in_flight: Arc<InFlight>,
    silence_limit: Duration,
    /// Starts anew after each frame, which is a sign of life whatever the probes say.
    silence: Option<BoxFuture<'static, BoxError>>,
    cut_streams: Arc<AtomicU64>,
}

impl Guarded {
    pub fn new(
        body: Incoming,
        lease: Option<Lease>,
        in_flight: Arc<InFlight>,
        silence_limit: Duration,
        cut_streams: Arc<AtomicU64>,
    ) -> Self {
        let (gathered, rest) = (VecDeque::new(), Some(body));
        let mut guarded = Self { gathered, rest, lease, in_flight, silence_limit, silence: None, cut_streams };
        guarded.note_progress(false);
        guarded
    }

    fn note_progress(&mut self, has_ended: bool) {
        if self.rest.take_if(|rest| has_ended || rest.is_end_stream()).is_some()
            && let Some(lease) = self.lease.take()
        {
            self.in_flight.upstream.connections.give_back(lease);
        }
    }

    /// Reads ahead before the client gets anything, so that a copy which dies between the head and the end of a short
    /// answer does not fail the request. Serve sends most answers as one chunk, so a second chunk marks a stream.
    pub async fn gather(&mut self, kind: Kind, head: &HeaderMap) -> Result<(), BoxError> {
        let (mut bytes, mut first, is_stream) = (0, FirstMessage::default(), headers::is_stream(head));
        while let Some(rest) = self.rest.as_mut().filter(|_| bytes <= MAX_GATHERED_BYTES) {
            let linger = match (kind, first.progress(), self.gathered.len()) {
                (Kind::Grpc, Progress::Followed, _) => break,
                (Kind::Grpc, Progress::Whole, _) => grpc::END_FOLLOWS_WITHIN,
                (Kind::Grpc, ..) => LINGER,
                (.., 1..) if is_stream => break,
                (.., 2..) if rest.size_hint().exact().is_none() => break,
                _ => LINGER,
            };
            match timeout(linger, rest.frame()).await {
                Ok(frame) => {
                    let frame = frame.transpose()?;
                    for data in frame.iter().filter_map(Frame::data_ref) {
                        bytes += data.len();
                        if kind == Kind::Grpc {
                            first.add(data);
                        }
                    }
                    self.note_progress(frame.is_none());
                    self.gathered.extend(frame);
                }
                Err(_) if self.in_flight.upstream.health().is_bad() => {}
                Err(_) => break,
            }
        }
        Ok(())
    }

    fn poll_rest(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let Poll::Ready(frame) = Pin::new(rest).poll_frame(context) else {
            let watch = || self.in_flight.upstream.clone().fallen_silent(self.silence_limit).boxed();
            return self.silence.get_or_insert_with(watch).poll_unpin(context).map(|error| Some(Err(error)));
        };
        self.silence = None;
        if !matches!(frame, Some(Err(_))) {
            self.note_progress(frame.is_none());
        }
        Poll::Ready(frame).map_err(BoxError::from)
    }
}

impl Body for Guarded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = match self.gathered.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => ready!(self.poll_rest(context)),
        };
        match &frame {
            Some(Ok(frame)) if frame.trailers_ref().is_some_and(grpc::is_server_error) => {
                self.in_flight.upstream.outcomes.lock().note_grpc_error();
            }
            Some(Err(cause)) => {
                tracing::debug!(address = %self.in_flight.upstream.place.address, %cause, "a response was cut");
                self.cut_streams.fetch_add(1, Ordering::Relaxed);
                self.rest = None;
            }
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.gathered.is_empty() && self.rest.is_none()
    }
}
