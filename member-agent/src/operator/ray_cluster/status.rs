//! A RayCluster's status, as a pure function of what was observed.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Pod, Service},
    apimachinery::pkg::{api::resource, apis::meta::v1::Time, util::intstr::IntOrString},
};
use kube::ResourceExt;
use rayfleet_reasons::{
    Reason,
    member::{PodFailureReason, RayClusterReason, ReplicaFailureReason},
};
use rayfleet_resources::{
    quantity::{Quantity, is_gpu},
    ray::{
        CLUSTER_SUSPENDED, CLUSTER_SUSPENDING, HEAD_POD_READY, HeadInfo, PROVISIONED, REPLICA_FAILURE, RayCluster,
        RayClusterSpec, RayClusterStatus, WorkerGroupSpec,
    },
};

use super::FeatureGates;
use crate::{
    kubernetes::{
        conditions::{self, Conditions},
        pod_failure, pods, write,
    },
    ray::cluster::head_service_name,
};

pub const READY: &str = "ready";
pub const UNHEALTHY: &str = "unhealthy";
const SUSPENDED: &str = "suspended";

/// Something that a pass could not do.
#[derive(Clone, Debug)]
pub struct ReplicaFailure {
    pub reason: ReplicaFailureReason,
    pub message: String,
}

impl ReplicaFailure {
    pub fn new(reason: ReplicaFailureReason, error: &anyhow::Error) -> Self {
        Self {
            reason,
            message: conditions::shorten(&write::explain(error)),
        }
    }
}

pub struct Observed<'a> {
    pub pods: &'a [Arc<Pod>],
    pub head_service: Option<&'a Service>,
    pub fault: Option<&'a ReplicaFailure>,
}

/// Once it has begun, suspending goes on until every pod is gone: old workers could not join a new head.
pub fn is_suspending(cluster: &RayCluster) -> bool {
    cluster
        .status
        .as_ref()
        .is_some_and(|status| conditions::holds(&status.conditions, CLUSTER_SUSPENDING))
}

/// The status to write, or `None` if the stored one is still right.
pub fn next(
    cluster: &RayCluster,
    observed: &Observed<'_>,
    gates: FeatureGates,
    now: Timestamp,
) -> Option<RayClusterStatus> {
    let before = cluster.status.clone().unwrap_or_default();
    let mut status = wanted_size(&cluster.spec);
    let workers = |test: fn(&Pod) -> bool| {
        observed
            .pods
            .iter()
            .filter(|pod| pods::is_worker(pod) && test(pod))
            .count()
    };
    status.available_worker_replicas = saturated(workers(pods::is_running));
    status.ready_worker_replicas = saturated(workers(pods::is_ready));

    let head = pods::head(observed.pods);
    let head_is_ready = head.is_some_and(pods::is_ready);
    let (head_reason, head_message) = match head {
        None => (RayClusterReason::HeadPodNotFound.name(), "there is no head pod"),
        Some(_) if head_is_ready => (RayClusterReason::HeadPodRunningAndReady.name(), ""),
        Some(head) => pods::why_not_ready(head),
    };
    let suspending = !observed.pods.is_empty() && (cluster.spec.suspend || is_suspending(cluster));
    let suspended = observed.pods.is_empty() && cluster.spec.suspend;
    let was_ready = matches!(&*before.state, READY | UNHEALTHY) || conditions::holds(&before.conditions, PROVISIONED);
    let is_whole = head_is_ready && status.ready_worker_replicas >= status.desired_worker_replicas;
    let is_provisioned = (was_ready || is_whole) && !suspending && !suspended;

    let failure = if gates.unhealthy_state && !suspending {
        pod_failure::worst(observed.pods, now)
    } else {
        None
    };
    // A worker that waits for a node is part of an ordinary scale-up.
    let is_failing = failure
        .as_ref()
        .is_some_and(|failure| failure.reason != PodFailureReason::Unschedulable);
    let state = if suspended {
        SUSPENDED
    } else if !is_provisioned {
        ""
    } else if gates.unhealthy_state && (is_failing || !head_is_ready) {
        UNHEALTHY
    } else {
        READY
    };
    let head_fault = (state == UNHEALTHY).then(|| format!("the head is not ready: {head_reason}"));
    let fault = observed.fault.map(|fault| fault.message.clone());
    let reason = fault
        .or(failure.map(|failure| failure.message))
        .or(head_fault)
        .unwrap_or_default();
    (status.state, status.reason) = (state.to_owned(), conditions::shorten(&reason));
    status.state_transition_times = before.state_transition_times.clone();
    if !state.is_empty() && state != before.state {
        status.state_transition_times.insert(state.to_owned(), Time(now));
    }

    if gates.status_conditions {
        let mut conditions = Conditions::after(&before.conditions, now);
        conditions.set_verbatim(HEAD_POD_READY, head_is_ready, head_reason, head_message);
        let reason = if is_provisioned {
            RayClusterReason::AllPodRunningAndReadyFirstTime
        } else {
            RayClusterReason::RayClusterPodsProvisioning
        };
        conditions.set(PROVISIONED, is_provisioned, reason, "");
        conditions.set(CLUSTER_SUSPENDED, suspended, RayClusterReason::RayClusterSuspended, "");
        conditions.set(
            CLUSTER_SUSPENDING,
            suspending,
            RayClusterReason::RayClusterSuspending,
            "",
        );
        if let Some(fault) = observed.fault {
            conditions.set(REPLICA_FAILURE, true, fault.reason, &fault.message);
        }
        status.conditions = conditions.list;
    }
    status.head = head_info(cluster, head, observed.head_service);
    status.endpoints = observed.head_service.map(endpoints).unwrap_or_default();
    status.observed_generation = cluster.metadata.generation.unwrap_or_default();
    status.last_update_time = before.last_update_time.clone();
    (status != before).then_some(RayClusterStatus {
        last_update_time: Some(Time(now)),
        ..status
    })
}

