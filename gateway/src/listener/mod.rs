//! Accepts clients' connections, within limits, and drains them at shutdown.

pub mod certificates;
mod connection;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use clap::Args;
use futures::future::join_all;
use http::{Request, Response};
use hyper::body::Incoming;
use rayfleet_startup::listen;
use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use self::connection::Connection;
use crate::message::Body;

const MAX_CONNECTIONS: usize = 50_000;
pub const MAX_HEAD_BYTES: u32 = 128 << 10;

#[derive(Args)]
#[group(skip)]
pub struct ListenerOptions {
    /// Close a client's connection after this long without a request. Keep it above your load balancer's own limit
    #[arg(long, value_name = "DURATION", default_value = "75s", value_parser = idle_timeout)]
    idle_timeout: Duration,
    /// After SIGTERM, go on taking connections for this long while unready
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    shutdown_delay: Duration,
    /// Then give the requests in flight this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    shutdown_limit: Duration,
}

fn idle_timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).map_err(|cause| cause.to_string())?;
    if !(Duration::from_secs(1)..=Duration::from_hours(24)).contains(&timeout) {
        return Err("expected between 1s and 24h".into());
    }
    Ok(timeout)
}

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<TlsAcceptor>,
}

/// A client's connection. It counts as open until this is dropped, so a WebSocket's tunnel holds it too.
pub struct Client {
    pub address: IpAddr,
    pub is_tls: bool,
    _slot: OwnedSemaphorePermit,
    _open: TaskTrackerToken,
}

/// Answers the requests that the listeners receive.
pub trait Handler: Send + Sync + 'static {
    fn handle(&self, request: Request<Incoming>, client: Arc<Client>) -> impl Future<Output = Response<Body>> + Send;
}

/// Serves until `terminated` resolves, then lets the requests in flight finish.
pub async fn serve(
    listeners: Vec<Listener>,
    handler: Arc<impl Handler>,
    options: ListenerOptions,
    terminated: impl Future<Output = ()>,
) {
    let builder = Arc::new(connection::builder(options.idle_timeout));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let open = TaskTracker::new();
    let shutdown = CancellationToken::new();
    let accept = async |Listener { socket, tls }| {
        let spawn_connection = |stream, peer: SocketAddr, slot| {
            let client = Client {
                address: peer.ip(),
                is_tls: tls.is_some(),
                _slot: slot,
                _open: open.token(),
            };
            let connection = Connection {
                builder: builder.clone(),
                handler: handler.clone(),
                client: Arc::new(client),
                shutdown: shutdown.child_token(),
                idle_timeout: options.idle_timeout,
            };
            let tls = tls.clone();
            tokio::spawn(async move {
                if let Err(cause) = connection.run(stream, tls).await {
                    tracing::debug!(%peer, %cause, "a connection ended early");
                }
            });
        };
        listen::accept(socket, slots.clone(), spawn_connection).await;
    };
    let stop_accepting = async {
        terminated.await;
        sleep(options.shutdown_delay).await;
    };
    tokio::select! {
        _ = join_all(listeners.into_iter().map(&accept)) => {}
        () = stop_accepting => {}
    }
    shutdown.cancel();
    open.close();
    if timeout(options.shutdown_limit, open.wait()).await.is_err() {
        tracing::warn!(
            connections = open.len(),
            "cutting what is still in flight after --shutdown-limit"
        );
    }
}
