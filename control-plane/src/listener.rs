//! The control plane's one port. A leader serves a connection itself. A follower passes its bytes on, so that TLS, and
//! with it the caller's identity, ends at the leader. Every connection ends with the term that it began in.

use std::{
    convert::Infallible,
    future::pending,
    io, mem,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use rayfleet_startup::{
    caller::Caller,
    listen,
    strangers::{Stranger, Strangers},
    tls,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::body::Body;

use crate::{
    api::{self, Peer, Server},
    error::Error,
    identity::RefusedPeers,
};

const MAX_CONNECTIONS: usize = 20_000;
/// Of those, the ones that have shown no certificate and no token yet. The oldest makes way for a new one.
const MAX_STRANGERS: usize = 4096;
/// The same for those that have shown only a token, so that no tenant can keep out agents, gateways and admins.
const MAX_TOKEN_CONNECTIONS: usize = 8192;
const MAX_STREAMS: u32 = 256;
const MAX_HEADER_BYTES: u32 = 32 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_CALL_WITHIN: Duration = Duration::from_secs(30);
/// How long a new connection waits for a leader to appear.
const LEADER_WAIT: Duration = Duration::from_secs(1);
/// How long the last answers of a term have to leave.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum LeadershipState {
    /// This replica knows of no leader.
    Idle,
    /// With the leader's address.
    Following(String),
    Leading(Server),
}

pub struct Listener {
    state: watch::Sender<LeadershipState>,
    idle_cause: Mutex<String>,
    /// This replica is about to lead. Handshakes with every member, only to refuse them, would hold that up.
    is_taking_over: AtomicBool,
    /// This replica follows, and has the store in memory.
    is_warm: AtomicBool,
    /// `None` until the store has been read once.
    acceptor: Mutex<Option<TlsAcceptor>>,
    pub refused_peers: Arc<RefusedPeers>,
    strangers: Arc<Strangers>,
    token_callers: Arc<Strangers>,
}

impl Listener {
    pub fn start(socket: TcpListener) -> Arc<Self> {
        let listener = Arc::new(Self {
            state: watch::Sender::new(LeadershipState::Idle),
            idle_cause: Mutex::new("it is starting".to_owned()),
            is_taking_over: false.into(),
            is_warm: false.into(),
            acceptor: Mutex::default(),
            refused_peers: Arc::default(),
            strangers: Strangers::new(MAX_STRANGERS),
            token_callers: Strangers::new(MAX_TOKEN_CONNECTIONS),
        });
        tokio::spawn(listener.clone().accept(socket));
        listener
    }

    pub fn set_acceptor(&self, acceptor: TlsAcceptor) {
        *self.acceptor.lock() = Some(acceptor);
    }

    pub fn state(&self) -> LeadershipState {
        self.state.borrow().clone()
    }

    pub fn set_state(&self, state: LeadershipState) {
        self.state.send_replace(state);
    }

    pub fn set_warm(&self, is_warm: bool) {
        self.is_warm.store(is_warm, Ordering::Relaxed);
    }

    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Ordering::Relaxed)
    }

    pub fn prepare_to_lead(&self) {
        self.is_taking_over.store(true, Ordering::Relaxed);
    }

    /// Callers are told the `cause`.
    pub fn set_idle(&self, cause: &str) {
        self.is_taking_over.store(false, Ordering::Relaxed);
        cause.clone_into(&mut self.idle_cause.lock());
        self.state
            .send_if_modified(|state| !matches!(mem::replace(state, LeadershipState::Idle), LeadershipState::Idle));
    }

    async fn accept(self: Arc<Self>, socket: TcpListener) {
        let on_connection = |stream, peer: SocketAddr, permit| {
            let listener = self.clone();
            let stranger = self.strangers.arrive();
            tokio::spawn(async move {
                let handled = stranger.unless_evicted(listener.handle(stream, peer.ip(), &stranger));
                if let Some(Err(cause)) = handled.await {
                    tracing::debug!(%peer, %cause, "a connection ended early");
                }
                drop(permit);
            });
        };
        listen::accept(socket, Arc::new(Semaphore::new(MAX_CONNECTIONS)), on_connection).await;
    }

    async fn handle(self: Arc<Self>, stream: TcpStream, address: IpAddr, stranger: &Stranger) -> Result<()> {
        stream.set_nodelay(true)?;
        // HTTP/1.1 has no pings, and a quiet watch would outlive a client that has vanished.
        let keep_alive = TcpKeepalive::new()
            .with_time(FIRST_CALL_WITHIN)
            .with_interval(HANDSHAKE_TIMEOUT);
        SockRef::from(&stream).set_tcp_keepalive(&keep_alive)?;
        let mut states = self.state.subscribe();
        let _ = timeout(
            LEADER_WAIT,
            states.wait_for(|state| !matches!(state, LeadershipState::Idle)),
        )
        .await;
        let state = states.borrow_and_update().clone();
        let term_ends = async move {
            let _ = states.changed().await;
        };
        let server = match state {
            LeadershipState::Following(leader) => {
                // Only the leader can tell who it is, and closes the connection if need be.
                stranger.admit();
                return forward(stream, &leader, term_ends).await;
            }
            LeadershipState::Idle if self.is_taking_over.load(Ordering::Relaxed) => return Ok(()),
            LeadershipState::Idle => None,
            LeadershipState::Leading(server) => Some(server),
        };
        let Some(acceptor) = self.acceptor.lock().clone() else {
            return Ok(());
        };
        let stream = match timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream).into_fallible()).await? {
            Ok(stream) => stream,
            Err((error, stream)) => {
                self.record_failed_handshake(address, &error);
                listen::close_after_alert(stream).await;
                return Err(error.into());
            }
        };
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let peer = Peer {
            address,
            certificate: certificate.and_then(|der| Caller::from_certificate(der)),
            authenticated: Arc::default(),
        };
        let mut served = pin!(serve(stream, term_ends, |request| {
            self.clone().answer(server.clone(), peer.clone(), request)
        }));
        tokio::select! {
            outcome = &mut served => return outcome,
            () = peer.authenticated.notified() => stranger.admit(),
        }
        if peer.certificate.is_some() {
            return served.await;
        }
        let place = self.token_callers.arrive();
        place.unless_evicted(served).await.unwrap_or(Ok(()))
    }

    fn record_failed_handshake(&self, address: IpAddr, error: &io::Error) {
        let cause = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::AlertReceived(_)) => "it trusts another fleet's CA",
            Some(rustls::Error::InvalidCertificate(_)) => "its certificate has expired, or is from another CA",
            _ => return,
        };
        self.refused_peers.record(address, cause);
    }

    async fn answer(
        self: Arc<Self>,
        server: Option<Server>,
        peer: Peer,
        request: http::Request<Incoming>,
    ) -> http::Response<Body> {
        match server {
            Some(server) => server.answer(request, peer).await,
            None => {
                let error = Error::Unavailable(format!("the control plane cannot act: {}", self.idle_cause.lock()));
                api::refuse(&request, error)
            }
        }
    }
}

