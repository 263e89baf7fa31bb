//! The side that clients talk to.

use std::{convert::Infallible, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{
    body::{self, Body, RequestBody},
    exchange::{Exchange, Unanswered},
    headers,
    table::Table,
};

const MAX_CONNECTIONS: usize = 50_000;
const MAX_HELD_REQUESTS: usize = 20_000;
/// For all the request bodies that are kept for sending again.
const REPLAY_MEMORY_BYTES: usize = 256 << 20;
/// A connection's buffer, and so the largest request head.
const MAX_BUFFER_BYTES: usize = 128 << 10;
/// Also ends idle connections. It is above the 60 s after which common load balancers drop theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// Below Kubernetes' default grace period of 30 s.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(25);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Proxy {
    table: Arc<Table>,
    replay_memory: Arc<Semaphore>,
    waiting_room: Semaphore,
}

/// Serves until `stop`, then lets the requests in flight finish.
pub async fn serve(listener: TcpListener, table: Arc<Table>, stop: impl Future<Output = ()>) {
    let replay_memory = Arc::new(Semaphore::new(REPLAY_MEMORY_BYTES));
    let proxy = Arc::new(Proxy { table, replay_memory, waiting_room: Semaphore::new(MAX_HELD_REQUESTS) });
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let shutdown = GracefulShutdown::new();
    let mut stop = pin!(stop);
    loop {
        let (slot, accepted) = tokio::select! {
            next = async { (slots.clone().acquire_owned().await, listener.accept().await) } => next,
            () = &mut stop => break,
        };
        let (stream, client) =
            match accepted.and_then(|(stream, client)| stream.set_nodelay(true).map(|()| (stream, client))) {
                Ok(accepted) => accepted,
                Err(cause) => {
                    tracing::warn!(%cause, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
        let proxy = proxy.clone();
        let service = service_fn(move |request| {
            let proxy = proxy.clone();
            async move { Ok::<_, Infallible>(proxy.answer(request, client.ip()).await) }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let connection = shutdown.watch(connection);
        tokio::spawn(async move {
            if let Err(cause) = connection.await {
                tracing::debug!(%client, %cause, "a connection ended early");
            }
            drop(slot);
        });
    }
    drop(listener);
    if timeout(SHUTDOWN_LIMIT, shutdown.shutdown()).await.is_err() {
        tracing::warn!("cutting the requests that are still in flight after {SHUTDOWN_LIMIT:?}");
    }
}

impl Proxy {
    async fn answer(&self, request: Request<Incoming>, client: IpAddr) -> Response<Body> {
        let (mut request, body) = request.into_parts();
        let Some(service) = headers::host(&request).and_then(|host| self.table.find(&host)) else {
            return if self.table.is_loaded() {
                refuse(StatusCode::NOT_FOUND, "UnknownHost", "no service has this host; try Host: NAME.NAMESPACE")
            } else {
                refuse(StatusCode::SERVICE_UNAVAILABLE, "NoRouteTable", "this gateway has no route table yet")
            };
        };
        let Ok(body) = RequestBody::read(body, &self.replay_memory).await else {
            return refuse(StatusCode::BAD_REQUEST, "IncompleteBody", "the request's body did not arrive whole");
        };
        headers::remove_hop_by_hop(&mut request.headers);
        headers::add_forwarded_for(&mut request.headers, client);

        match (Exchange { service: &service, request, body, waiting_room: &self.waiting_room }).run().await {
            Ok(response) => response,
            Err(Unanswered::NoCopyServing) => {
                refuse(StatusCode::SERVICE_UNAVAILABLE, "NoCopyServing", "no copy of this service can answer now")
            }
            Err(Unanswered::TooManyHeld) => {
                refuse(StatusCode::SERVICE_UNAVAILABLE, "TooManyHeld", "too many requests are waiting for a copy")
            }
            Err(Unanswered::CopyLost) => refuse(
                StatusCode::BAD_GATEWAY,
                "CopyLost",
                "a copy failed while it had this request, and may have acted on it",
            ),
        }
    }
}

fn refuse(status: StatusCode, reason: &'static str, message: &str) -> Response<Body> {
    let mut response = Response::new(body::full(format!("{message}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response.headers_mut().insert(headers::ERROR, HeaderValue::from_static(reason));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
    }
    response
}
