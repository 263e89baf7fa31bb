//! TCP listeners with a limit on open connections.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::{HeaderValue, Response, StatusCode, Uri, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

/// The delay after a failed accept. While the process is out of file descriptors, a retry would fail at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_HTTP_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 8 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINGER_BYTES: u64 = 64 << 10;
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    // `[::]` means every address, so a node without IPv6 falls back to `0.0.0.0`.
    let fallback = address
        .ip()
        .is_unspecified()
        .then(|| SocketAddr::from(([0; 4], address.port())));
    let addresses: Vec<_> = [address].into_iter().chain(fallback).collect();
    TcpListener::bind(&addresses[..])
        .await
        .with_context(|| format!("listening on {address}"))
}

/// Waits for a permit, and then for a connection. `None` if the semaphore has been closed.
pub async fn next(
    listener: &TcpListener,
    permits: Arc<Semaphore>,
) -> Option<(TcpStream, SocketAddr, OwnedSemaphorePermit)> {
    let permit = permits.acquire_owned().await.ok()?;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return Some((stream, (peer.ip().to_canonical(), peer.port()).into(), permit)),
            Err(cause) => tracing::warn!(%cause, "cannot accept"),
        }
        sleep(ACCEPT_RETRY_DELAY).await;
    }
}

/// Accepts connections until the semaphore is closed. Each holds a permit until `on_connection` drops it.
pub async fn accept(
    listener: TcpListener,
    permits: Arc<Semaphore>,
    on_connection: impl Fn(TcpStream, SocketAddr, OwnedSemaphorePermit),
) {
    while let Some((stream, peer, permit)) = next(&listener, permits.clone()).await {
        on_connection(stream, peer, permit);
    }
}

/// Closes a connection whose TLS handshake has failed. In TLS 1.3 a client writes before it hears that its certificate
/// was refused. If the socket had gone by then, the client would see a broken pipe in place of the alert with the cause.
pub async fn close_after_alert(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let linger = async {
        stream.shutdown().await?;
        io::copy(&mut stream.take(MAX_LINGER_BYTES), &mut io::sink()).await
    };
    let _ = timeout(LINGER_TIMEOUT, linger).await;
}

pub fn text(status: StatusCode, text: &str) -> Response<String> {
    let mut response = Response::new(format!("{text}\n"));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// Serves HTTP without TLS, for probes and scrapes, with one request on each connection.
pub async fn serve_plain_http<F>(listener: TcpListener, handler: impl Fn(Uri) -> F + Clone + Send + Sync + 'static)
where
    F: Future<Output = Response<String>> + Send + 'static,
{
    let on_connection = |stream, _, permit| {
        let handler = handler.clone();
        let service = service_fn(move |request| {
            let response = handler(request.uri().clone());
            async { Ok::<_, Infallible>(response.await) }
        });
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .max_buf_size(MAX_HEAD_BYTES);
            let _ = timeout(
                RESPONSE_TIMEOUT,
                builder
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(stream), service),
            )
            .await;
            drop(permit);
        });
    };
    accept(listener, Arc::new(Semaphore::new(MAX_HTTP_CONNECTIONS)), on_connection).await;
}
