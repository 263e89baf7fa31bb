//! Accepts clients' connections, within limits, and drains them at shutdown.

mod connection;
mod proxy_protocol;
mod unfinished_heads;

use std::{
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use clap::Args;
use futures::future::join_all;
use http::{Request, Response};
use hyper::body::Incoming;
use ipnet::IpNet;
use rayfleet_startup::{listen, strangers::Strangers};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use self::connection::Connections;
pub use self::unfinished_heads::MAX_LARGE_HEADS;
use crate::message::{Body, Hop};

const MAX_CONNECTIONS: usize = 50_000;
/// Of those, the ones that have not sent a request yet. The oldest makes way for a new one.
const MAX_STRANGERS: usize = 20_000;
const PROXY_HEADER_TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_HEAD_BYTES: u32 = 128 << 10;

#[derive(Args)]
#[group(skip)]
pub struct ListenerOptions {
    /// Keep the Forwarded and X-Forwarded-* headers that an HTTP proxy in front has set
    #[arg(long)]
    behind_proxy: bool,
    /// Take each client's address from the PROXY protocol header of a TCP load balancer in front
    #[arg(long)]
    proxy_protocol: bool,
    /// Apply those two only to connections from this range; may be repeated [default: to all]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trusted_proxy: Vec<IpNet>,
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

impl ListenerOptions {
    fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxy.is_empty() || self.trusted_proxy.iter().any(|range| range.contains(&peer))
    }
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
    pub hop: Hop,
    _slot: OwnedSemaphorePermit,
    _open: TaskTrackerToken,
}

/// Answers the requests that the listeners receive.
pub trait Handler: Send + Sync + 'static {
    fn handle(
        self: &Arc<Self>,
        request: Request<Incoming>,
        client: Arc<Client>,
    ) -> impl Future<Output = Response<Body>> + Send;
}

/// Serves until `terminated` resolves, then lets the requests in flight finish.
pub async fn serve(
    listeners: Vec<Listener>,
    handler: Arc<impl Handler>,
    options: ListenerOptions,
    terminated: impl Future<Output = ()>,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let open = TaskTracker::new();
    let shutdown = CancellationToken::new();
    let strangers = Strangers::new(MAX_STRANGERS);
    let shared = Arc::new(Connections {
        builder: connection::builder(options.idle_timeout),
        handler,
        shutdown: shutdown.clone(),
        idle_timeout: options.idle_timeout,
        large_heads: Strangers::new(MAX_LARGE_HEADS),
    });
    let accept = async |Listener { socket, tls }| {
        let spawn_connection = |mut stream: TcpStream, peer: SocketAddr, slot| {
            let is_trusted = options.trusts(peer.ip());
            let mut client = Client {
                hop: Hop::new(peer.ip(), tls.is_some(), options.behind_proxy && is_trusted),
                _slot: slot,
                _open: open.token(),
            };
            let stranger = strangers.arrive();
            let has_proxy_header = options.proxy_protocol && is_trusted;
            let shared = shared.clone();
            let tls = tls.clone();
            tokio::spawn(async move {
                // Pinned, since a future that is passed by value takes its memory twice.
                let run = pin!(async {
                    if has_proxy_header {
                        let named = timeout(PROXY_HEADER_TIMEOUT, proxy_protocol::read_client(&mut stream)).await??;
                        client.hop.client = named.unwrap_or(client.hop.client);
                    }
                    shared.run(stream, tls, Arc::new(client), &stranger).await
                });
                if let Some(Err(cause)) = stranger.unless_evicted(run).await {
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
    let accept_forever = async {
        join_all(listeners.into_iter().map(&accept)).await;
        // A gateway that only publishes has no listener.
        std::future::pending().await
    };
    tokio::select! {
        () = accept_forever => {}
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
