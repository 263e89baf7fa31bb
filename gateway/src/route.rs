//! One service's copies, and the choice among them.

use std::{
    sync::{Arc, OnceLock, Weak, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use rayfleet_probe::Health;
use rayfleet_proto::{self as proto, ServiceRef, Tier};
use tokio::sync::{Semaphore, watch};
use tower::retry::budget::TpsBudget;

use crate::{metrics::Traffic, proxy::Settings, release::Release, upstream::Upstream};

/// How many requests at a time may be sent again from a copy that is slow, rather than gone. It may be slow because
/// the service is overloaded, and doubling its requests would then bury the other copies too.
pub const MAX_HEDGES: usize = 16;

/// For requests that broke on a copy which is still there: in any minute, so many and a share of all the requests.
pub const RETRIES_A_MINUTE: u32 = 600;
pub const RETRY_SHARE: f32 = 0.2;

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

#[derive(Default)]
pub struct Route {
    pub source: proto::Route,
    pub backends: Vec<Backend>,
}

#[derive(Clone)]
pub struct Backend {
    pub member: String,
    pub region: Arc<str>,
    pub tier: Tier,
    pub is_doubted: bool,
    pub weight: u32,
    pub upstream: Arc<Upstream>,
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

impl Route {
    /// A copy with this health. The tier decides first, then weights that bind, then the region, then the weights.
    pub fn choose(
        &self,
        health: Health,
        settings: &Settings,
        is_allowed: impl Fn(&Backend) -> bool,
    ) -> Option<&Backend> {
        let is_usable = |backend: &Backend| backend.upstream.fitness() == Some(health) && is_allowed(backend);
        let chosen = self.choose_among(settings, is_usable)?;
        if chosen.upstream.ramp() >= 1.0 || rand::random_bool(chosen.upstream.ramp()) {
            return Some(chosen);
        }
        let can_stand_in = |it: &Backend| matches!(it.tier, Tier::Primary | Tier::Standby) && it.upstream.ramp() >= 1.0;
        self.choose_among(settings, |backend| is_usable(backend) && can_stand_in(backend)).or(Some(chosen))
    }

    fn choose_among(&self, settings: &Settings, is_usable: impl Fn(&Backend) -> bool) -> Option<&Backend> {
        let mut usable: Vec<_> = self.backends.iter().filter(|backend| is_usable(backend)).collect();
        // A tier that this release does not know comes last.
        let rank = |backend: &Backend| (backend.tier == Tier::Unspecified, backend.tier);
        let best = usable.iter().map(|backend| rank(backend)).min()?;
        usable.retain(|backend| rank(backend) == best);
        if let [only] = usable[..] {
            return Some(only);
        }

        let weight = |backend: &&Backend| u64::from(backend.weight.max(1));
        let is_near = |backend: &&Backend| settings.region.as_deref() == Some(&backend.region);
        if !self.source.binding_weights && usable.iter().any(is_near) {
            let is_busy = |backend: &&Backend| backend.upstream.outcomes.lock().is_busy();
            let has_room =
                |it: &&Backend| is_near(it) && !is_busy(it) && it.upstream.in_flight() < settings.spill_above;
            if !usable.iter().any(has_room) {
                return usable
                    .into_iter()
                    .min_by_key(|it| (is_busy(it), it.upstream.in_flight() as u64 * 100 / weight(it)));
            }
            usable.retain(has_room);
        }
        usable.choose_weighted(&mut rand::rng(), weight).ok().copied()
    }

    /// Standbys then take some of the traffic, or are about to.
    pub fn leans_on_standbys(&self) -> bool {
        let primaries = || self.backends.iter().filter(|backend| backend.tier == Tier::Primary);
        primaries().any(|backend| backend.upstream.ramp() < 1.0)
            || (primaries().next().is_some() && primaries().all(|backend| backend.upstream.prober.liveness().failing))
    }

    pub fn hold(&self) -> Duration {
        Duration::from_millis(self.source.hold_millis.into())
    }

    pub fn silence_limit(&self) -> Duration {
        Duration::from_millis(self.source.silence_millis.into())
    }
}
