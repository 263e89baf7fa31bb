//! One connection, which carries one request at a time.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

use crate::{
    Error, Request,
    body::Framing,
    head::{Head, Section},
};

const MIN_READ_BYTES: usize = 1 << 10;
const MAX_READ_BYTES: usize = 256 << 10;

/// After [`Self::send`], the connection is itself the response's body.
pub struct Connection<S> {
    stream: S,
    unread: BytesMut,
    /// It follows what the last reads have brought.
    read_bytes: usize,
    /// A server may answer before it has the whole request, so writing goes on while the response is read.
    request: Option<Request>,
    has_written: bool,
    has_write_failed: bool,
    framing: Framing,
    keeps_alive: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            unread: BytesMut::new(),
            read_bytes: MIN_READ_BYTES,
            request: None,
            has_written: false,
            has_write_failed: false,
            framing: Framing::Ended,
            keeps_alive: true,
        }
    }

    /// Whether the last request has been written whole, and nothing but its whole response has come.
    pub fn is_reusable(&self) -> bool {
        self.keeps_alive
            && self.is_end_stream()
            && self.unread.is_empty()
            && self.request.is_none()
            && !self.has_write_failed
    }

    /// Whether the next frame goes on with the chunk of the last.
    pub fn is_within_chunk(&self) -> bool {
        matches!(self.framing, Framing::ChunkData(_))
    }

    /// After a 101 response: the stream, and what has been read of the new protocol.
    pub fn into_upgraded(self) -> (S, Bytes) {
        (self.stream, self.unread.freeze())
    }

    /// Returns the head of the final response.
    pub async fn send(&mut self, request: Request) -> Result<Response<()>, Error> {
        if !self.is_reusable() {
            return Err(Error::NotSent);
        }
        let is_head_request = request.is_head_request;
        self.request = Some(request);
        self.has_written = false;
        self.keeps_alive = false;
        let mut section = Section::default();
        let head = poll_fn(|context| self.poll_head(context, &mut section, is_head_request)).await?;
        self.framing = head.framing;
        self.keeps_alive = head.keeps_alive;
        self.release_buffer();
        Ok(head.response)
    }

    fn poll_head(
        &mut self,
        context: &mut Context<'_>,
        section: &mut Section,
        is_head_request: bool,
    ) -> Poll<Result<Head, Error>> {
        if !self.has_written {
            // Whatever comes before the request, such as a 408 or the end, shows that the server has given up on us.
            if self.poll_read(context).is_ready() {
                return Poll::Ready(Err(Error::NotSent));
            }
            self.write_what_fits(context)?;
            return Poll::Pending;
        }
        self.write_what_fits(context)?;
        loop {
            while let Some(section) = section.take(&mut self.unread)? {
                if let Some(head) = Head::parse(&section, is_head_request)? {
                    return Poll::Ready(Ok(head));
                }
            }
            if ready!(self.poll_read(context))? == 0 {
                return Poll::Ready(Err(Error::Incomplete));
            }
        }
    }

    fn write_what_fits(&mut self, context: &mut Context<'_>) -> Result<(), Error> {
        let Poll::Ready(outcome) = self.poll_write(context) else {
            return Ok(());
        };
        self.request = None;
        self.has_write_failed |= outcome.is_err();
        match outcome {
            Err(Error::Io(_)) if !self.has_written => Err(Error::NotSent),
            // The server may have answered, and closed without reading it all. If not, reading fails too.
            Err(Error::Io(_)) => Ok(()),
            other => other,
        }
    }

    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(request) = &mut self.request else {
            return Poll::Ready(Ok(()));
        };
        loop {
            while !request.unwritten.is_empty() {
                let count = ready!(Pin::new(&mut self.stream).poll_write(context, &request.unwritten))?;
                if count == 0 {
                    return Poll::Ready(Err(Error::Io(ErrorKind::WriteZero.into())));
                }
                self.has_written = true;
                request.unwritten.advance(count);
            }
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            if !ready!(request.poll_refill(context))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Returns how many bytes it has added to `unread`.
    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.release_buffer();
        self.unread.reserve(self.read_bytes);
        let outcome = poll_read_buf(Pin::new(&mut self.stream), context, &mut self.unread);
        match outcome {
            Poll::Ready(Ok(count)) if count >= self.read_bytes => {
                self.read_bytes = (self.read_bytes * 8).min(MAX_READ_BYTES);
            }
            Poll::Ready(Ok(count)) => self.read_bytes = (count * 2).clamp(MIN_READ_BYTES, self.read_bytes),
            _ => self.release_buffer(),
        }
        outcome
    }

    fn release_buffer(&mut self) {
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Body for Connection<S> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = &mut *self;
        this.write_what_fits(context)?;
        loop {
            let frame = this.framing.next_frame(&mut this.unread)?;
            if frame.is_some() || this.is_end_stream() {
                this.release_buffer();
                return Poll::Ready(frame.map(Ok));
            }
            if ready!(this.poll_read(context))? == 0 {
                if !matches!(this.framing, Framing::UntilClose) {
                    return Poll::Ready(Some(Err(Error::Incomplete)));
                }
                this.framing = Framing::Ended;
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.framing, Framing::Ended)
    }

    fn size_hint(&self) -> SizeHint {
        match self.framing {
            Framing::Counted(left) => SizeHint::with_exact(left),
            Framing::Ended => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }
}
