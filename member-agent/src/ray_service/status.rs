//! A RayService's status, as a pure function of what was observed.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use rayfleet_resources::ray::{
    ClusterServeStatus, READY, RayService, RayServiceStatus, SERVING, SETTLED, UPGRADE_IN_PROGRESS,
};

use super::health::Health;
use crate::kubernetes::conditions::{self, Conditions};

/// What one pass found.
#[derive(Default)]
pub struct Seen {
    pub active: Option<Health>,
    pub pending: Option<Health>,
    /// A reason and a message for something that stops the spec from being carried out.
    pub obstacle: Option<(&'static str, String)>,
}

impl Seen {
    /// The RayCluster that is meant to run the current spec.
    fn newest(&self) -> Option<&Health> {
        self.pending.as_ref().or(self.active.as_ref())
    }

    pub fn is_changing(&self) -> bool {
        self.newest().is_some_and(|health| matches!(health.reason, "SubmittingConfig" | "Deploying"))
    }
}

fn describe(health: Option<&Health>) -> ClusterServeStatus {
    health.map_or_else(ClusterServeStatus::default, |health| ClusterServeStatus {
        ray_cluster_name: health.cluster.clone(),
        application_statuses: health.applications.clone(),
    })
}

pub fn has_served(service: &RayService) -> bool {
    let ready = service.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
    ready.is_some_and(|ready| ready.reason != "Initializing")
}

/// The status to write, or nothing if the stored one is still right.
pub fn next(service: &RayService, seen: &Seen, now: Timestamp) -> Option<RayServiceStatus> {
    let before = service.status.clone().unwrap_or_default();
    let mut conditions = Conditions::after(&before.conditions, now);
    let absent = Health::absent("", "Initializing", "there is no RayCluster yet");
    let active = seen.active.as_ref().unwrap_or(&absent);

    let is_ready = active.endpoints > 0;
    let reason = match (is_ready, has_served(service)) {
        (true, _) => "NonZeroServeEndpoints",
        (false, false) => "Initializing",
        (false, true) => "ZeroServeEndpoints",
    };
    conditions.set(READY, is_ready, reason, "");
    let is_upgrading = seen.active.is_some() && seen.pending.is_some();
    let reason = if is_upgrading { "BothActivePendingClustersExist" } else { "NoPendingCluster" };
    conditions.set(UPGRADE_IN_PROGRESS, is_upgrading, reason, "");

    // It starts to serve when every application does. Adding one later does not stop the others from serving.
    let goes_on_serving = conditions::holds(&before.conditions, SERVING) && active.can_answer && !active.has_outage;
    let (reason, message) = match (active.all_answer || goes_on_serving, is_ready) {
        (true, true) => ("ReplicasRunning", ""),
        (true, false) => ("NoEndpoint", "replicas run, but no proxy is ready"),
        (false, _) if active.is_settled => ("NoCapacity", "target_capacity is 0"),
        (false, _) => (active.reason, &*active.message),
    };
    conditions.set(SERVING, reason == "ReplicasRunning", reason, message);

    let newest = seen.newest().unwrap_or(&absent);
    let (reason, message) = match &seen.obstacle {
        Some((reason, message)) => (*reason, message.as_str()),
        None if !newest.is_settled => (newest.reason, &*newest.message),
        None if is_upgrading => ("NoEndpoint", "the new RayCluster has no ready proxy"),
        None => ("ConfigRunning", ""),
    };
    conditions.set(SETTLED, reason == "ConfigRunning", reason, message);

    let status = RayServiceStatus {
        active_service_status: describe(seen.active.as_ref()),
        pending_service_status: describe(seen.pending.as_ref()),
        conditions: conditions.list,
        num_serve_endpoints: active.endpoints.try_into().unwrap_or(i32::MAX),
        service_status: if is_ready { "Running".to_owned() } else { String::new() },
        observed_generation: service.metadata.generation.unwrap_or_default(),
        last_update_time: before.last_update_time.clone(),
    };
    (status != before).then_some(RayServiceStatus { last_update_time: Some(Time(now)), ..status })
}
