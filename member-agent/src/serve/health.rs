//! Judges a RayCluster by its applications' replicas. Ray's own health routes stay green when all are dead.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Condition};
use kube::ResourceExt;
use rayfleet_reasons::member::{PodFailureReason, ReplicaFailureReason, UnhealthyReason};
use rayfleet_resources::ray::{
    ApplicationStatus, DeploymentStatus, REPLICA_FAILURE, RayCluster, RayClusterStatus, labels,
};

use super::{
    shortage::{Shortage, UnplacedReplica},
    state::{Application, Replica, ServeState},
};
use crate::kubernetes::{
    conditions::{self, shorten},
    elapsed, is_deleting, pod_failure, pods,
};

/// A head that has run for this long without becoming ready is no longer just starting.
const HEAD_STARTS_WITHIN: Duration = Duration::from_secs(5 * 60);
const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";

/// Why a RayCluster is not yet, or no longer, what it should be.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthIssue {
    pub kind: IssueKind,
    pub reason: UnhealthyReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IssueKind {
    /// Waiting for a node, pulling an image or loading a model. Only the start-up deadline applies.
    Starting,
    ApplicationFailing,
    HeadFailing,
}

impl HealthIssue {
    pub fn starting(reason: UnhealthyReason, message: impl Into<String>) -> Self {
        Self {
            kind: IssueKind::Starting,
            reason,
            message: message.into(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub cluster: String,
    pub cluster_status: RayClusterStatus,
    /// `None` if Ray could not be asked.
    pub serve: Option<ServeHealth>,
    /// The pods that the serve Service would select.
    pub endpoints: usize,
    /// `None` when Ray runs exactly the wanted config.
    pub issue: Option<HealthIssue>,
    /// Which pods Kubernetes is evicting, if that will cost so much that traffic should go elsewhere.
    pub disruption: Option<String>,
    pub shortage: Option<Shortage>,
    /// Why a pod cannot be scheduled, or is not admitted by a quota or a queue.
    pub unschedulable: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct ServeHealth {
    pub applications: BTreeMap<String, ApplicationStatus>,
    /// Some application can answer, so the head's proxy is of use.
    pub can_answer: bool,
    /// Every application can answer.
    pub all_answer: bool,
    /// Some application cannot answer, and not because it is still being deployed.
    pub has_outage: bool,
    pub running_replicas: u32,
    pub unplaced: Option<UnplacedReplica>,
}

impl ServeHealth {
    pub fn of(state: &ServeState) -> Self {
        let applications = || state.live_applications().map(|(_, application)| application);
        let unable = || applications().filter(|application| !application.can_answer());
        let can_answer = state.target_capacity != Some(0.0) && unable().count() < applications().count();
        Self {
            applications: state
                .applications
                .iter()
                .map(|(name, it)| (name.clone(), describe(it)))
                .collect(),
            can_answer,
            all_answer: can_answer && unable().count() == 0,
            has_outage: unable().any(|application| !matches!(&*application.status, "NOT_STARTED" | "DEPLOYING")),
            running_replicas: state.running_replicas(),
            unplaced: UnplacedReplica::of(state),
        }
    }
}

fn describe(application: &Application) -> ApplicationStatus {
    let deployments = application.deployments.iter().map(|(name, deployment)| {
        (
            name.clone(),
            DeploymentStatus {
                status: deployment.status.clone(),
                message: shorten(&deployment.message),
            },
        )
    });
    ApplicationStatus {
        status: application.status.clone(),
        message: shorten(&application.message),
        serve_deployment_statuses: deployments.collect(),
    }
}

/// The issue of a Ray that holds its config. A replica that has been starting for over `loading_after` is loading a
/// model, or waiting for a node: one that crashes is replaced sooner than that.
pub fn serve_issue(state: &ServeState, loading_after: Duration, now: Timestamp) -> Option<HealthIssue> {
    let is_loading = |replica: &Replica| {
        replica.is_starting() && now.as_second() as f64 - replica.start_time_s > loading_after.as_secs_f64()
    };
    let issues = state
        .live_applications()
        .filter(|(_, it)| it.status != "RUNNING")
        .map(|(name, application)| {
            let deployments = application.deployments.values().map(|deployment| &deployment.message);
            // The last line of a traceback names the cause.
            let lines = [&application.message]
                .into_iter()
                .chain(deployments)
                .flat_map(|message| message.lines());
            let cause = lines.rev().find(|line| !line.trim().is_empty());
            let cause = cause.map(|cause| format!(": {}", cause.trim())).unwrap_or_default();
            let (kind, reason) = match application.status.as_str() {
                "UNHEALTHY" if application.replicas().any(is_loading) => {
                    (IssueKind::Starting, UnhealthyReason::ApplicationFailed)
                }
                "DEPLOY_FAILED" if application.may_recover() => {
                    (IssueKind::ApplicationFailing, UnhealthyReason::HealthCheckFailed)
                }
                "UNHEALTHY" | "DEPLOY_FAILED" => (IssueKind::ApplicationFailing, UnhealthyReason::ApplicationFailed),
                _ => (IssueKind::Starting, UnhealthyReason::Deploying),
            };
            HealthIssue {
                kind,
                reason,
                message: format!("application {name} is {}{cause}", application.status),
            }
        });
    issues
        .min_by_key(|issue| issue.kind == IssueKind::Starting)
        .or_else(|| {
            let lacks_replicas = state.target_capacity != Some(0.0) && !ServeHealth::of(state).all_answer;
            let is_empty = state.live_applications().next().is_none();
            let message = if is_empty {
                "Ray lists no application"
            } else {
                "waiting for replicas"
            };
            (is_empty || lacks_replicas).then(|| HealthIssue::starting(UnhealthyReason::Deploying, message))
        })
}

/// The issue of a RayCluster with no ready head.
pub fn head_issue(head: Option<&Pod>, now: Timestamp) -> HealthIssue {
    let Some(head) = head else {
        return HealthIssue::starting(UnhealthyReason::HeadNotReady, "there is no head pod");
    };
    let is_failing = pods::ray_running_since(head).is_some_and(|since| elapsed(since, now) > HEAD_STARTS_WITHIN)
        || pod_failure::of(head, now).is_some_and(|failure| failure.reason != PodFailureReason::Unschedulable);
    HealthIssue {
        kind: if is_failing {
            IssueKind::HeadFailing
        } else {
            IssueKind::Starting
        },
        reason: UnhealthyReason::HeadNotReady,
        message: format!("the head is not ready: {}", pods::why_not_ready(head).0),
    }
}

/// Ray itself moves the replicas of a few workers, and moving all traffic for those would cost more than it saves.
fn disruption(all: &[Arc<Pod>], now: Timestamp) -> Option<String> {
    if pods::head(all).is_some_and(|head| pods::is_evicted(head) || is_deleting(head)) {
        return Some("the head is being evicted or deleted".to_owned());
    }
    let workers = all.iter().filter(|pod| pods::is_worker(pod));
    let evicted = workers.clone().filter(|pod| pods::is_evicted(pod)).count();
    let staying = workers
        .filter(|pod| pods::is_running(pod) && pod_failure::has_working_ray(pod, now) && !pods::is_evicted(pod))
        .count();
    (evicted > 0 && evicted * 4 >= evicted + staying).then(|| format!("workers that are being evicted: {evicted}"))
}

pub fn is_endpoint(pod: &Pod) -> bool {
    pods::is_ready(pod) && pods::label(pod, labels::SERVE) == "true"
}

/// Serve works without the dashboard's Ingress.
fn is_about_ingress(failure: &Condition) -> bool {
    matches!(
        ReplicaFailureReason::from_name(&failure.reason),
        Some(ReplicaFailureReason::FailedCreateIngress | ReplicaFailureReason::FailedDeleteIngress)
    )
}

/// `None` unless a ResourceQuota or Kueue keeps pods from being made. Like a lack of nodes, that is no fault of the spec.
fn why_not_admitted(cluster: &RayCluster) -> Option<String> {
    if cluster.spec.suspend {
        let queue = cluster.labels().get(KUEUE_QUEUE)?;
        return Some(format!("the RayCluster waits in Kueue's queue {queue}"));
    }
    let refusal = conditions::find(&cluster.status.as_ref()?.conditions, REPLICA_FAILURE)?;
    refusal
        .message
        .contains("exceeded quota: ")
        .then(|| refusal.message.clone())
}

fn unhealthy_reason(of_pod: PodFailureReason) -> UnhealthyReason {
    match of_pod {
        PodFailureReason::ImagePullBackOff => UnhealthyReason::ImagePullBackOff,
        PodFailureReason::CreateContainerError => UnhealthyReason::CreateContainerError,
        PodFailureReason::CrashLoopBackOff => UnhealthyReason::CrashLoopBackOff,
        PodFailureReason::Unschedulable => UnhealthyReason::NoRoom,
    }
}

impl Health {
    /// Names the pod's fault, if there is one, in place of a symptom such as "waiting for replicas".
    pub fn new(
        cluster: &RayCluster,
        all: &[Arc<Pod>],
        serve: Option<ServeHealth>,
        mut issue: Option<HealthIssue>,
        now: Timestamp,
    ) -> Self {
        let cluster_status = cluster.status.clone().unwrap_or_default();
        let refusal = conditions::find(&cluster_status.conditions, REPLICA_FAILURE);
        let refusal = refusal
            .filter(|it| !is_about_ingress(it))
            .map(|it| (UnhealthyReason::PodsRefused, it.message.clone()));
        let not_admitted = why_not_admitted(cluster);
        let refusal = not_admitted
            .clone()
            .map(|cause| (UnhealthyReason::NoRoom, cause))
            .or(refusal);
        let unschedulable = not_admitted.or_else(|| pod_failure::unschedulable(all, now));
        let of_pods = pod_failure::worst(all, now).map(|failure| (unhealthy_reason(failure.reason), failure.message));
        if let Some((issue, cause)) = issue.as_mut().zip(refusal.or(of_pods))
            && matches!(issue.reason, UnhealthyReason::HeadNotReady | UnhealthyReason::Deploying)
        {
            (issue.reason, issue.message) = cause;
        }
        let shortage = serve
            .as_ref()
            .and_then(|serve| serve.unplaced.as_ref()?.shortage(all, unschedulable.as_deref(), now));
        if let Some(shortage) = shortage.as_ref().filter(|shortage| shortage.is_total) {
            issue = issue.or_else(|| Some(HealthIssue::starting(UnhealthyReason::NoRoom, &shortage.message)));
        }
        let endpoints = all.iter().filter(|pod| is_endpoint(pod)).count();
        Self {
            cluster: cluster.name_any(),
            cluster_status,
            serve,
            endpoints,
            issue,
            disruption: disruption(all, now),
            shortage,
            unschedulable,
        }
    }

    /// Some applications answer, and others do not.
    pub fn answers_in_part(&self) -> bool {
        self.serve.as_ref().is_some_and(|it| it.can_answer && !it.all_answer)
    }

    pub fn can_answer(&self) -> bool {
        self.serve.as_ref().is_some_and(|serve| serve.can_answer)
    }

    /// A dashboard that cannot be reached is no proof of this: workers go on serving without their head.
    pub fn cannot_answer(&self) -> bool {
        self.endpoints == 0 || self.serve.as_ref().is_some_and(|serve| !serve.can_answer)
    }
}
