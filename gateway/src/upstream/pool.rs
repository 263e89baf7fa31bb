//! The connections to one copy. hyper-util's pool has no maximum age, and does not say whether a request was sent.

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

use crate::message::{Body, BoxError, STREAM_WINDOW};

/// A connection stays with the pod that it was opened to, so this is how soon requests follow a change of pods. It
/// is well below both Serve's keep-alive (90 s) and the time for which a replaced RayCluster lives on (60 s).
pub const MAX_CONNECTION_AGE: Duration = Duration::from_secs(20);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// Far more than a stream's window, so that clients which do not read cannot stall the other calls.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub enum SendError {
    /// No byte of the request left the gateway.
    NotSent,
    /// The copy refused the HTTP/2 stream, and so has not acted on the request.
    Refused(BoxError),
    /// The copy may have acted on the request.
    Lost(BoxError),
}

pub struct Pool {
    dialer: Dialer,
    connections: Mutex<Connections>,
}

struct Connections {
    idle: Vec<Http1Connection>,
    /// All gRPC calls share this connection.
    http2: Option<Connection<http2::SendRequest<Body>>>,
    /// A connection that was opened before this is not taken back.
    valid_from: Instant,
}

impl Connections {
    fn new() -> Self {
        Self {
            idle: Vec::new(),
            http2: None,
            valid_from: Instant::now(),
        }
    }
}

#[derive(Clone)]
pub struct Connection<S> {
    sender: S,
    opened: Instant,
}

impl<S> Connection<S> {
    fn is_old(&self) -> bool {
        self.opened.elapsed() >= MAX_CONNECTION_AGE
    }
}

pub type Http1Connection = Connection<http1::SendRequest<Body>>;

/// RFC 9113, section 8.7.
fn is_refused_stream(error: &hyper::Error) -> bool {
    let Some(cause) = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()) else {
        return false;
    };
    let harmless = if cause.is_go_away() {
        h2::Reason::NO_ERROR
    } else {
        h2::Reason::REFUSED_STREAM
    };
    cause.is_remote() && cause.reason() == Some(harmless)
}

/// Stops connecting as soon as the probes find the copy unreachable, so that the request can go elsewhere.
async fn while_reachable<T>(
    prober: &Prober,
    connect: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, SendError> {
    let mut status = prober.subscribe();
    tokio::select! {
        biased;
        connected = connect => connected.map_err(|_| SendError::NotSent),
        _ = status.wait_for(|status| status.health == Health::Unreachable) => Err(SendError::NotSent),
    }
}

impl Pool {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            connections: Mutex::new(Connections::new()),
        }
    }

    /// After an outage an open connection may lead nowhere, and would swallow a request that is not retryable.
    pub fn discard_all(&self) {
        *self.connections.lock() = Connections::new();
    }

    pub fn put_back(&self, connection: Http1Connection) {
        let mut connections = self.connections.lock();
        if connection.opened >= connections.valid_from && connections.idle.len() < MAX_IDLE_CONNECTIONS {
            connections.idle.push(connection);
        }
    }

    pub fn close_old(&self) {
        let mut connections = self.connections.lock();
        connections.idle.retain(|connection| !connection.is_old());
        if connections.http2.as_ref().is_some_and(Connection::is_old) {
            connections.http2 = None;
        }
    }

    /// Also returns the connection, which may be put back once the response has been read.
    pub async fn send_http1(
        &self,
        address: &Address,
        prober: &Prober,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Http1Connection), SendError> {
        loop {
            let idle = self.connections.lock().idle.pop();
            let is_new = idle.is_none();
            let mut connection = match idle {
                Some(connection) if connection.is_old() => continue,
                Some(connection) => connection,
                None => Box::pin(while_reachable(prober, self.connect_http1(address))).await?,
            };
            if connection.sender.ready().await.is_ok() {
                match connection.sender.try_send_request(request).await {
                    Ok(response) => return Ok((response, connection)),
                    Err(mut error) => match error.take_message() {
                        Some(unsent) => request = unsent,
                        None => return Err(SendError::Lost(error.into_error().into())),
                    },
                }
            }
            if is_new {
                return Err(SendError::NotSent);
            }
        }
    }

    async fn connect_http1(&self, address: &Address) -> Result<Http1Connection, BoxError> {
        let opened = Instant::now();
        let stream = self.dialer.connect(address, Protocol::Http1).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Connection { sender, opened })
    }

    pub async fn send_http2(
        &self,
        address: &Address,
        prober: &Prober,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, SendError> {
        let mut sender = while_reachable(prober, self.http2_sender(address)).await?;
        sender
            .try_send_request(request)
            .await
            .map_err(|mut error| match error.take_message() {
                Some(_) => SendError::NotSent,
                None if is_refused_stream(error.error()) => SendError::Refused(error.into_error().into()),
                None => SendError::Lost(error.into_error().into()),
            })
    }

    async fn http2_sender(&self, address: &Address) -> Result<http2::SendRequest<Body>, BoxError> {
        let shared = self.connections.lock().http2.clone();
        if let Some(connection) = shared
            && !connection.sender.is_closed()
            && !connection.is_old()
        {
            return Ok(connection.sender);
        }
        let opened = Instant::now();
        let stream = self.dialer.connect(address, Protocol::Http2).await?;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        self.connections.lock().http2 = Some(Connection {
            sender: sender.clone(),
            opened,
        });
        Ok(sender)
    }
}