async fn forward(mut stream: TcpStream, leader: &str, term_ends: impl Future<Output = ()>) -> Result<()> {
    let relay = async {
        let mut onward = timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(leader)).await??;
        onward.set_nodelay(true)?;
        let ((mut from_peer, mut to_peer), (mut from_leader, mut to_leader)) = (stream.split(), onward.split());
        let inward = async {
            copy(&mut from_peer, &mut to_leader).await?;
            to_leader.shutdown().await?;
            pending().await
        };
        // Once the leader has closed its side, a peer that stays silent must not keep its place here.
        tokio::select! {
            outcome = copy(&mut from_leader, &mut to_peer) => outcome?,
            outcome = inward => return outcome,
        };
        Ok(())
    };
    let grace_ends = async {
        term_ends.await;
        sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        outcome = relay => outcome,
        () = grace_ends => Ok(()),
    }
}

async fn serve<F>(
    stream: TlsStream<TcpStream>,
    term_ends: impl Future<Output = ()>,
    answer: impl Fn(http::Request<Incoming>) -> F,
) -> Result<()>
where
    F: Future<Output = http::Response<Body>> + Send + 'static,
{
    let has_asked = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        let response = answer(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    // hyper's keep-alive starts only once the client has spoken.
    let stays_silent = async {
        sleep(FIRST_CALL_WITHIN).await;
        !has_asked.load(Ordering::Relaxed)
    };
    let builder = http_builder();
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        outcome = &mut connection => return outcome.map_err(anyhow::Error::from_boxed),
        true = stays_silent => {}
        () = term_ends => {}
    }
    connection.as_mut().graceful_shutdown();
    timeout(SHUTDOWN_GRACE, connection)
        .await?
        .map_err(anyhow::Error::from_boxed)
}

fn http_builder() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(FIRST_CALL_WITHIN)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEADER_BYTES)
        .keep_alive_interval(tls::KEEP_ALIVE_INTERVAL * 5)
        .keep_alive_timeout(tls::KEEP_ALIVE_TIMEOUT * 2);
    builder
}
