//! The decisions that span services: whose turn it is, and whose capacity is whose.
//!
//! Planning one service only reads the [`crate::Fleet`]. Whatever weighs one service against another belongs here.

mod failure_simulation;
mod pinned;
mod reservations;

use std::cmp::Reverse;

pub use failure_simulation::{FailureSimulation, simulate_failure};
pub use pinned::place_pinned_cluster;
use rayfleet_resources::fleet::FleetServiceSpec;

/// Services that are planned together go in this order, lowest first. The first field that differs decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PlanningOrder {
    priority: Reverse<i32>,
    /// A service that is down without a new copy comes before one that would only lack a standby.
    has_several_copies: bool,
}

impl PlanningOrder {
    pub fn of(spec: &FleetServiceSpec) -> Self {
        Self {
            priority: Reverse(spec.placement.priority),
            has_several_copies: spec.placement.wanted_copies() > 1,
        }
    }
}
