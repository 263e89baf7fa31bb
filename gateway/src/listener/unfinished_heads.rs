//! Bounds the memory of requests whose heads have not arrived whole, which `--memory-limit` cannot count.

use std::{
    future::pending,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use rayfleet_startup::strangers::Strangers;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Every connection has a buffer of this size anyway.
const FREE_BYTES: usize = 8 << 10;
/// With the largest heads, these take 64 MiB.
pub const MAX_LARGE_HEADS: usize = 512;

/// The requests of one connection that are being handled.
#[derive(Clone, Default)]
pub struct Handling(Arc<AtomicUsize>);

pub struct HandlingGuard(Handling);

impl Handling {
    pub fn begin(&self) -> HandlingGuard {
        self.0.fetch_add(1, Ordering::Relaxed);
        HandlingGuard(self.clone())
    }
}

impl HandlingGuard {
    pub fn keep_forever(self) {
        self.0.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Drop for HandlingGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A client's connection. It fails when it has sent much that has led to nothing, and too many newer ones have too.
pub struct HeadLimited<S> {
    stream: S,
    handling: Handling,
    /// Read since the gateway last handled a request, or wrote anything.
    unanswered_bytes: usize,
    large_heads: Arc<Strangers>,
    evicted: Option<BoxFuture<'static, ()>>,
}

impl<S> HeadLimited<S> {
    pub fn new(stream: S, handling: Handling, large_heads: Arc<Strangers>) -> Self {
        Self {
            stream,
            handling,
            unanswered_bytes: 0,
            large_heads,
            evicted: None,
        }
    }

    fn reset(&mut self) {
        self.unanswered_bytes = 0;
        self.evicted = None;
    }

    /// For a connection that waits for more bytes.
    fn is_evicted(&mut self, context: &mut Context<'_>) -> bool {
        if self.unanswered_bytes <= FREE_BYTES {
            return false;
        }
        let evicted = self.evicted.get_or_insert_with(|| {
            let place = self.large_heads.arrive();
            async move { place.unless_evicted(pending::<()>()).await.unwrap_or_default() }.boxed()
        });
        let is_evicted = evicted.poll_unpin(context).is_ready();
        if is_evicted {
            self.reset();
        }
        is_evicted
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HeadLimited<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.unanswered_bytes += buffer.filled().len() - before;
        if self.handling.0.load(Ordering::Relaxed) > 0 {
            self.reset();
        }
        if outcome.is_pending() && self.is_evicted(context) {
            return Poll::Ready(Err(io::Error::other("too many large heads are unfinished")));
        }
        outcome
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HeadLimited<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.reset();
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.reset();
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
