//! One service's copies, and the choice among them.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use rayfleet_probe::Health;
use rayfleet_proto::{self as proto, Tier};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep_until},
};

use crate::upstream::Upstream;

/// Held requests are let go one at a time, so that a copy that has just started is not buried at once.
const RELEASE_GAP: Duration = Duration::from_millis(5);

/// How many requests at a time may be sent again from a copy that is slow, rather than gone. It may be slow because
/// the service is overloaded, and doubling its requests would then bury the other copies too.
pub const MAX_HEDGES: usize = 16;

pub struct Service {
    pub hedges: Semaphore,
    route: watch::Sender<Arc<Route>>,
    next_release: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub struct Route {
    pub source: proto::Route,
    pub backends: Vec<Backend>,
}

#[derive(Clone)]
pub struct Backend {
    pub member: String,
    pub tier: Tier,
    pub weight: u32,
    pub upstream: Arc<Upstream>,
}

impl Default for Service {
    fn default() -> Self {
        Self { hedges: Semaphore::new(MAX_HEDGES), route: watch::Sender::default(), next_release: Mutex::default() }
    }
}

impl Service {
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

    pub async fn wait_for_release(&self) {
        let turn = {
            let mut next = self.next_release.lock();
            let turn = next.map_or_else(Instant::now, |next| next.max(Instant::now()));
            *next = Some(turn + RELEASE_GAP);
            turn
        };
        sleep_until(turn).await;
    }
}

impl Route {
    /// A copy in the best tier that has one with this health, chosen by weight.
    pub fn choose(&self, health: Health, is_allowed: impl Fn(&Backend) -> bool) -> Option<&Backend> {
        let mut usable: Vec<_> =
            self.backends.iter().filter(|backend| backend.upstream.health() == health && is_allowed(backend)).collect();
        // A tier that this release does not know comes last.
        let rank = |backend: &Backend| (backend.tier == Tier::Unspecified, backend.tier);
        let best = usable.iter().map(|backend| rank(backend)).min()?;
        usable.retain(|backend| rank(backend) == best);
        usable.choose_weighted(&mut rand::rng(), |backend| u64::from(backend.weight.max(1))).ok().copied()
    }

    pub fn hold(&self) -> Duration {
        Duration::from_millis(self.source.hold_millis.into())
    }

    pub fn silence_limit(&self) -> Duration {
        Duration::from_millis(self.source.silence_millis.into())
    }
}
