//! The ingress's end of a link.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use bytes::Bytes;
use h2::{
    RecvStream,
    server::{Builder, SendResponse},
};
use http::{Method, Request, Response, StatusCode};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink, split},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    CONNECTION_WINDOW, LinkStatus, MAX_HEADER_BYTES, MAX_STREAMS, STREAM_WINDOW, Session, Stream, Target,
    ping::{Answer, keep_pinging},
    stream::broken,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkState {
    Answering,
    /// A ping is overdue.
    Stalled,
}

pub struct IngressLink<C> {
    /// Opens the connection that a stream asks for.
    pub connect: C,
    /// Once this is cancelled, the link takes no new stream, and ends with its last one.
    pub drain: CancellationToken,
}

impl<C, F, T> IngressLink<C>
where
    C: Fn(Target) -> F,
    F: Future<Output = io::Result<T>> + Send + 'static,
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    /// `report` gets the link's state after each ping.
    pub async fn serve<S>(self, session: Session<S>, mut report: impl FnMut(LinkState)) -> io::Result<()>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let handshake = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            // A failover cancels thousands of streams at once, which h2 would take for an attack.
            .max_concurrent_reset_streams(MAX_STREAMS as usize)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .handshake(session.stream);
        let mut connection = timeout(HANDSHAKE_TIMEOUT, handshake).await?.map_err(broken)?;
        let pinging = keep_pinging(connection.ping_pong(), |answer| match answer {
            Answer::RoundTrip(_) => report(LinkState::Answering),
            Answer::Overdue => report(LinkState::Stalled),
        });
        let accepting = async {
            let mut is_draining = false;
            let mut outdated = session.outdated;
            loop {
                tokio::select! {
                    next = connection.accept() => match next {
                        Some(Ok((request, response))) => self.accept(request, response),
                        Some(Err(cause)) => return Err(broken(cause)),
                        None => return Ok(()),
                    },
                    _ = self.drain.run_until_cancelled(&mut outdated), if !is_draining => {
                        is_draining = true;
                        connection.graceful_shutdown();
                    }
                }
            }
        };
        tokio::select! {
            biased;
            outcome = accepting => outcome,
            Err(cause) = pinging => Err(cause),
            cause = session.revoked => Err(cause),
        }
    }

    fn accept(&self, request: Request<RecvStream>, mut response: SendResponse<Bytes>) {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        match authority.parse() {
            Ok(target) if request.method() == Method::CONNECT => {
                tokio::spawn(relay((self.connect)(target), request.into_body(), response));
            }
            _ => refuse(&mut response, StatusCode::BAD_REQUEST),
        }
    }
}

fn refuse(response: &mut SendResponse<Bytes>, status: StatusCode) {
    let mut refusal = Response::new(());
    *refusal.status_mut() = status;
    let _ = response.send_response(refusal, true);
}

/// Answers only once the pod has taken the connection, so the gateway knows that a refused request was never sent.
async fn relay<T: AsyncRead + AsyncWrite + Unpin>(
    connecting: impl Future<Output = io::Result<T>>,
    receiver: RecvStream,
    mut response: SendResponse<Bytes>,
) {
    let pod = match connecting.await {
        Ok(pod) => pod,
        Err(cause) if cause.kind() == ErrorKind::TimedOut => return refuse(&mut response, StatusCode::GATEWAY_TIMEOUT),
        Err(_) => return refuse(&mut response, StatusCode::SERVICE_UNAVAILABLE),
    };
    if let Ok(sender) = response.send_response(Response::new(()), false) {
        let _ = splice(Stream::new(sender, receiver, LinkStatus::default()), pod).await;
    }
}

async fn splice(gateway: Stream, pod: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let (mut from_gateway, mut to_gateway) = split(gateway);
    let (mut from_pod, mut to_pod) = split(pod);
    let upload = async {
        match copy(&mut from_gateway, &mut to_pod).await {
            Ok(_) => drop(to_pod.shutdown().await),
            Err(cause) if cause.get_ref().is_some_and(|it| it.is::<h2::Error>()) => return Err(cause),
            // The pod may have answered without reading it all. A reset would discard that answer on its way.
            Err(_) => drop(copy(&mut from_gateway, &mut sink()).await?),
        }
        Ok(())
    };
    let download = async {
        copy(&mut from_pod, &mut to_gateway).await?;
        to_gateway.shutdown().await
    };
    tokio::try_join!(upload, download).map(drop)
}
