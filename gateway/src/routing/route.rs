//! One version of a service's entry in the route table.

use std::{sync::Arc, time::Duration};

use rayfleet_probe::{Address, Health};
use rayfleet_proto::{self as proto, Tier};

use super::applications::{Application, Applications};
use crate::upstream::Upstream;

#[derive(Default)]
pub struct Route {
    /// The route as the control plane sent it.
    pub config: proto::Route,
    pub backends: Vec<Backend>,
    pub applications: Applications,
}

/// What the plan says of one copy. The `upstream` outlives a change of these.
pub struct Backend {
    pub region: String,
    pub tier: Tier,
    pub overflow_rank: u32,
    pub weight: u32,
    /// The control plane suspects that the copy's replicas are dead, even if its proxy passes the probes.
    pub(super) is_doubted: bool,
    /// How many requests the copy can run at once. `None` if that is not known.
    pub max_ongoing_requests: Option<usize>,
    pub upstream: Arc<Upstream>,
}

impl Backend {
    /// Whether the copy has replicas, passes its probes, and is not doubted.
    pub fn is_sound(&self) -> bool {
        self.upstream.health() == Health::Healthy && !self.upstream.is_asleep() && !self.is_doubted
    }

    pub fn is_doubted_for(&self, application: &Application) -> bool {
        self.is_doubted || application.is_down_in(&self.upstream.member)
    }
}

impl Route {
    /// How many requests all copies can run at once. `None` if that is known of none.
    pub fn capacity(&self) -> Option<usize> {
        let limits = self.backends.iter().filter_map(|backend| backend.max_ongoing_requests);
        limits.reduce(usize::saturating_add)
    }

    /// How long a request may wait while no copy can serve.
    pub fn hold(&self) -> Duration {
        Duration::from_millis(self.config.hold_millis.into())
    }

    /// How long a copy may be unreachable before its requests are given up.
    pub fn silence_limit(&self) -> Duration {
        Duration::from_millis(self.config.silence_millis.into())
    }

    /// How long a copy may take to begin a response. `None` if it may take any time.
    pub fn response_timeout(&self) -> Option<Duration> {
        let millis = self.config.response_timeout_millis;
        (millis > 0).then(|| Duration::from_millis(millis.into()))
    }

    /// How long a token stream may go without a token. A stream that outlasts its service keeps to the default.
    pub fn stream_idle_timeout(&self) -> Duration {
        let millis = self.config.open_ai.as_ref().map(|api| api.stream_idle_millis);
        Duration::from_millis(millis.unwrap_or(120_000).into())
    }

    /// Each warm standby, with the address of its member's agent.
    pub fn warm_standbys(&self) -> impl Iterator<Item = (&Upstream, &Address)> {
        self.backends
            .iter()
            .filter_map(|backend| Some((&*backend.upstream, backend.upstream.addresses.wake.as_ref()?)))
    }
}
