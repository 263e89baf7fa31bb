//! One copy in a plan, and every way in which it can change.

use rayfleet_resources::names::{ObjectKey, RevisionNumber};
use serde::{Deserialize, Serialize};

use super::{CopySize, Eviction, Incremental, Lifecycle, Overflow, Relocation, Update, is_default};
use crate::{CopyReason, CopyRole, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedCopy {
    pub(crate) lifecycle: Lifecycle,
    pub(crate) update: Update,
    /// Why the copy has its role.
    pub reason: CopyReason,
    pub revision: RevisionNumber,
    /// Changes whenever the copy is to start a new RayCluster rather than restart replicas. 0 if it never was.
    pub rebuild: u32,
    pub(crate) previous: Option<Previous>,
    /// Set while the copy takes its revision in steps.
    #[serde(default, skip_serializing_if = "is_default")]
    pub incremental: Option<Box<Incremental>>,
    pub capacity_percent: u32,
    /// The copy's share of the traffic, in percent.
    pub weight: u32,
    /// The share that a copy without a weight gets while it bakes, so that its revision has requests to answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub canary_percent: u32,
    /// The copy has served a revision that is being rolled back, and has not settled on another yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub runs_failed_revision: bool,
    /// When every gateway had stopped sending it requests, before a removal, a restart or a scale-down.
    pub(crate) drain_started: Option<Time>,
    pub endpoints: Endpoints,
    pub health: CopyHealth,
    pub(crate) failback: Failback,
    #[serde(default, skip_serializing_if = "is_default")]
    pub room: Room,
    /// The services of lower priority whose copies in this member must give way to this one, and are not gone yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preempts: Vec<ObjectKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overflow: Option<Overflow>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: CopySize,
    /// `None` once the copy has started, and if it had to wait for room.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) placed_at: Option<Time>,
}

/// What was known of the room for a copy when it was placed. It is `Seen` once the copy has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Room {
    /// Its pods fit on nodes that exist.
    #[default]
    Seen,
    /// They fit once a declared pool has grown.
    Declared,
    /// They do not fit. They wait there for a node autoscaler, or for other copies to give way.
    Awaited,
}

/// What a copy ran before, so that a rollback can return to the very RayCluster that still serves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Previous {
    pub revision: RevisionNumber,
    pub rebuild: u32,
}

/// Where a copy can be reached, as its agent last reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoints {
    pub address: Option<String>,
    pub grpc_address: Option<String>,
    /// The address of the member ingress, while the copy is still exposed plainly too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_address: Option<String>,
    /// Where a gateway can ask the copy's agent to wake it.
    pub wake_address: Option<String>,
    /// How many times that is known to have happened.
    pub wakes: u32,
    /// The addresses are those of the member's own ingress.
    pub behind_ingress: bool,
    /// How many requests the copy can run at once, or 0 if that is not known.
    pub max_ongoing_requests: u32,
    /// Empty unless there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub applications: Vec<ApplicationRoute>,
}

/// One of a copy's Serve applications.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationRoute {
    pub name: String,
    pub route_prefix: String,
    pub serving: bool,
}

/// What must be remembered of past observations. Any of it can change in any state of the lifecycle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CopyHealth {
    /// Some probe of the copy's present address has been answered.
    pub reached: bool,
    /// The copy has run replicas since it last had no capacity. Until then, not serving means starting.
    pub has_served: bool,
    /// The copy could serve at its last conclusive verdict.
    pub can_serve: bool,
    /// The copy's member has been away for so long that the copy does not count until the member is back.
    pub given_up: bool,
    /// Since when the copy has been failing, or its agent has reported a fault.
    pub unhealthy_since: Option<Time>,
    /// The copy has failed repeatedly, and until then gets traffic only if no other copy can serve.
    pub backoff_until: Option<Time>,
    /// The copy has been given a fresh RayCluster because it fails its requests, and has not served since.
    pub was_rebuilt: bool,
}

/// A copy's claim to get its place back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Failback {
    /// The copy lost its place through a failure, and has not been given one again.
    pub displaced: bool,
    /// Since when the copy has served while waiting for failback.
    pub steady_since: Option<Time>,
}

/// Gateways use the first tier in which a copy answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Primary,
    Standby,
    LastResort,
}

/// A copy that runs in a member although the stored plan does not have it, as happens after a restore.
pub struct RunningCopy {
    pub is_active: bool,
    pub revision: RevisionNumber,
    pub rebuild: u32,
    pub capacity_percent: u32,
    /// `None` if the copy does not serve.
    pub serving_address: Option<String>,
}

pub(crate) struct NewRevision {
    pub revision: RevisionNumber,
    pub rebuild: u32,
    /// What a rollback would return to.
    pub previous: Previous,
    /// `None` if the copy takes the revision in one step.
    pub incremental: Option<Box<Incremental>>,
}

