//! One service's copies, and the choice among them.

use std::{sync::Arc, time::Duration};

use rand::seq::IndexedRandom;
use rayfleet_probe::Health;
use rayfleet_proto::{self as proto, Tier};

use crate::{proxy::Settings, upstream::Upstream};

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
