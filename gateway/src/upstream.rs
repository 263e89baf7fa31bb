//! One copy, as the gateway knows it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use http::{Request, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rayfleet_probe::{Address, Dialer, Health, Neighbours, Prober};
use tokio::time::{Instant, timeout_at};

use crate::{
    body::{Body, BoxError, RequestBody},
    connections::{Connections, Failure, Lease},
    grpc,
    headers::Kind,
    outcomes::Outcomes,
};

/// A copy that has recovered gets its whole share only after this.
pub const RAMP: Duration = Duration::from_secs(10);

/// When any of this changes, nothing that was learnt about the copy holds any more.
#[derive(PartialEq)]
pub struct Place {
    pub address: Address,
    pub grpc_address: Option<Address>,
    /// Its agent's, if it is asleep.
    pub wake_address: Option<Address>,
}

pub struct Upstream {
    pub place: Place,
    pub prober: Prober,
    pub connections: Arc<Connections>,
    pub outcomes: Mutex<Outcomes>,
    /// Its agent has said that it serves, although the table has it asleep.
    pub is_woken: AtomicBool,
    in_flight: AtomicUsize,
}

/// Counts as one of a copy's requests until it is dropped.
pub struct InFlight {
    pub upstream: Arc<Upstream>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.upstream.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Upstream {
    pub fn start(
        dialer: Dialer,
        place: Place,
        neighbours: Arc<Neighbours>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let connections = Arc::new(Connections::new(dialer.clone()));
        let suspect = connections.clone();
        let prober = Prober::start(dialer, place.address.clone(), neighbours, move || {
            suspect.distrust();
            on_change();
        });
        Arc::new(Self {
            place,
            prober,
            connections,
            outcomes: Mutex::default(),
            is_woken: false.into(),
            in_flight: 0.into(),
        })
    }

    /// By its probes.
    pub fn health(&self) -> Health {
        self.prober.liveness().health
    }

    /// For a new request. Nothing if it has no replicas to send one to.
    pub fn fitness(&self) -> Option<Health> {
        match self.health() {
            _ if self.place.wake_address.is_some() && !self.is_woken.load(Ordering::Relaxed) => None,
            health if !health.is_bad() && self.outcomes.lock().is_shunned() => Some(Health::Ailing),
            health => Some(health),
        }
    }

    /// The part of its share that it should get now, from 0 to 1.
    pub fn ramp(&self) -> f64 {
        self.prober.liveness().recovered_at.map_or(1.0, |at| at.elapsed().div_duration_f64(RAMP).min(1.0))
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    pub fn begin(self: &Arc<Self>) -> Arc<InFlight> {
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        Arc::new(InFlight { upstream: self.clone() })
    }

    pub fn address_for(&self, kind: Kind) -> Option<&Address> {
        if kind == Kind::Grpc { self.place.grpc_address.as_ref() } else { Some(&self.place.address) }
    }

    pub async fn send(
        &self,
        request: Request<Body>,
        kind: Kind,
        body: &RequestBody,
    ) -> Result<(Response<Incoming>, Option<Lease>), Failure> {
        let address = self.address_for(kind).ok_or(Failure::NotSent)?;
        let outcome = match kind {
            Kind::Grpc => Box::pin(self.connections.send_grpc(address, &self.prober, request))
                .await
                .map(|response| (response, None)),
            _ => self
                .connections
                .send(address, &self.prober, request)
                .await
                .map(|(response, lease)| (response, Some(lease))),
        };
        let mut outcomes = self.outcomes.lock();
        if let Ok((response, _)) = &outcome {
            outcomes.note_answer(response.status());
            if !response.status().is_server_error() {
                self.prober.note_answer();
            }
            if kind == Kind::Grpc && grpc::is_server_error(response.headers()) {
                outcomes.note_grpc_error();
            }
        } else if !body.has_broken() {
            outcomes.note_failure();
            // The next request should not trust the other connections that were opened along with this one.
            self.connections.distrust();
        }
        outcome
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
}