impl PlannedCopy {
    pub(crate) fn new(
        lifecycle: Lifecycle,
        update: Update,
        reason: CopyReason,
        revision: RevisionNumber,
        capacity_percent: u32,
    ) -> Self {
        Self {
            lifecycle,
            update,
            reason,
            revision,
            rebuild: 0,
            previous: None,
            incremental: None,
            capacity_percent,
            weight: 0,
            canary_percent: 0,
            runs_failed_revision: false,
            drain_started: None,
            endpoints: Endpoints::default(),
            health: CopyHealth::default(),
            failback: Failback::default(),
            room: Room::Seen,
            preempts: Vec::new(),
            overflow: None,
            size: CopySize::default(),
            placed_at: None,
        }
    }

    /// Takes a running copy into a plan as it is.
    pub fn adopt(running: RunningCopy) -> Self {
        let lifecycle = Lifecycle::in_service(running.is_active);
        Self {
            rebuild: running.rebuild,
            health: CopyHealth {
                has_served: running.serving_address.is_some(),
                ..CopyHealth::default()
            },
            endpoints: Endpoints {
                address: running.serving_address,
                ..Endpoints::default()
            },
            ..Self::new(
                lifecycle,
                Update::Proven,
                CopyReason::Placed,
                running.revision,
                running.capacity_percent,
            )
        }
    }

    pub fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    pub fn update(&self) -> Update {
        self.update
    }

    pub fn role(&self) -> CopyRole {
        self.lifecycle.role()
    }

    pub fn is_active(&self) -> bool {
        self.role() == CopyRole::Active
    }

    /// Whether the copy has left the route table. That includes a copy that is being removed.
    pub fn is_draining(&self) -> bool {
        self.role() == CopyRole::Draining
    }

    pub fn is_removing(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Removing { .. })
    }

    pub fn eviction(&self) -> Option<Eviction> {
        self.lifecycle.eviction()
    }

    pub fn relocation(&self) -> Option<&Relocation> {
        match &self.lifecycle {
            Lifecycle::Relocating(relocation) => Some(relocation),
            _ => None,
        }
    }

    pub fn is_relocating(&self) -> bool {
        self.relocation().is_some()
    }

    /// Whether the copy lost its place through a failure, and has not been given one again.
    pub fn is_displaced(&self) -> bool {
        self.failback.displaced
    }

    pub fn awaits_room(&self) -> bool {
        self.room == Room::Awaited
    }

    pub fn is_added_for_overflow(&self) -> bool {
        self.overflow.is_some_and(|overflow| overflow.is_added)
    }

    /// Whether the plan sends it requests, if only as a canary.
    pub fn gets_requests(&self) -> bool {
        self.weight > 0 || self.canary_percent > 0
    }

    pub fn is_proven(&self) -> bool {
        self.update.is_proven()
    }

    /// Whether the copy's traffic is kept elsewhere so that its replicas can restart.
    pub fn is_vacating(&self) -> bool {
        self.update.is_vacating()
    }

    /// The revision that answers at the copy's address. `None` while that is changing.
    pub fn revision_at_address(&self) -> Option<RevisionNumber> {
        match &self.incremental {
            Some(update) => (update.new_cluster.is_some() && !update.split.may_switch).then_some(update.old.revision),
            None if matches!(self.update, Update::Deploying { .. }) => None,
            None => Some(self.revision),
        }
    }

    pub fn baking_since(&self) -> Option<Time> {
        match self.update {
            Update::Baking { since, .. } => Some(since),
            _ => None,
        }
    }

    /// The address at which the copy should answer. `None` until it has run replicas.
    pub fn serving_address(&self) -> Option<&str> {
        if self.health.has_served {
            self.endpoints.address.as_deref()
        } else {
            None
        }
    }

    /// Whether some of the copy's applications answer and others do not. Gateways then judge each by itself.
    pub fn serves_in_part(&self) -> bool {
        let any = |serving| self.endpoints.applications.iter().any(|it| it.serving == serving);
        self.capacity_percent > 0 && !self.health.given_up && any(true) && any(false)
    }

    /// The copy's address and its wake address, if it has no replicas yet and a gateway may wake it.
    pub fn warm_standby(&self) -> Option<(&str, &str)> {
        if self.health.has_served || self.health.given_up || !self.is_proven() || self.is_draining() {
            return None;
        }
        self.endpoints
            .address
            .as_deref()
            .zip(self.endpoints.wake_address.as_deref())
    }

    /// Gateways report on a warm standby only while it is about to change its address.
    pub fn is_probed_by_gateways(&self) -> bool {
        self.route().is_some() || (self.warm_standby().is_some() && self.endpoints.next_address.is_some())
    }

    /// The copy's address and tier in the route table. `None` if it is not routed.
    pub fn route(&self) -> Option<(&str, Tier)> {
        if self.is_draining() {
            return None;
        }
        let tier = if self.gets_requests() {
            Tier::Primary
        } else if self.health.can_serve && !self.is_vacating() && !self.runs_failed_revision {
            Tier::Standby
        } else {
            Tier::LastResort
        };
        let address = self.endpoints.address.as_deref()?;
        (self.health.has_served || self.serves_in_part()).then_some((address, tier))
    }
}

