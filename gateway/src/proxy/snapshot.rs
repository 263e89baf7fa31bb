//! Reads the live state of copies into the plain values that the balancer takes.

use tokio::time::Instant;

use crate::{
    balance::{Candidate, Load, Signals},
    routing::{Application, Backend, Route},
};

/// One candidate for each backend, in the same order.
pub fn candidates<'a>(route: &'a Route, application: &Application, now: Instant) -> Vec<Candidate<'a>> {
    let candidate = |backend| candidate(backend, application, now);
    route.backends.iter().map(candidate).collect()
}

/// Notes for the control plane which copies a new request has found without room.
pub fn record_full_copies(route: &Route, candidates: &[Candidate<'_>]) {
    for (backend, candidate) in route.backends.iter().zip(candidates) {
        if candidate.load.is_full() {
            backend.upstream.outcomes.lock().record_full();
        }
    }
}

fn candidate<'a>(backend: &'a Backend, application: &Application, now: Instant) -> Candidate<'a> {
    let upstream = &backend.upstream;
    let standing = application.outliers.lock().standing(&upstream.member);
    let status = upstream.prober.status();
    let outcomes = upstream.outcomes.lock();
    let signals = Signals {
        probe: status.health,
        probe_got_error: status.got_error,
        is_asleep: upstream.is_asleep(),
        is_ejected: outcomes.is_ejected(now),
        is_doubted: backend.is_doubted_for(application),
        standing,
    };
    let limits = [backend.max_ongoing_requests, outcomes.busy_at(now)];
    Candidate {
        member: &upstream.member,
        state: signals.into(),
        tier: backend.tier,
        overflow_rank: backend.overflow_rank,
        region: &backend.region,
        weight: backend.weight,
        has_grpc_port: upstream.addresses.grpc.is_some(),
        revision: upstream.revision(),
        load: Load {
            in_flight: upstream.in_flight(),
            limit: limits.into_iter().flatten().min(),
            since_recovery: status.recovered_at.map(|at| now.saturating_duration_since(at)),
        },
    }
}