fn saturated(count: impl TryInto<i32>) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

/// The fields that follow from the spec alone.
fn wanted_size(spec: &RayClusterSpec) -> RayClusterStatus {
    let groups = || spec.worker_group_specs.iter().filter(|group| !group.suspend);
    let count = |replicas: fn(&WorkerGroupSpec) -> i32| {
        saturated(
            groups()
                .map(|group| u128::from(group.pods_of(replicas(group))))
                .sum::<u128>(),
        )
    };
    let workers = groups().map(|group| (&group.node, group.pods_of(group.wanted_replicas())));
    let mut amounts = Vec::new();
    for (node, pods) in workers.chain([(&spec.head_group_spec.node, 1)]) {
        for container in node.template.parse().unwrap_or_default().spec.containers {
            let mut wanted = container.resources.limits;
            wanted.extend(container.resources.requests);
            amounts.extend(wanted.into_iter().map(|(name, amount)| (name, amount.times(pods))));
        }
    }
    let total = |counts: fn(&str) -> bool| {
        let total: Quantity = amounts
            .iter()
            .filter(|(name, _)| counts(name))
            .map(|(_, amount)| *amount)
            .sum();
        Some(resource::Quantity(total.to_string()))
    };
    RayClusterStatus {
        desired_worker_replicas: count(WorkerGroupSpec::wanted_replicas),
        min_worker_replicas: count(|group| group.min_replicas),
        max_worker_replicas: count(|group| group.max_replicas),
        desired_cpu: total(|name| name == "cpu"),
        desired_memory: total(|name| name == "memory"),
        desired_gpu: total(is_gpu),
        desired_tpu: total(|name| name == "google.com/tpu"),
        ..RayClusterStatus::default()
    }
}

fn head_info(cluster: &RayCluster, head: Option<&Pod>, service: Option<&Service>) -> HeadInfo {
    let pod_ip = head.and_then(pods::ip).unwrap_or_default();
    let service_ip = service
        .and_then(|service| service.spec.as_ref()?.cluster_ip.as_deref())
        .unwrap_or_default();
    HeadInfo {
        pod_name: head.map(ResourceExt::name_any).unwrap_or_default(),
        pod_ip: pod_ip.to_owned(),
        service_name: head_service_name(cluster),
        service_ip: if service_ip == "None" { pod_ip } else { service_ip }.to_owned(),
    }
}

fn endpoints(service: &Service) -> BTreeMap<String, String> {
    let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    let endpoints = ports.map(|port| {
        let endpoint = match (port.node_port, &port.target_port) {
            (Some(number), _) | (None, &Some(IntOrString::Int(number))) => number.to_string(),
            (None, Some(IntOrString::String(name))) => name.clone(),
            (None, None) => port.port.to_string(),
        };
        (port.name.clone().unwrap_or_default(), endpoint)
    });
    endpoints.collect()
}