/// The transitions.
impl PlannedCopy {
    /// For a copy that is ahead of a restored store: it takes `revision` in the RayCluster that it already has.
    pub fn catch_up(&mut self, revision: RevisionNumber, rebuild: u32) {
        self.revision = revision;
        self.rebuild = rebuild;
        self.incremental = None;
    }

    pub(crate) fn promote(&mut self, reason: CopyReason) {
        self.lifecycle.assign(true);
        self.failback.displaced = false;
        self.begin_role(reason);
    }

    pub(crate) fn make_standby(&mut self, reason: CopyReason) {
        self.lifecycle.assign(false);
        self.begin_role(reason);
    }

    pub(crate) fn drain(&mut self, reason: CopyReason) {
        if !self.is_draining() {
            self.lifecycle.drain();
            self.update.set_vacating(false);
            self.weight = 0;
            self.canary_percent = 0;
            self.begin_role(reason);
        }
    }

    fn begin_role(&mut self, reason: CopyReason) {
        self.reason = reason;
        self.failback.steady_since = None;
        self.drain_started = None;
    }

    pub(crate) fn remove(&mut self) {
        self.lifecycle.remove();
    }

    pub(crate) fn evict(&mut self, cause: Eviction) {
        self.lifecycle.evict(cause);
    }

    /// A copy that has lost its role meanwhile may claim it back.
    pub(crate) fn cancel_eviction(&mut self) {
        self.lifecycle.cancel_eviction();
        self.failback.displaced = !self.is_active();
    }

    /// Each step of a relocation has its own bake.
    pub(crate) fn advance_relocation(&mut self, now: Time) {
        self.lifecycle.advance_relocation();
        self.update.bake_from(now);
    }

    pub(crate) fn end_relocation(&mut self) {
        self.lifecycle.end_relocation();
    }

    pub(crate) fn set_vacating(&mut self, is_vacating: bool) {
        self.update.set_vacating(is_vacating);
    }

    pub(crate) fn deploy(&mut self, new: NewRevision) {
        self.update.deploy();
        self.revision = new.revision;
        self.rebuild = new.rebuild;
        self.previous = Some(new.previous);
        self.incremental = new.incremental;
        self.health.unhealthy_since = None;
        self.drain_started = None;
    }

    /// The same revision, in a fresh RayCluster. A rollback must not take that for an update that it can undo.
    pub(crate) fn rebuild(&mut self) {
        self.rebuild = self.rebuild.saturating_add(1);
        if let Some(previous) = &mut self.previous {
            previous.rebuild = self.rebuild;
        }
        self.health.was_rebuilt = true;
    }

    pub(crate) fn start_bake(&mut self, now: Time) {
        self.update.bake_from(now);
    }

    /// The copy must prove its revision from the start.
    pub fn reset_bake(&mut self) {
        self.update.deploy();
    }

    pub(crate) fn prove(&mut self) {
        self.update.prove();
    }

    pub(crate) fn set_weight(&mut self, weight: u32) {
        self.weight = weight;
        if weight > 0 {
            self.drain_started = None;
        }
    }

    pub(crate) fn set_canary_percent(&mut self, percent: u32) {
        self.canary_percent = percent;
        if percent > 0 {
            self.drain_started = None;
        }
    }

    pub(crate) fn scale(&mut self, capacity_percent: u32) {
        self.capacity_percent = capacity_percent;
        self.drain_started = None;
        if capacity_percent == 0 {
            self.health.has_served = false;
            self.health.can_serve = false;
        }
    }

    pub(crate) fn mark_started(&mut self) {
        self.room = Room::Seen;
        self.placed_at = None;
    }

    /// A gateway has had the agent start all replicas.
    pub(crate) fn wake(&mut self) {
        self.capacity_percent = 100;
    }

    pub(crate) fn set_endpoints(&mut self, endpoints: Endpoints) {
        // An agent moves to the next address only once the gateways have reached it.
        let is_next = endpoints.address.is_some() && endpoints.address == self.endpoints.next_address;
        if endpoints.address != self.endpoints.address && !is_next {
            self.health.reached = false;
        }
        self.endpoints = endpoints;
    }

    pub(crate) fn set_health(&mut self, health: CopyHealth) {
        self.health = health;
        self.failback.displaced |= health.given_up;
    }
}
