//! One `CONNECT` stream, as a byte stream. hyper's own would read a reset as a clean end.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Whether a link has stalled or is draining. A connection on it should then get no further request.
#[derive(Clone, Default)]
pub struct LinkStatus(Arc<AtomicBool>);

impl LinkStatus {
    pub fn is_doubtful(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn set_doubtful(&self, is_doubtful: bool) {
        self.0.store(is_doubtful, Ordering::Relaxed);
    }
}

/// Dropping it before both directions have ended resets it.
pub struct Stream {
    pub link: LinkStatus,
    sender: SendStream<Bytes>,
    receiver: RecvStream,
    unread: Bytes,
}

pub(crate) fn broken(cause: h2::Error) -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, cause)
}

impl Stream {
    pub(crate) fn new(sender: SendStream<Bytes>, receiver: RecvStream, link: LinkStatus) -> Self {
        Self {
            link,
            sender,
            receiver,
            unread: Bytes::new(),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.receiver.poll_data(context)) {
                Some(data) => self.unread = data.map_err(broken)?,
                None => return Poll::Ready(Ok(())),
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        // This fails only if the stream is gone, which the next read reports.
        let _ = self.receiver.flow_control().release_capacity(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.sender.reserve_capacity(bytes.len());
        while self.sender.capacity() == 0 {
            let outcome = ready!(self.sender.poll_capacity(context));
            outcome.ok_or(ErrorKind::BrokenPipe)?.map_err(broken)?;
        }
        let count = self.sender.capacity().min(bytes.len());
        let data = Bytes::copy_from_slice(&bytes[..count]);
        Poll::Ready(self.sender.send_data(data, false).map(|()| count).map_err(broken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.sender.send_data(Bytes::new(), true).map_err(broken))
    }
}
