//! Clients' connections.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rayfleet_startup::listen;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    body::BoxError,
    connections::{self, STREAM_WINDOW},
    proxy::Proxy,
};

const MAX_CONNECTIONS: usize = 50_000;
const MAX_STREAMS: u32 = 256;
/// An HTTP/1.1 connection's buffer is as large.
pub const MAX_HEAD_BYTES: u32 = 128 << 10;
/// Also ends idle connections. It is above the 60 s after which common load balancers drop theirs.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
/// For a client that takes nothing of its response, or does not answer a ping.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);
/// On termination, a client that has only just connected has this long to send its request.
const GRACE: Duration = Duration::from_secs(1);
const HTTP2_START: &[u8] = b"PRI ";

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<TlsAcceptor>,
}

/// One connection. It counts as open for as long as this is held, which a WebSocket's tunnel does too.
pub struct Client {
    pub address: IpAddr,
    pub is_tls: bool,
    requests: AtomicU64,
    _slot: OwnedSemaphorePermit,
    _open: TaskTrackerToken,
}

/// Serves until `stop`, then lets the requests in flight finish.
pub async fn serve(listeners: Vec<Listener>, proxy: Arc<Proxy>, stop: impl Future<Output = ()>) {
    let (slots, open, closing) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS)), TaskTracker::new(), CancellationToken::new());
    let accept = async |Listener { socket, tls }| {
        let attend = |stream, peer: SocketAddr, slot| {
            let (address, is_tls, requests) = (peer.ip(), tls.is_some(), AtomicU64::new(0));
            let client = Arc::new(Client { address, is_tls, requests, _slot: slot, _open: open.token() });
            let (session, tls) =
                (Session { proxy: proxy.clone(), client, closing: closing.child_token() }, tls.clone());
            tokio::spawn(async move {
                if let Err(cause) = session.run(stream, tls).await {
                    tracing::debug!(%peer, %cause, "a connection ended early");
                }
            });
        };
        listen::accept(socket, slots.clone(), attend).await;
    };
    let tidy = async {
        loop {
            sleep(connections::MAX_AGE).await;
            proxy.table.tidy();
        }
    };
    let leave = async {
        stop.await;
        proxy.is_leaving.store(true, Ordering::Relaxed);
        sleep(proxy.settings.shutdown_delay).await;
    };
    tokio::select! {
        _ = join_all(listeners.into_iter().map(&accept)) => {}
        () = leave => {}
        () = tidy => {}
    }
    closing.cancel();
    open.close();
    if timeout(proxy.settings.shutdown_limit, open.wait()).await.is_err() {
        tracing::warn!(connections = open.len(), "cutting what is still in flight after --shutdown-limit");
    }
}

struct Session {
    proxy: Arc<Proxy>,
    client: Arc<Client>,
    closing: CancellationToken,
}

impl Session {
    async fn run(self, stream: TcpStream, tls: Option<TlsAcceptor>) -> Result<(), BoxError> {
        stream.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
        // Each way is boxed, so that a connection takes only the memory of its own.
        let Some(tls) = tls else {
            let is_http2 = self.at_start(starts_http2(&stream)).await?;
            return self.speak(stream, is_http2).await;
        };
        Box::pin(async move {
            let stream = self.at_start(tls.accept(stream)).await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            self.speak(stream, is_http2).await
        })
        .await
    }

    async fn at_start<T>(&self, step: impl Future<Output = io::Result<T>>) -> Result<T, BoxError> {
        let grace = async {
            self.closing.cancelled().await;
            sleep(GRACE).await;
        };
        tokio::select! {
            outcome = timeout(HEAD_TIMEOUT, step) => Ok(outcome??),
            () = grace => Err("the gateway is stopping".into()),
        }
    }

    async fn speak<S>(self, stream: S, is_http2: bool) -> Result<(), BoxError>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let Self { proxy, client, closing } = self;
        let asking = client.clone();
        let service = service_fn(move |request| {
            let (proxy, client) = (proxy.clone(), asking.clone());
            client.requests.fetch_add(1, Ordering::Relaxed);
            Box::pin(async move { Ok::<_, Infallible>(proxy.answer(request, client).await) })
        });
        let requests = || client.requests.load(Ordering::Relaxed);
        let is_closing = async {
            closing.cancelled().await;
            sleep(if requests() == 0 { GRACE } else { Duration::ZERO }).await;
        };
        if !is_http2 {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
            builder.max_header_size(MAX_HEAD_BYTES as usize).max_buf_size(MAX_HEAD_BYTES as usize);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
            tokio::select! {
                biased;
                outcome = &mut connection => return Ok(outcome?),
                () = is_closing => connection.as_mut().graceful_shutdown(),
            }
            return Ok(connection.await?);
        }

        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(STALL_TIMEOUT / 2).keep_alive_timeout(STALL_TIMEOUT / 2);
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(16 * STREAM_WINDOW);
        builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES);
        let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
        let goes_idle = async {
            let mut before = None;
            while before.replace(requests()) != Some(requests()) {
                sleep(HEAD_TIMEOUT).await;
            }
        };
        tokio::select! {
            outcome = &mut connection => return Ok(outcome?),
            () = goes_idle => {}
            () = is_closing => {}
        }
        // One that has not finished its preface would never hear of a graceful end.
        if requests() == 0 {
            return Ok(());
        }
        connection.as_mut().graceful_shutdown();
        Ok(connection.await?)
    }
}

async fn starts_http2(stream: &TcpStream) -> io::Result<bool> {
    let mut start = [0; HTTP2_START.len()];
    loop {
        let length = stream.peek(&mut start).await?;
        if length == 0 || length == start.len() || !HTTP2_START.starts_with(&start[..length]) {
            return Ok(start == HTTP2_START);
        }
        sleep(PAUSE).await;
    }
}
