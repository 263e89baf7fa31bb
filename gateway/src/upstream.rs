//! The connections to one copy.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use parking_lot::Mutex;
use rayfleet_probe::{Address, Dialer, Health, Prober};
use tokio::{
    net::TcpStream,
    time::{Instant, timeout_at},
};

use crate::body::{Body, BoxError};

/// A connection stays with the pod that it was opened to. This is how soon requests follow a change of pods, and
/// is well below both Serve's keep-alive (90 s) and the time for which a replaced RayCluster lives on (60 s).
const POOL_LIFETIME: Duration = Duration::from_secs(20);
const MAX_IDLE_CONNECTIONS: usize = 256;

pub struct Upstream {
    pub address: Address,
    pub prober: Prober,
    /// Since they were last taken.
    answers: AtomicU64,
    errors: AtomicU64,
    dialer: Dialer,
    pool: Arc<Mutex<Option<Pool>>>,
}

struct Pool {
    client: Client<Connector, Body>,
    opened: Instant,
}

pub enum Failure {
    /// No byte of the request left the gateway, so it is safe to send whatever it is.
    NotSent,
    /// The copy may have acted on it.
    Lost(BoxError),
}

impl Upstream {
    pub fn start(dialer: Dialer, address: Address, on_change: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let pool = Arc::<Mutex<Option<Pool>>>::default();
        let suspect_pool = pool.clone();
        let prober = Prober::start(dialer, address.clone(), move || {
            // After an outage a kept connection may lead nowhere, and would swallow a request that cannot be re-sent.
            suspect_pool.lock().take();
            on_change();
        });
        Arc::new(Self { address, prober, answers: AtomicU64::new(0), errors: AtomicU64::new(0), dialer, pool })
    }

    pub fn health(&self) -> Health {
        self.prober.liveness().health
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        self.prober.note_use();
        let count = |response: &Response<Incoming>| {
            self.answers.fetch_add(1, Ordering::Relaxed);
            self.errors.fetch_add(response.status().is_server_error().into(), Ordering::Relaxed);
        };
        self.client().request(request).await.inspect(count).map_err(|error| {
            // The next request should not trust the other connections that were opened along with this one.
            self.pool.lock().take();
            if error.is_connect() { Failure::NotSent } else { Failure::Lost(error.into()) }
        })
    }

    /// How many answers it has given since the last call, and how many of those were errors.
    pub fn take_counts(&self) -> (u64, u64) {
        let errors = self.errors.swap(0, Ordering::Relaxed);
        (self.answers.swap(0, Ordering::Relaxed), errors)
    }

    /// Resolves once the copy has given no sign of life for `limit`. A slow answer alone never counts as that.
    pub async fn fallen_silent(self: Arc<Self>, limit: Duration) -> BoxError {
        let (started, mut liveness) = (Instant::now(), self.prober.subscribe());
        loop {
            let silent_since = liveness.borrow_and_update().silent_since;
            let changed = match silent_since {
                Some(since) => timeout_at(since.max(started) + limit, liveness.changed()).await.ok(),
                None => Some(liveness.changed().await),
            };
            if !matches!(changed, Some(Ok(()))) {
                break;
            }
        }
        format!("the copy has been silent for {limit:?}").into()
    }

    fn client(&self) -> Client<Connector, Body> {
        let mut pool = self.pool.lock();
        pool.take_if(|pool| pool.opened.elapsed() > POOL_LIFETIME);
        let pool = pool.get_or_insert_with(|| {
            let client = Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(POOL_LIFETIME)
                .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
                .build(Connector { dialer: self.dialer, address: self.address.clone() });
            Pool { client, opened: Instant::now() }
        });
        pool.client.clone()
    }
}

#[derive(Clone)]
struct Connector {
    dialer: Dialer,
    address: Address,
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { dialer, address } = self.clone();
        Box::pin(async move { dialer.connect(&address).await.map(TokioIo::new) })
    }
}
