//! The connections to one copy. hyper-util's pool has no maximum age, and does not say whether a request has left.

use std::{error::Error, time::Duration};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rayfleet_probe::{Address, Dialer, Health, Prober, Protocol};
use tokio::time::Instant;

use crate::body::{Body, BoxError};

/// A connection stays with the pod that it was opened to. This is how soon requests follow a change of pods, and
/// is well below both Serve's keep-alive (90 s) and the time for which a replaced RayCluster lives on (60 s).
pub const MAX_AGE: Duration = Duration::from_secs(20);
const MAX_IDLE: usize = 256;
pub const STREAM_WINDOW: u32 = 512 << 10;
/// Far more than a stream's, so that clients which do not read cannot stall the other calls.
const SHARED_WINDOW: u32 = 1 << 30;

pub enum Failure {
    /// No byte of the request left the gateway, so it is safe to send whatever it is.
    NotSent,
    /// The copy says that it has not acted on it, but a body that streams has been used up.
    Declined(BoxError),
    /// The copy may have acted on it.
    Lost(BoxError),
}

pub struct Connections {
    dialer: Dialer,
    pool: Mutex<Pool>,
}

struct Pool {
    idle: Vec<Lease>,
    /// All gRPC calls share it.
    shared: Option<(http2::SendRequest<Body>, Instant)>,
    /// None that was opened earlier is used again.
    trusted_since: Instant,
}

/// An HTTP/1.1 connection, to be given back once its response has been read.
pub struct Lease {
    sender: http1::SendRequest<Body>,
    opened: Instant,
}

/// RFC 9113, section 8.7.
fn is_declined(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).filter(|it| it.is_remote());
    cause.is_some_and(|it| {
        it.reason() == Some(if it.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM })
    })
}

/// A request that is still connecting can go elsewhere as soon as the probes know better.
async fn while_reachable<T>(prober: &Prober, connect: impl Future<Output = Result<T, BoxError>>) -> Result<T, Failure> {
    let mut liveness = prober.subscribe();
    tokio::select! {
        biased;
        connected = connect => connected.map_err(|_| Failure::NotSent),
        _ = liveness.wait_for(|it| it.health == Health::Unreachable) => Err(Failure::NotSent),
    }
}

impl Connections {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, pool: Mutex::new(Pool { idle: Vec::new(), shared: None, trusted_since: Instant::now() }) }
    }

    /// After an outage a kept connection may lead nowhere, and would swallow a request that cannot be sent again.
    pub fn distrust(&self) {
        *self.pool.lock() = Pool { idle: Vec::new(), shared: None, trusted_since: Instant::now() };
    }

    pub fn give_back(&self, lease: Lease) {
        let mut pool = self.pool.lock();
        if lease.opened >= pool.trusted_since && pool.idle.len() < MAX_IDLE {
            pool.idle.push(lease);
        }
    }

    pub fn close_old(&self) {
        let mut pool = self.pool.lock();
        pool.idle.retain(|lease| lease.opened.elapsed() < MAX_AGE);
        pool.shared.take_if(|(_, opened)| opened.elapsed() >= MAX_AGE);
    }

    pub async fn send(
        &self,
        address: &Address,
        prober: &Prober,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Lease), Failure> {
        loop {
            let kept = self.pool.lock().idle.pop();
            let (is_new, mut lease) = match kept {
                Some(lease) if lease.opened.elapsed() >= MAX_AGE => continue,
                Some(lease) => (false, lease),
                None => (true, Box::pin(while_reachable(prober, self.open(address))).await?),
            };
            if lease.sender.ready().await.is_ok() {
                match lease.sender.try_send_request(request).await {
                    Ok(response) => return Ok((response, lease)),
                    Err(mut error) => {
                        request = error.take_message().ok_or_else(|| Failure::Lost(error.into_error().into()))?;
                    }
                }
            }
            if is_new {
                return Err(Failure::NotSent);
            }
        }
    }

    async fn open(&self, address: &Address) -> Result<Lease, BoxError> {
        let (opened, stream) = (Instant::now(), self.dialer.connect(address, Protocol::Http1).await?);
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Lease { sender, opened })
    }

    pub async fn send_grpc(
        &self,
        address: &Address,
        prober: &Prober,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        let mut sender = while_reachable(prober, self.shared(address)).await?;
        sender.try_send_request(request).await.map_err(|mut error| match error.take_message() {
            Some(_) => Failure::NotSent,
            None if is_declined(error.error()) => Failure::Declined(error.into_error().into()),
            None => Failure::Lost(error.into_error().into()),
        })
    }

    async fn shared(&self, address: &Address) -> Result<http2::SendRequest<Body>, BoxError> {
        let kept = self.pool.lock().shared.clone();
        if let Some((sender, _)) = kept.filter(|(sender, opened)| !sender.is_closed() && opened.elapsed() < MAX_AGE) {
            return Ok(sender);
        }
        let (opened, stream) = (Instant::now(), self.dialer.connect(address, Protocol::Http2).await?);
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(SHARED_WINDOW);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        self.pool.lock().shared = Some((sender.clone(), opened));
        Ok(sender)
    }
}
