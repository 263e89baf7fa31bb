//! What was decided. It is stored, and holds everything that a restart must not forget.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// By member.
    pub copies: BTreeMap<String, PlannedCopy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedCopy {
    pub role: Role,
    pub reason: Reason,
    pub revision: u32,
    pub capacity_percent: u32,
    /// Its share of the traffic, in percent.
    pub weight: u32,
    pub address: Option<String>,
    /// Some probe of `address` has been answered.
    pub reached: bool,
    /// It has run replicas since it last had no capacity. Until then, not serving means starting.
    pub has_served: bool,
    /// It could serve when its witnesses last had a clear word on it.
    pub fit: bool,
    /// Its member has been away for so long that it no longer counts as one of the service's copies.
    pub given_up: bool,
    /// It lost its place through its member's fault, and has not been given one again.
    pub displaced: bool,
    /// Since when it has served while waiting for failback.
    pub steady_since: Option<Time>,
    /// When every gateway had stopped sending it requests.
    pub drain_started: Option<Time>,
    /// Its agent is told to delete it. There is no way back.
    pub removing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Active,
    #[default]
    Standby,
    Draining,
}

/// Why a copy has its role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The service asked for more copies than it had.
    #[default]
    Placed,
    /// It was started in place of a copy whose member was lost.
    Replacement,
    /// It took over from another copy.
    Promoted,
    MemberLost,
    /// Its member came back before its replacement could serve.
    MoveCancelled,
    /// Its member is preferred, and has been steady again for `failbackAfter`.
    FailedBack,
    /// Another copy has a better claim to be active.
    Superseded,
    /// The service has all the copies that it asks for without this one.
    Surplus,
    ServiceDeleted,
}

/// Gateways use the first tier in which a copy answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Primary,
    Standby,
    LastResort,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Standby => "standby",
            Self::Draining => "draining",
        }
    }
}

impl PlannedCopy {
    /// The address at which it should answer, if there is one.
    pub fn serving_address(&self) -> Option<&str> {
        self.address.as_deref().filter(|_| self.has_served)
    }

    /// Its place in the route table, if it has one.
    pub fn route(&self) -> Option<(&str, Tier)> {
        let tier = match (self.weight, self.fit) {
            (1.., _) => Tier::Primary,
            (0, true) => Tier::Standby,
            (0, false) => Tier::LastResort,
        };
        self.serving_address().filter(|_| self.role != Role::Draining).map(|address| (address, tier))
    }
}
