//! A RayCluster's status, as a pure function of what was observed.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use rayfleet_resources::ray::{HEAD_POD_READY, HeadInfo, PROVISIONED, REPLICA_FAILURE, RayCluster, RayClusterStatus};

use super::blueprint::head_service_name;
use crate::kubernetes::{
    conditions::{self, Conditions},
    pods, write,
};

pub const INVALID_SPEC: &str = "InvalidRayClusterSpec";

/// What ended a pass early.
pub struct Fault {
    pub reason: &'static str,
    pub error: anyhow::Error,
}

impl Fault {
    pub fn of(reason: &'static str) -> impl FnOnce(anyhow::Error) -> Self {
        move |error| Self { reason, error }
    }
}

/// The status to write, or nothing if the stored one is still right.
pub fn next(cluster: &RayCluster, all: &[Arc<Pod>], fault: Option<&Fault>, now: Timestamp) -> Option<RayClusterStatus> {
    let before = cluster.status.clone().unwrap_or_default();
    let head = all.iter().find(|pod| pods::is_head(pod));
    let count = |test: fn(&Pod) -> bool| {
        all.iter().filter(|pod| !pods::is_head(pod) && test(pod)).count().try_into().unwrap_or(i32::MAX)
    };
    let groups = cluster.spec.worker_group_specs.iter();
    let desired = groups.map(|group| u64::from(group.wanted_replicas())).sum::<u64>().try_into().unwrap_or(i32::MAX);
    let head_is_ready = head.is_some_and(|head| pods::is_ready(head));
    let is_provisioned =
        conditions::holds(&before.conditions, PROVISIONED) || (head_is_ready && count(pods::is_ready) >= desired);

    let mut conditions = Conditions::after(&before.conditions, now);
    let (reason, message) = match head {
        None => ("HeadPodNotFound", "there is no head pod"),
        Some(_) if head_is_ready => ("HeadPodRunningAndReady", ""),
        Some(head) => pods::why_not_ready(head),
    };
    conditions.set(HEAD_POD_READY, head_is_ready, reason, message);
    let reason = if is_provisioned { "AllPodRunningAndReadyFirstTime" } else { "RayClusterPodsProvisioning" };
    conditions.set(PROVISIONED, is_provisioned, reason, "");
    let cause = fault.map(|fault| conditions::shorten(&write::explain(&fault.error))).unwrap_or_default();
    if let Some(fault) = fault {
        conditions.set(REPLICA_FAILURE, true, fault.reason, &cause);
    }

    let status = RayClusterStatus {
        state: if is_provisioned { "ready".to_owned() } else { String::new() },
        reason: cause,
        conditions: conditions.list,
        desired_worker_replicas: desired,
        available_worker_replicas: count(pods::is_running),
        ready_worker_replicas: count(pods::is_ready),
        head: HeadInfo {
            pod_name: head.map(|head| head.name_any()).unwrap_or_default(),
            pod_ip: head.and_then(|head| pods::ip(head)).unwrap_or_default().to_owned(),
            service_name: head_service_name(&cluster.name_any()),
        },
        observed_generation: cluster.metadata.generation.unwrap_or_default(),
        last_update_time: before.last_update_time.clone(),
    };
    (status != before).then_some(RayClusterStatus { last_update_time: Some(Time(now)), ..status })
}
