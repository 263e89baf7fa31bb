//! Reads the live state of copies into the plain values that the balancer takes.

use tokio::time::Instant;

use crate::{
    balance::{Candidate, Load, Signals},
    outlier::Standing,
    routing::{Backend, Route, Service},
};

/// One candidate for each backend, in the same order.
pub fn candidates<'a>(service: &Service, route: &'a Route, now: Instant) -> Vec<Candidate<'a>> {
    let standing = |backend: &Backend| service.outliers.lock().standing(&backend.upstream.member);
    let candidate = |backend| candidate(backend, standing(backend), now);
    route.backends.iter().map(candidate).collect()
}

fn candidate(backend: &Backend, standing: Standing, now: Instant) -> Candidate<'_> {
    let upstream = &backend.upstream;
    let status = upstream.prober.status();
    let outcomes = upstream.outcomes.lock();
    let signals = Signals {
        probe: status.health,
        probe_got_error: status.got_error,
        is_asleep: upstream.is_asleep(),
        is_ejected: outcomes.is_ejected(now),
        is_doubted: backend.is_doubted,
        standing,
    };
    let limits = [backend.max_ongoing_requests, outcomes.busy_at(now)];
    Candidate {
        member: &upstream.member,
        state: signals.into(),
        tier: backend.tier,
        region: &backend.region,
        weight: backend.weight,
        has_grpc_port: upstream.addresses.grpc.is_some(),
        load: Load {
            in_flight: upstream.in_flight(),
            limit: limits.into_iter().flatten().min(),
            since_recovery: status.recovered_at.map(|at| now.saturating_duration_since(at)),
        },
    }
}
