//! What was decided. It is stored, and holds everything that a restart must not forget.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Desired, Time};

const MAX_FAILURES: usize = 10;
const MAX_CAUSE_BYTES: usize = 1000;
/// A wait that flaps have stretched is at most 2 to this power times as long.
const MAX_DOUBLINGS: u32 = 5;
const FLAPS_FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// By member.
    pub copies: BTreeMap<String, PlannedCopy>,
    pub revisions: Revisions,
    /// By member.
    pub flaps: BTreeMap<String, Flaps>,
    /// The members that get no copy of this service, and until when.
    pub avoided: BTreeMap<String, Time>,
}

impl Plan {
    /// For load balancers that know only roles: a copy is active while it has the traffic.
    pub fn advertised_role(&self, copy: &PlannedCopy) -> Role {
        match copy.role {
            _ if copy.weight > 0 => Role::Active,
            _ if copy.vacating => Role::Draining,
            Role::Active if self.copies.values().any(|other| other.weight > 0) => Role::Standby,
            role => role,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Revisions {
    /// The first whose replicas ran, and from then on the last that was rolled out to the end.
    pub good: Option<u32>,
    pub failures: BTreeMap<u32, Failure>,
    /// The good one's share of errors when the trial of another began. A restart forgets what gateways have counted.
    pub usual_error_percent: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// Of the service. With any other, the revision is tried again.
    pub generation: u32,
    pub cause: String,
}

impl Revisions {
    /// Of the revision that is asked for, if it stands.
    pub fn failure(&self, desired: Desired<'_>) -> Option<&Failure> {
        self.failures.get(&desired.revision).filter(|failure| failure.generation == desired.generation)
    }

    pub(crate) fn note_failure(&mut self, revision: u32, mut failure: Failure) {
        failure.cause.truncate(failure.cause.floor_char_boundary(MAX_CAUSE_BYTES));
        self.failures.insert(revision, failure);
        if self.failures.len() > MAX_FAILURES {
            self.failures.pop_first();
        }
    }
}

/// How often a member's copy has failed while it was relied on, with no long calm in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flaps {
    pub count: u32,
    pub last: Time,
}

impl Flaps {
    pub(crate) fn add(&mut self, now: Time, failback_after: Duration) {
        let is_forgotten = now > self.last + self.stretch(failback_after) + FLAPS_FORGOTTEN_AFTER;
        (self.count, self.last) = (if is_forgotten { 1 } else { self.count.saturating_add(1) }, now);
    }

    pub(crate) fn stretch(self, wait: Duration) -> Duration {
        wait * (1 << self.count.saturating_sub(1).min(MAX_DOUBLINGS))
    }
}

/// What a copy ran before, so that a rollback can return to the very RayCluster that still serves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Previous {
    pub revision: u32,
    pub rebuild: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relocation {
    /// The member of the copy whose place it takes.
    pub from: String,
    /// An index into `rollout.steps`.
    pub step: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PlannedCopy {
    pub role: Role,
    pub reason: Reason,
    pub revision: u32,
    pub capacity_percent: u32,
    /// Its share of the traffic, in percent.
    pub weight: u32,
    pub address: Option<String>,
    pub grpc_address: Option<String>,
    /// Where a gateway can ask its agent to wake it, and how many times that is known to have happened.
    pub wake_address: Option<String>,
    pub wakes: u32,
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
    /// Why it is being replaced although its member is there.
    pub evicted: Option<Reason>,
    /// Since when it has been failing, or its agent has reported a fault.
    pub troubled_since: Option<Time>,
    /// It has failed repeatedly, and until then gets traffic only if no other copy can serve.
    pub rests_until: Option<Time>,
    /// It has run its revision for as long as it had to, or was placed with one that is good.
    pub proven: bool,
    pub baking_since: Option<Time>,
    /// Its traffic is kept elsewhere while its replicas are restarted.
    pub vacating: bool,
    /// Changes whenever it is to start a new RayCluster rather than restart replicas. 0 if it never was.
    pub rebuild: u32,
    pub previous: Option<Previous>,
    pub relocation: Option<Relocation>,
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
    /// Its member is being drained, has been removed, or no longer matches `memberSelector`.
    MemberUnwanted,
    /// It has been failing for `appAfter`.
    ApplicationFailing,
    Unschedulable,
    ManualFailover,
    /// It is starting a new revision, to take another copy's place.
    Relocating,
    Relocated,
    RelocationAbandoned,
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
    pub(crate) fn set_revision(&mut self, revision: u32, good: Option<u32>, rebuilds: bool, goes_back: bool) {
        let before = Previous { revision: self.revision, rebuild: self.rebuild };
        let restored = self.previous.filter(|_| goes_back).map(|previous| previous.rebuild);
        self.rebuild = match restored {
            Some(restored) if restored != self.rebuild => restored,
            _ if rebuilds => self.rebuild.saturating_add(1),
            _ => self.rebuild,
        };
        if good == Some(self.revision) || self.previous.is_none() {
            self.previous = Some(before);
        }
        (self.revision, self.proven) = (revision, false);
        (self.baking_since, self.troubled_since, self.drain_started) = (None, None, None);
    }

    /// The address at which it should answer, if there is one.
    pub fn serving_address(&self) -> Option<&str> {
        self.address.as_deref().filter(|_| self.has_served)
    }

    /// Its address and its agent's, if it has no replicas yet and a gateway may fall back on it.
    pub fn sleeper(&self) -> Option<(&str, &str)> {
        let is_fit_to_wake = !self.has_served && self.proven && !self.given_up && self.role != Role::Draining;
        self.address.as_deref().zip(self.wake_address.as_deref()).filter(|_| is_fit_to_wake)
    }

    /// Its place in the route table, if it has one.
    pub fn route(&self) -> Option<(&str, Tier)> {
        let tier = match (self.weight, self.fit) {
            (1.., _) => Tier::Primary,
            (0, true) if !self.vacating => Tier::Standby,
            (0, _) => Tier::LastResort,
        };
        self.serving_address().filter(|_| self.role != Role::Draining).map(|address| (address, tier))
    }
}
