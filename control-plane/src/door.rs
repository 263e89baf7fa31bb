//! The listener. A leader serves a connection itself. A follower passes its bytes on, so that TLS, and with it the
//! caller's identity, ends at the leader. Every connection ends with the term that it began in.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Error, Result};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use rayfleet_proto::RefusedPeer;
use rayfleet_startup::{caller::Caller, listen, tls};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tonic::Status;

use crate::{
    api::{self, Peer, Server},
    clock,
};

const MAX_CONNECTIONS: usize = 20_000;
const MAX_STREAMS: u32 = 256;
const MAX_HEADER_BYTES: u32 = 32 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_CALL_WITHIN: Duration = Duration::from_secs(30);
/// For a leader to appear, and for the last answers of a term to leave.
const MOMENT: Duration = Duration::from_secs(1);
const MAX_REFUSALS: usize = 100;
const REFUSAL_SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Posture {
    Idle,
    Following(String),
    Leading(Server),
}

pub struct Door {
    posture: watch::Sender<Posture>,
    why_idle: Mutex<String>,
    /// It is about to lead. Handshakes with every member, only to refuse them, would hold that up.
    is_opening: AtomicBool,
    /// Nothing until the store has been read once.
    tls: Mutex<Option<TlsAcceptor>>,
    pub refusals: Arc<Refusals>,
}

/// Who has lately failed to authenticate, so that an operator can tell that from silence.
#[derive(Default)]
pub struct Refusals(Mutex<BTreeMap<(IpAddr, &'static str), rayfleet_planner::Time>>);

impl Refusals {
    pub fn note(&self, address: IpAddr, cause: &'static str) {
        let (mut all, now) = (self.0.lock(), clock::now());
        all.retain(|_, at| *at + REFUSAL_SHOWN_FOR > now);
        if (all.len() < MAX_REFUSALS || all.contains_key(&(address, cause)))
            && all.insert((address, cause), now).is_none()
        {
            tracing::warn!(%address, cause, "a caller failed to authenticate");
        }
    }

    pub fn list(&self) -> Vec<RefusedPeer> {
        let all = self.0.lock();
        let recent = all.iter().filter(|(_, at)| **at + REFUSAL_SHOWN_FOR > clock::now());
        recent
            .map(|((address, cause), _)| RefusedPeer { address: address.to_string(), cause: (*cause).to_owned() })
            .collect()
    }
}

impl Door {
    pub fn open(listener: TcpListener) -> Arc<Self> {
        let (posture, why_idle) = (watch::Sender::new(Posture::Idle), Mutex::new("it is starting".to_owned()));
        let door = Arc::new(Self {
            posture,
            why_idle,
            is_opening: false.into(),
            tls: Mutex::default(),
            refusals: Arc::default(),
        });
        tokio::spawn(door.clone().accept(listener));
        door
    }

    pub fn show(&self, tls: TlsAcceptor) {
        *self.tls.lock() = Some(tls);
    }

    pub fn posture(&self) -> Posture {
        self.posture.borrow().clone()
    }

    pub fn take(&self, posture: Posture) {
        self.posture.send_replace(posture);
    }

    pub fn prepare_to_lead(&self) {
        self.is_opening.store(true, Ordering::Relaxed);
    }

    pub fn stand_idle(&self, why: &str) {
        self.is_opening.store(false, Ordering::Relaxed);
        why.clone_into(&mut self.why_idle.lock());
        self.posture.send_if_modified(|posture| !matches!(std::mem::replace(posture, Posture::Idle), Posture::Idle));
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let attend = |stream, peer: SocketAddr, slot| {
            let door = self.clone();
            tokio::spawn(async move {
                if let Err(cause) = door.attend(stream, peer.ip()).await {
                    tracing::debug!(%peer, %cause, "a connection ended early");
                }
                drop(slot);
            });
        };
        listen::accept(listener, Arc::new(Semaphore::new(MAX_CONNECTIONS)), attend).await;
    }

    async fn attend(self: Arc<Self>, mut stream: TcpStream, address: IpAddr) -> Result<()> {
        stream.set_nodelay(true)?;
        // HTTP/1.1 has no pings, and a quiet watch would outlive a client that has vanished.
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(FIRST_CALL_WITHIN).with_interval(HANDSHAKE_TIMEOUT))?;
        let mut postures = self.posture.subscribe();
        let _ = timeout(MOMENT, postures.wait_for(|posture| !matches!(posture, Posture::Idle))).await;
        let posture = postures.borrow_and_update().clone();
        if let Posture::Following(leader) = &posture {
            let forward = async {
                let mut onward = timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(leader)).await??;
                onward.set_nodelay(true)?;
                anyhow::Ok(copy_bidirectional(&mut stream, &mut onward).await?)
            };
            let term_ends = async {
                let _ = postures.changed().await;
                sleep(MOMENT).await;
            };
            return tokio::select! {
                outcome = forward => outcome.map(drop),
                () = term_ends => Ok(()),
            };
        }

        let is_opening = matches!(posture, Posture::Idle) && self.is_opening.load(Ordering::Relaxed);
        let Some(acceptor) = self.tls.lock().clone().filter(|_| !is_opening) else { return Ok(()) };
        let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await?.inspect_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::AlertReceived(_)) => self.refusals.note(address, "it trusts another fleet's CA"),
                Some(rustls::Error::InvalidCertificate(_)) => {
                    self.refusals.note(address, "its certificate has expired, or is from another CA");
                }
                _ => {}
            }
        })?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let peer =
            Peer { address, key_id: certificate.and_then(|der| Caller::from_certificate(der)).map(|it| it.key_id) };
        let has_asked = Arc::new(AtomicBool::new(false));
        let asking = has_asked.clone();
        let service = service_fn(move |request| {
            asking.store(true, Ordering::Relaxed);
            let (door, posture, peer) = (self.clone(), posture.clone(), peer.clone());
            async move {
                Ok::<_, Infallible>(match posture {
                    Posture::Leading(server) => server.answer(request, peer).await,
                    _ => api::refuse(
                        &request,
                        Status::unavailable(format!("the control plane cannot act: {}", door.why_idle.lock())),
                    ),
                })
            }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(FIRST_CALL_WITHIN)
            .max_buf_size(MAX_HEADER_BYTES as usize);
        let mut http2 = builder.http2();
        http2.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
        http2.keep_alive_interval(tls::KEEP_ALIVE_INTERVAL * 5).keep_alive_timeout(tls::KEEP_ALIVE_TIMEOUT * 2);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = &mut connection => return outcome.map_err(Error::from_boxed),
            // hyper's keep-alive starts only once the client has spoken.
            false = async { sleep(FIRST_CALL_WITHIN).await; has_asked.load(Ordering::Relaxed) } => connection.as_mut().graceful_shutdown(),
            _ = postures.changed() => connection.as_mut().graceful_shutdown(),
        }
        timeout(MOMENT, connection).await?.map_err(Error::from_boxed)
    }
}
