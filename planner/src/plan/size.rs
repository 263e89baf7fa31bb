//! How large a service is now, and how large each copy is kept.

use rayfleet_resources::ray::sizing::MinReplicas;
use serde::{Deserialize, Serialize};

use crate::Time;

/// The size that a whole copy needs for today's load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Demand {
    /// Only the autoscaled deployments.
    pub replicas: MinReplicas,
    /// Since when some deployment has run with fewer replicas than that.
    pub lower_since: Option<Time>,
}

/// What the fleet has measured, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StartupTimes {
    /// For a replica of the slowest deployment.
    pub replica: Option<u32>,
    /// From a copy's placement until it serves.
    pub copy: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CopySize {
    pub(crate) mode: SizeMode,
    /// An entry stays when it falls to 0. Without it, Ray would go back to the deployment's `initial_replicas`.
    pub min_replicas: MinReplicas,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub(crate) enum SizeMode {
    /// The copy's own requests decide its size.
    #[default]
    Autoscaled,
    /// The copy is kept at the service's demand, since its own requests do not show that.
    Following,
    /// The copy has just got its load, and keeps its size until Ray's autoscaler has seen enough of that.
    Holding { until: Time },
}

/// A standby that runs at full capacity because the other copies are full.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Overflow {
    /// From 1, in the order in which the copies were called on.
    pub rank: u32,
    /// The copy comes on top of those that the spec asks for.
    pub is_added: bool,
    /// When the copy had reached its size.
    pub ready_at: Option<Time>,
    /// Since when the copies before it have had room.
    pub calm_since: Option<Time>,
}
