//! What a service keeps while its route changes.

use std::{
    sync::{Arc, OnceLock, Weak, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use rayfleet_proto::ServiceRef;
use tokio::sync::{Semaphore, watch};
use tower::retry::budget::TpsBudget;

use crate::{metrics::Traffic, release::Release, route::Route};

/// How many requests at a time may be sent again from a copy that is slow, rather than gone. It may be slow because
/// the service is overloaded, and doubling its requests would then bury the other copies too.
pub const MAX_HEDGES: usize = 16;

/// For requests that broke on a copy which is still there: in any minute, so many and a share of all the requests.
pub const RETRIES_A_MINUTE: u32 = 600;
const RETRY_SHARE: f32 = 0.2;

pub struct Service {
    pub name: ServiceRef,
    /// It is among those that the next report looks at.
    pub is_stirred: AtomicBool,
    pub hedges: Semaphore,
    pub retries: TpsBudget,
    pub is_being_woken: AtomicBool,
    pub traffic: OnceLock<Traffic>,
    route: watch::Sender<Arc<Route>>,
    release: Mutex<Weak<Release>>,
}

impl Service {
    pub fn new(name: ServiceRef) -> Self {
        Self {
            name,
            is_stirred: AtomicBool::new(false),
            hedges: Semaphore::new(MAX_HEDGES),
            retries: TpsBudget::new(Duration::from_secs(60), RETRIES_A_MINUTE / 60, RETRY_SHARE),
            is_being_woken: AtomicBool::new(false),
            traffic: OnceLock::new(),
            route: watch::Sender::default(),
            release: Mutex::default(),
        }
    }

    /// Whether a request waits, or is choosing a copy.
    pub fn has_exchanges(&self) -> bool {
        self.route.receiver_count() > 0
    }

    pub fn route(&self) -> Arc<Route> {
        self.route.borrow().clone()
    }

    /// Sees a change when the route changes, and when a probe of one of its copies finds something new.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Route>> {
        self.route.subscribe()
    }

    pub fn set_route(&self, route: Route) {
        self.route.send_replace(Arc::new(route));
    }

    pub fn announce_change(&self) {
        self.route.send_modify(|_| {});
    }

    pub fn release(&self) -> Arc<Release> {
        let mut shared = self.release.lock();
        let release = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&release);
        release
    }
}
