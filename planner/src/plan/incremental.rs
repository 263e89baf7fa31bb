//! An update that a copy takes in steps, with two RayClusters side by side.

use rayfleet_resources::{names::RevisionNumber, ray::Split};
use serde::{Deserialize, Serialize};

use super::Previous;
use crate::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incremental {
    /// What the old RayCluster runs. The new one runs the copy's revision.
    pub(crate) old: Previous,
    pub split: Split,
    /// The new RayCluster's share of the copy's traffic.
    pub traffic_percent: u32,
    /// `None` until the new RayCluster has reached its first step.
    pub new_cluster: Option<NewCluster>,
    /// When every gateway had stopped sending requests to a new RayCluster that is being given up.
    pub(crate) drain_started: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewCluster {
    /// The name by which the member ingress knows it.
    pub name: String,
    /// How many requests it can run at once, or 0 if that is not known.
    pub max_ongoing_requests: u32,
}

impl Incremental {
    pub(crate) fn first_step(old: Previous, surge_percent: u32) -> Self {
        Self {
            old,
            split: Split {
                old_percent: 100,
                new_percent: surge_percent,
                may_switch: false,
            },
            traffic_percent: 0,
            new_cluster: None,
            drain_started: None,
        }
    }

    pub fn old_revision(&self) -> RevisionNumber {
        self.old.revision
    }
}
