//! How an incremental upgrade divides a RayService between its two RayClusters.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Each percentage scales a RayCluster's `target_capacity` and its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Split {
    /// For the RayCluster that the Services select.
    pub old_percent: u32,
    /// For the one that runs the spec.
    pub new_percent: u32,
    /// The Services may now move to the new RayCluster.
    pub may_switch: bool,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            old_percent,
            new_percent,
            ..
        } = self;
        write!(
            f,
            "the new RayCluster at {new_percent}%, and the old one at {old_percent}%"
        )
    }
}
