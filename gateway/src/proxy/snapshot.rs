//! Reads the live state of copies into the plain values that the balancer and the retry state machine take.

use std::sync::{Arc, Weak};

use rayfleet_probe::Health;
use tokio::time::Instant;

use crate::{
    balance::{Candidate, Load, Signals},
    retry::Outlook,
    routing::{Backend, Route},
    upstream::Upstream,
};

/// One candidate for each backend, in the same order.
pub fn candidates(route: &Route, now: Instant) -> Vec<Candidate<'_>> {
    route.backends.iter().map(|backend| candidate(backend, now)).collect()
}

fn candidate(backend: &Backend, now: Instant) -> Candidate<'_> {
    let upstream = &backend.upstream;
    let status = upstream.prober.status();
    let outcomes = upstream.outcomes.lock();
    let signals = Signals {
        probe: status.health,
        probe_got_error: status.got_error,
        is_asleep: upstream.is_asleep(),
        is_ejected: outcomes.is_ejected(now),
        is_doubted: backend.is_doubted,
    };
    Candidate {
        member: &upstream.member,
        state: signals.into(),
        tier: backend.tier,
        region: &backend.region,
        weight: backend.weight,
        has_grpc_port: upstream.addresses.grpc.is_some(),
        load: Load {
            in_flight: upstream.in_flight(),
            is_busy: outcomes.is_busy(now),
            since_recovery: status.recovered_at.map(|at| now.saturating_duration_since(at)),
        },
    }
}

/// The copy that a request was last sent to in each member. Such a copy may have left the route since.
#[derive(Default)]
pub struct Recipients(Vec<(Arc<str>, Weak<Upstream>)>);

impl Recipients {
    pub fn record(&mut self, upstream: &Arc<Upstream>) {
        self.0.retain(|(member, _)| *member != upstream.member);
        self.0.push((upstream.member.clone(), Arc::downgrade(upstream)));
    }

    pub fn outlooks(&self, route: &Route) -> Vec<(&str, Outlook)> {
        self.0
            .iter()
            .map(|(member, upstream)| (&**member, outlook(upstream, route)))
            .collect()
    }
}

fn outlook(upstream: &Weak<Upstream>, route: &Route) -> Outlook {
    let Some(upstream) = upstream.upgrade() else {
        return Outlook::Down;
    };
    let is_doubted = route
        .backends
        .iter()
        .any(|backend| backend.is_doubted && backend.upstream.member == upstream.member);
    match upstream.health() {
        Health::Refusing | Health::Unreachable => Outlook::Down,
        Health::Degraded => Outlook::Degraded,
        Health::Unknown | Health::Healthy if is_doubted => Outlook::Doubted,
        Health::Unknown | Health::Healthy => Outlook::Good,
    }
}
