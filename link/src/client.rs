//! The gateway's end of a link.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    sync::Weak,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use http::{Request, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    CONNECTION_WINDOW, LinkSet, LinkStatus, MAX_HEADER_BYTES, MAX_STREAMS, STREAM_WINDOW, Session, Stream, Target,
    link_set::LinkId,
    ping::{Answer, keep_pinging},
    stream::broken,
};

#[derive(Clone)]
pub struct Link {
    sender: SendRequest<Bytes>,
    pub(crate) status: LinkStatus,
}

impl Link {
    /// Fails with `ConnectionRefused` if the ingress has nothing that takes the connection, and with `TimedOut` if what
    /// it has does not answer.
    pub async fn open(&self, target: &Target) -> io::Result<Stream> {
        let request = Request::connect(target.to_string()).body(());
        let request = request.map_err(|cause| io::Error::new(ErrorKind::InvalidInput, cause))?;
        let (response, sender) = self.sender.clone().send_request(request, false).map_err(refused)?;
        let response = response.await.map_err(refused)?;
        match response.status() {
            StatusCode::OK => Ok(Stream::new(sender, response.into_body(), self.status.clone())),
            StatusCode::GATEWAY_TIMEOUT => Err(ErrorKind::TimedOut.into()),
            _ => Err(ErrorKind::ConnectionRefused.into()),
        }
    }

    /// Whether the ingress has said that it takes no more streams.
    fn is_draining(&mut self) -> bool {
        let ready = self.sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(ready, Poll::Ready(Err(_)))
    }
}

/// The end of one link says nothing about the streams on the others.
fn refused(cause: h2::Error) -> io::Error {
    io::Error::new(ErrorKind::ConnectionRefused, cause)
}

/// Puts the link into `set` once it has answered a ping. It runs until the ingress closes it, or until the set has been
/// dropped and the last stream has ended.
pub(crate) async fn run<S>(session: Session<S>, set: Weak<LinkSet>, id: LinkId) -> io::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let handshake = Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .enable_push(false)
        // A failover cancels thousands of streams at once, which h2 would take for an attack.
        .max_concurrent_reset_streams(MAX_STREAMS as usize)
        .max_local_error_reset_streams(None)
        .handshake(session.stream);
    let (sender, mut connection) = handshake.await.map_err(broken)?;
    let pings = connection.ping_pong();

    let link = Link {
        sender,
        status: LinkStatus::default(),
    };
    let mut unlisted = Some(link.clone());
    let report = |answer: Answer| {
        let link = unlisted.take();
        if let Some(set) = set.upgrade() {
            set.record_ping(id, link, answer);
        }
    };
    // h2 closes the connection only when no handle is left, so this one goes with the set.
    let mut watched = Some(link);
    let driven = poll_fn(|context| {
        if set.strong_count() == 0 {
            watched = None;
        }
        let outcome = Pin::new(&mut connection).poll(context);
        if outcome.is_pending() && watched.as_mut().is_some_and(Link::is_draining) {
            watched = None;
            if let Some(set) = set.upgrade() {
                set.mark_draining(id);
            }
        }
        outcome
    });
    tokio::select! {
        biased;
        outcome = driven => outcome.map_err(broken),
        Err(cause) = keep_pinging(pings, report) => Err(cause),
        cause = session.revoked => Err(cause),
    }
}
