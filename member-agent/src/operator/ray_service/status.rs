//! A RayService's status, as a pure function of what was observed.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use rayfleet_reasons::member::{RayServiceReason, UnhealthyReason};
use rayfleet_resources::ray::{
    ClusterServeStatus, DISRUPTED, READY, RayService, RayServiceStatus, SERVING, SETTLED, SHORT_OF_REPLICAS, SUSPENDED,
    SUSPENDING, Split, UPGRADE_IN_PROGRESS,
};

use crate::{
    kubernetes::conditions::{self, Conditions},
    serve::health::{Health, HealthIssue},
};

const NO_ROOM_ADVICE: &str = "The old RayCluster goes on serving. To make room for a second one, add nodes or lower the \
    workers' replicas; or, at the cost of an outage here, delete the old RayCluster";

/// What one pass found.
#[derive(Default)]
pub struct Observed {
    pub active: Option<Health>,
    pub pending: Option<Health>,
    /// Something that stops the spec from being carried out, and says more than either RayCluster's own issue.
    pub blocker: Option<HealthIssue>,
    /// For a suspended RayService: whether anything of it is left.
    pub is_suspending: bool,
    /// `None` outside an incremental upgrade.
    pub step: Option<Step>,
}

pub struct Step {
    pub split: Split,
    /// The old RayCluster has its size, and neither has more workers than it should.
    pub is_resized: bool,
}

impl Observed {
    /// What keeps the RayCluster that is meant to run the current spec from doing so.
    pub fn issue(&self) -> Option<&HealthIssue> {
        self.blocker
            .as_ref()
            .or_else(|| self.pending.as_ref().or(self.active.as_ref())?.issue.as_ref())
    }

    /// At capacity 0 no replica misses a worker that cannot be scheduled, yet the first one would.
    fn idle_without_room(&self) -> Option<&str> {
        let active = self.active.as_ref()?;
        if active.can_answer() {
            None
        } else {
            active.unschedulable.as_deref()
        }
    }
}

fn describe(health: Option<&Health>) -> ClusterServeStatus {
    health.map_or_else(ClusterServeStatus::default, |health| ClusterServeStatus {
        ray_cluster_name: health.cluster.clone(),
        ray_cluster_status: health.cluster_status.clone(),
        application_statuses: health
            .serve
            .as_ref()
            .map(|serve| serve.applications.clone())
            .unwrap_or_default(),
    })
}

/// The status to write, or `None` if `before` is still right.
pub fn next(
    service: &RayService,
    before: &RayServiceStatus,
    observed: &Observed,
    now: Timestamp,
) -> Option<RayServiceStatus> {
    let mut conditions = Conditions::after(&before.conditions, now);
    let endpoints = observed.active.as_ref().map_or(0, |active| active.endpoints);
    if service.spec.suspend {
        let reason = if observed.is_suspending {
            RayServiceReason::SuspendInProgress
        } else {
            RayServiceReason::SuspendComplete
        };
        for kind in [READY, UPGRADE_IN_PROGRESS, SERVING, SETTLED] {
            conditions.set(kind, kind == SETTLED && !observed.is_suspending, reason, "");
        }
        conditions.set(SUSPENDING, observed.is_suspending, reason, "");
        conditions.set(SUSPENDED, !observed.is_suspending, reason, "");
    } else {
        set_ready(&mut conditions, observed, endpoints);
        set_upgrade_in_progress(&mut conditions, observed);
        set_serving(
            &mut conditions,
            observed,
            conditions::holds(&before.conditions, SERVING),
        );
        match observed.issue() {
            Some(issue)
                if issue.reason == UnhealthyReason::NoRoom
                    && observed.active.is_some()
                    && observed.pending.is_some() =>
            {
                conditions.set(
                    SETTLED,
                    false,
                    UnhealthyReason::NoRoom,
                    &format!("{} {NO_ROOM_ADVICE}", issue.message),
                );
            }
            Some(issue) => conditions.set(SETTLED, false, issue.reason, &issue.message),
            None if observed.active.is_none() || observed.pending.is_some() => {
                let (reason, message) = match &observed.step {
                    Some(step) if step.is_resized => (RayServiceReason::StepReached, step.split.to_string()),
                    Some(step) => (RayServiceReason::Resizing, format!("waiting to have {}", step.split)),
                    None => (
                        RayServiceReason::Switching,
                        "the Services do not select the RayCluster yet".to_owned(),
                    ),
                };
                conditions.set(SETTLED, false, reason, &message);
            }
            None => match observed.idle_without_room() {
                Some(cause) => conditions.set(SETTLED, false, UnhealthyReason::NoRoom, cause),
                None => conditions.set(SETTLED, true, RayServiceReason::ConfigRunning, ""),
            },
        }
        if let Some(disruption) = observed.active.as_ref().and_then(|active| active.disruption.as_ref()) {
            conditions.set(DISRUPTED, true, RayServiceReason::PodsEvicted, disruption);
        }
        if let Some(shortage) = observed.active.as_ref().and_then(|active| active.shortage.as_ref()) {
            conditions.set(SHORT_OF_REPLICAS, true, UnhealthyReason::NoRoom, &shortage.message);
        }
        if conditions::find(&before.conditions, SUSPENDED).is_some() {
            conditions.set(SUSPENDED, false, RayServiceReason::RayServiceResumed, "");
        }
    }
    conditions
        .list
        .iter_mut()
        .for_each(|condition| condition.observed_generation = service.metadata.generation);

    let status = RayServiceStatus {
        active_service_status: describe(observed.active.as_ref()),
        pending_service_status: describe(observed.pending.as_ref()),
        conditions: conditions.list,
        num_serve_endpoints: endpoints.try_into().unwrap_or(i32::MAX),
        service_status: if endpoints > 0 {
            "Running".to_owned()
        } else {
            String::new()
        },
        observed_generation: service.metadata.generation.unwrap_or_default(),
        last_update_time: before.last_update_time.clone(),
    };
    (status != *before).then_some(RayServiceStatus {
        last_update_time: Some(Time(now)),
        ..status
    })
}

