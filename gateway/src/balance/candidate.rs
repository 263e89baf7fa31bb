//! What the balancer knows of one copy.

use std::{sync::Arc, time::Duration};

use rayfleet_probe::Health;
use rayfleet_proto::Tier;

use crate::{message::RequestKind, outlier::Standing, routing::RequestAttributes};

/// A copy that has recovered gets its whole share only after this.
pub const RAMP_UP_TIME: Duration = Duration::from_secs(10);

/// Whether a copy can take a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyState {
    Healthy,
    /// The copy passes its probes, but its last requests have failed. It shares its traffic with another copy.
    Suspect,
    /// The copy passes its probes, but fails the requests that another copy answers.
    Outlier,
    /// The copy passes its probes, but the control plane suspects that its replicas are dead.
    Doubted,
    /// The first probe has not finished.
    Unprobed,
    /// The copy has broken too many connections in a row, although no probe has failed.
    Ejected,
    /// The copy takes connections, but its probe is late.
    Slow,
    /// The copy answers its probes with an error, as an ingress with nothing behind it does.
    Erroring,
    /// The copy takes no new connections.
    Down,
    /// The copy is a warm standby that has not been woken.
    Asleep,
}

/// Everything that decides a [`CopyState`].
#[derive(Default)]
pub struct Signals {
    pub probe: Health,
    pub probe_got_error: bool,
    pub is_asleep: bool,
    pub is_ejected: bool,
    pub is_doubted: bool,
    pub standing: Standing,
}

impl From<Signals> for CopyState {
    fn from(signals: Signals) -> Self {
        if signals.is_asleep {
            return Self::Asleep;
        }
        match signals.probe {
            Health::Refusing | Health::Unreachable => Self::Down,
            Health::Degraded if signals.probe_got_error => Self::Erroring,
            Health::Degraded => Self::Slow,
            Health::Unknown | Health::Healthy if signals.is_ejected => Self::Ejected,
            Health::Unknown => Self::Unprobed,
            Health::Healthy => match signals.standing {
                Standing::Outlier | Standing::Failing => Self::Outlier,
                _ if signals.is_doubted => Self::Doubted,
                Standing::Suspect => Self::Suspect,
                Standing::Good => Self::Healthy,
            },
        }
    }
}

pub struct Candidate<'a> {
    pub member: &'a Arc<str>,
    pub state: CopyState,
    pub tier: Tier,
    /// Copies that were added for overflow are filled in this order, so that the last one can go when it is idle.
    pub overflow_rank: u32,
    pub region: &'a str,
    pub weight: u32,
    pub has_grpc_port: bool,
    /// 0 if it is not known.
    pub revision: u32,
    pub load: Load,
}

impl Candidate<'_> {
    /// The plan wants no request there.
    pub fn is_last_resort(&self) -> bool {
        self.tier == Tier::LastResort
    }

    /// Whether the copy has the port and the revision that the request needs.
    pub fn suits(&self, request: &RequestAttributes) -> bool {
        self.has_port(request) && request.revision.is_none_or(|revision| revision == self.revision)
    }

    pub(super) fn has_port(&self, request: &RequestAttributes) -> bool {
        request.kind != RequestKind::Grpc || self.has_grpc_port
    }
}

/// How much more a copy should be given. This never makes it unusable.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub in_flight: usize,
    /// The number of requests at which the copy is full, or `None` if that is not known.
    pub limit: Option<usize>,
    /// The time since the copy recovered, or `None` if it has never been failing.
    pub since_recovery: Option<Duration>,
}

impl Load {
    pub fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.in_flight >= limit)
    }

    pub fn is_ramping_up(&self) -> bool {
        self.ramp() < 1.0
    }

    /// The part of its share that the copy should get now, from 0 to 1.
    pub(super) fn ramp(&self) -> f64 {
        self.since_recovery
            .map_or(1.0, |time| time.div_duration_f64(RAMP_UP_TIME).min(1.0))
    }
}
