//! A copy's response body on its way to the client.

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
use rayfleet_probe::{Health, Stream};

use super::{Attempt, Finding, InFlightGuard, Upstream, pending_finding::PendingFinding, unread::Unread};
use crate::memory::{Purpose, Reservation};
use crate::message::{
    BoxError, Outcome, Remainder, RequestKind,
    grpc::{self, FirstMessage, Progress},
    headers, timeout_unless_ready,
};

/// So much of a response is read ahead even when its service has had its share of the memory.
pub(super) const SHORT_RESPONSE_BYTES: usize = 64 << 10;
/// A pause this long ends the reading ahead. It is longer than the probes need to notice that a copy has died.
const READ_AHEAD_TIMEOUT: Duration = Duration::from_secs(1);

/// Passes a response on as it arrives, and ends it with an error if its copy falls silent.
pub struct ResponseBody {
    buffered: VecDeque<Frame<Bytes>>,
    /// For what `buffered` has beyond [`SHORT_RESPONSE_BYTES`].
    memory: Reservation,
    /// The part of the request that may still be on its way.
    upload: Option<Arc<Remainder>>,
    /// `None` once the whole body has been read.
    unread: Option<Unread>,
    /// Dropped before `guard`, so that a report sees either the request or its finding.
    finding: PendingFinding,
    guard: InFlightGuard,
    silence_limit: Duration,
    /// Restarts after a frame from a copy that is unreachable, since that is a sign of life whatever the probes say.
    silence: Option<BoxFuture<'static, BoxError>>,
    cut_streams: Option<Arc<AtomicU64>>,
}

impl ResponseBody {
    pub(super) fn new(body: Unread, finding: PendingFinding, attempt: Attempt) -> Self {
        let Attempt {
            request,
            guard,
            silence_limit,
            cut_streams,
            memory,
            ..
        } = attempt;
        Self {
            buffered: VecDeque::new(),
            memory,
            upload: request.body.remainder().cloned(),
            unread: Some(body),
            finding,
            guard,
            silence_limit,
            silence: None,
            cut_streams: Some(cut_streams),
        }
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        self.guard.upstream()
    }

    pub fn finding(&mut self) -> &mut PendingFinding {
        &mut self.finding
    }

    /// For a reader that finds the response to be incomplete.
    pub fn record_break(&mut self) {
        if !self.upload.as_ref().is_some_and(|upload| upload.has_failed()) {
            self.finding.set(Finding::Break);
        }
    }

    /// For a reader that may hide a cut from the client.
    pub fn leave_cut_uncounted(&mut self) {
        self.cut_streams = None;
    }

    /// For a WebSocket, which stays in flight after its response: its stream, and the first bytes from the copy.
    pub fn into_upgraded(self) -> Option<(InFlightGuard, Stream, Bytes)> {
        let Unread::Http1(connection) = self.unread? else {
            return None;
        };
        let (stream, first) = connection.sender.into_upgraded();
        Some((self.guard, stream, first))
    }

    /// An error that is kept while another copy is tried must not count as a request on this one.
    pub(super) fn release_if_read(&mut self) {
        if self.unread.is_none() {
            self.guard.release();
        }
    }

    /// The first part that has been read ahead.
    pub(super) fn start(&self) -> &[u8] {
        self.buffered.front().and_then(Frame::data_ref).map_or(&[], |data| data)
    }

    /// The trailers, if they have been read ahead.
    pub(super) fn trailers(&self) -> Option<&HeaderMap> {
        self.buffered.back()?.trailers_ref()
    }

    /// Gives the connection back to the pool once the whole body has been read.
    pub(super) fn finish_if_read(&mut self, has_ended: bool) {
        let finished = self.unread.take_if(|unread| has_ended || unread.is_end_stream());
        if let Some(Unread::Http1(connection)) = finished {
            self.guard.upstream().pool.put_back(connection);
        }
    }

    /// Reads before the client gets anything, so that a copy which dies between the head and the end of a
    /// response does not fail the request. Serve sends most responses as one chunk, so a second chunk marks a stream.
    pub(super) async fn read_ahead(
        &mut self,
        kind: RequestKind,
        head: &HeaderMap,
        max_bytes: usize,
    ) -> Result<(), BoxError> {
        let is_stream = headers::is_stream(head);
        let mut first_message = FirstMessage::default();
        let (mut bytes, mut chunks) = (0_usize, 0);
        while bytes <= max_bytes
            && self
                .memory
                .grow_to(bytes.saturating_sub(SHORT_RESPONSE_BYTES), Purpose::Upload)
            && let Some(unread) = &mut self.unread
        {
            let longest_pause = if kind == RequestKind::Grpc {
                match first_message.progress() {
                    Progress::NotStarted | Progress::Partial => READ_AHEAD_TIMEOUT,
                    Progress::Complete => grpc::UNARY_END_TIMEOUT,
                    Progress::Streaming => break,
                }
            } else {
                let is_chunked = unread.size_hint().exact().is_none();
                if (is_stream && chunks >= 1) || (is_chunked && chunks >= 2) {
                    break;
                }
                READ_AHEAD_TIMEOUT
            };
            let begins_chunk = !unread.is_within_chunk();
            let frame = match timeout_unless_ready(longest_pause, unread.frame()).await {
                Ok(frame) => frame.transpose().inspect_err(|_| self.record_break())?,
                // While the client has nothing, a hedge can still replace this response.
                Err(_) if self.guard.upstream().health().is_unhealthy() => continue,
                Err(_) => break,
            };
            if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
                bytes += data.len();
                chunks += usize::from(begins_chunk);
                if kind == RequestKind::Grpc {
                    first_message.add(data);
                }
            }
            self.finish_if_read(frame.is_none());
            self.buffered.extend(frame);
        }
        Ok(())
    }

    fn poll_unread(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(unread) = &mut self.unread else {
            return Poll::Ready(None);
        };
        let Poll::Ready(frame) = Pin::new(unread).poll_frame(context) else {
            let until_silent = || self.guard.upstream().clone().until_silent(self.silence_limit).boxed();
            return self
                .silence
                .get_or_insert_with(until_silent)
                .poll_unpin(context)
                .map(|error| Some(Err(error)));
        };
        if self.silence.is_some() && self.guard.upstream().health() == Health::Unreachable {
            self.silence = None;
        }
        if let Some(Ok(frame)) = &frame
            && let Some(outcome) = frame.trailers_ref().and_then(Outcome::of_grpc)
        {
            match outcome {
                Outcome::ServerError => self.finding.set(Finding::Error),
                Outcome::ReplicaDied => self.record_break(),
                _ => {}
            }
        }
        if !matches!(frame, Some(Err(_))) {
            self.finish_if_read(frame.is_none());
        }
        Poll::Ready(frame)
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = match self.buffered.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => {
                // A stream may go on for minutes, and needs the buffer no more.
                self.buffered.shrink_to_fit();
                self.memory.release();
                ready!(self.poll_unread(context))
            }
        };
        if let Some(Err(cause)) = &frame {
            tracing::debug!(address = %self.guard.upstream().addresses.http, %cause, "a response was cut");
            if let Some(count) = &self.cut_streams {
                count.fetch_add(1, Ordering::Relaxed);
            }
            self.record_break();
            self.unread = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.unread.is_none()
    }
}
