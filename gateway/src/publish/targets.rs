//! Where DNS and an HTTPRoute should send a service's traffic. Both get the same answer.

use std::net::SocketAddr;

use rayfleet_probe::Scheme;
use rayfleet_proto::Tier;

use crate::routing::{Backend, Route};

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub member: String,
    /// At 0 the copy gets no traffic, and is only kept ready to.
    pub weight: u32,
    /// Sorted, and never empty.
    pub sockets: Vec<SocketAddr>,
    pub is_tls: bool,
    /// The host that the member's own ingress controller needs in each request.
    pub host: Option<String>,
}

/// Only a gateway can pass the member ingress.
pub fn is_plain(backend: &Backend) -> bool {
    matches!(backend.upstream.addresses.http.scheme(), Scheme::Http | Scheme::Https)
}

fn is_candidate(backend: &&Backend) -> bool {
    is_plain(backend) && backend.tier != Tier::Asleep
}

/// Whether a copy that the plan gives traffic has not been probed yet. Its failure may then be as likely as its health.
pub fn is_undecided(route: &Route) -> bool {
    let mut primaries = route
        .backends
        .iter()
        .filter(is_candidate)
        .filter(|it| it.tier == Tier::Primary);
    primaries.any(|backend| backend.upstream.prober.status().answers().is_none())
}

/// The copies that answer their probes. Those of the best tier have the weight.
pub async fn of(route: &Route) -> Vec<Target> {
    let mut answering = Vec::new();
    for backend in route.backends.iter().filter(is_candidate) {
        let upstream = &backend.upstream;
        // Its requests do not pass here, and an idle copy would be probed slowly.
        if backend.tier == Tier::Primary {
            upstream.prober.mark_in_use();
        }
        if upstream.prober.status().answers() != Some(true) {
            continue;
        }
        let mut sockets = upstream.http.resolved().await.unwrap_or_default();
        sockets.sort();
        sockets.dedup();
        if !sockets.is_empty() {
            answering.push((backend, sockets));
        }
    }
    let rank = |backend: &Backend| (backend.tier, backend.weight == 0, backend.overflow_rank);
    let best = answering.iter().map(|(backend, _)| rank(backend)).min();
    let targets = answering.into_iter().map(|(backend, sockets)| {
        let addresses = &backend.upstream.addresses;
        Target {
            member: backend.upstream.member_name().to_owned(),
            weight: if Some(rank(backend)) == best {
                backend.weight.max(1)
            } else {
                0
            },
            sockets,
            is_tls: addresses.http.scheme() == Scheme::Https,
            host: addresses
                .is_ingress
                .then(|| addresses.http.host_and_port().0.to_owned()),
        }
    });
    targets.collect()
}