fn set_ready(conditions: &mut Conditions<'_>, observed: &Observed, endpoints: usize) {
    if endpoints > 0 {
        return conditions.set(READY, true, RayServiceReason::NonZeroServeEndpoints, "");
    }
    match &observed.blocker {
        Some(blocker) if blocker.reason == UnhealthyReason::ValidationFailed => {
            conditions.set(READY, false, blocker.reason, &blocker.message);
        }
        _ if observed.active.is_some() => conditions.set(READY, false, RayServiceReason::ZeroServeEndpoints, ""),
        Some(blocker) if blocker.reason == UnhealthyReason::StartupDeadlineExceeded => {
            conditions.set(READY, false, RayServiceReason::InitializingTimeout, &blocker.message);
        }
        _ => conditions.set(READY, false, UnhealthyReason::Initializing, ""),
    }
}

fn set_upgrade_in_progress(conditions: &mut Conditions<'_>, observed: &Observed) {
    match (&observed.active, &observed.pending) {
        (Some(_), Some(_)) => conditions.set(
            UPGRADE_IN_PROGRESS,
            true,
            RayServiceReason::BothActivePendingClustersExist,
            "",
        ),
        (Some(_), None) => conditions.set(UPGRADE_IN_PROGRESS, false, RayServiceReason::NoPendingCluster, ""),
        (None, _) => conditions.set(UPGRADE_IN_PROGRESS, false, UnhealthyReason::Initializing, ""),
    }
}

fn set_serving(conditions: &mut Conditions<'_>, observed: &Observed, was_serving: bool) {
    let Some(active) = &observed.active else {
        let (reason, message) = observed
            .issue()
            .map_or((UnhealthyReason::Initializing, ""), |it| (it.reason, &it.message));
        return conditions.set(SERVING, false, reason, message);
    };
    if let Some(shortage) = active.shortage.as_ref().filter(|shortage| shortage.is_total) {
        return conditions.set(SERVING, false, UnhealthyReason::NoRoom, &shortage.message);
    }
    // It starts to serve when every application does. Adding one later does not stop the others from serving.
    let has_replicas = (active.serve.as_ref())
        .is_some_and(|serve| serve.all_answer || (was_serving && serve.can_answer && !serve.has_outage));
    match (&active.issue, has_replicas, active.endpoints > 0) {
        (Some(issue), ..) if issue.reason == UnhealthyReason::ProbeFailed => {
            conditions.set(SERVING, false, issue.reason, &issue.message);
        }
        (_, true, true) => {
            let count = active.serve.as_ref().map_or(0, |serve| serve.running_replicas);
            conditions.set(
                SERVING,
                true,
                RayServiceReason::ReplicasRunning,
                &format!("running replicas: {count}"),
            );
        }
        (_, true, false) => conditions.set(
            SERVING,
            false,
            UnhealthyReason::NoEndpoint,
            "replicas run, but no proxy is ready",
        ),
        (None, ..) => conditions.set(SERVING, false, RayServiceReason::NoCapacity, "target_capacity is 0"),
        (Some(issue), _, true) if active.serve.is_none() => {
            conditions.set_unknown(SERVING, issue.reason, &issue.message);
        }
        (Some(issue), ..) => conditions.set(SERVING, false, issue.reason, &issue.message),
    }
}
