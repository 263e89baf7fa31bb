//! Accepting connections, within a bound.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::{HeaderValue, Response, StatusCode, Uri, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

/// Accepting fails while the process has no file descriptor left, and would fail again at once.
const PAUSE: Duration = Duration::from_millis(100);
const MAX_PLAIN_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 8 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    // `[::]` stands for every address, also on a node without IPv6.
    let fallback = address.ip().is_unspecified().then(|| SocketAddr::from(([0; 4], address.port())));
    let addresses: Vec<_> = [address].into_iter().chain(fallback).collect();
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("listening on {address}"))
}

/// Waits for one of the `slots`, and then for a connection. Nothing if they have been closed.
pub async fn next(
    listener: &TcpListener,
    slots: Arc<Semaphore>,
) -> Option<(TcpStream, SocketAddr, OwnedSemaphorePermit)> {
    let slot = slots.acquire_owned().await.ok()?;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return Some((stream, (peer.ip().to_canonical(), peer.port()).into(), slot)),
            Err(cause) => tracing::warn!(%cause, "cannot accept"),
        }
        sleep(PAUSE).await;
    }
}

/// Each connection takes one of the `slots`, until `attend` drops it.
pub async fn accept(
    listener: TcpListener,
    slots: Arc<Semaphore>,
    attend: impl Fn(TcpStream, SocketAddr, OwnedSemaphorePermit),
) {
    while let Some((stream, peer, slot)) = next(&listener, slots.clone()).await {
        attend(stream, peer, slot);
    }
}

pub fn text(status: StatusCode, text: &str) -> Response<String> {
    let mut response = Response::new(format!("{text}\n"));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// Plain HTTP for probes and scrapes, with one request on each connection.
pub async fn serve_plainly<F>(listener: TcpListener, answer: impl Fn(Uri) -> F + Clone + Send + Sync + 'static)
where
    F: Future<Output = Response<String>> + Send + 'static,
{
    let attend = |stream, _, slot| {
        let answer = answer.clone();
        let service = service_fn(move |request| {
            let answered = answer(request.uri().clone());
            async { Ok::<_, Infallible>(answered.await) }
        });
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
            let _ = timeout(ANSWER_TIMEOUT, builder.keep_alive(false).serve_connection(TokioIo::new(stream), service))
                .await;
            drop(slot);
        });
    };
    accept(listener, Arc::new(Semaphore::new(MAX_PLAIN_CONNECTIONS)), attend).await;
}
