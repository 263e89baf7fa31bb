//! Works out the status that the reconciler would write for a RayService, and changes nothing.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::{
    RayCluster, RayService, RayServiceStatus, ServeConfig, WorkerGroupSpec, healing::Healing,
};

use super::{
    applied_spec::AppliedSpec,
    desired::{Desired, DesiredCache},
    status::{self, Observed},
};
use crate::{
    kubernetes::{Caches, pods},
    serve::{
        HeadReport, Reading, ServeMonitor, Trigger,
        health::{self, Health, HealthIssue, ServeHealth},
        state::ServeState,
    },
};

pub struct ServeObserver {
    monitor: Arc<ServeMonitor>,
    desired: DesiredCache,
    pub latest: ObservedStatus,
}

#[derive(Clone, Default, PartialEq)]
pub struct ObservedStatus {
    pub status: RayServiceStatus,
    /// A part of the spec that KubeRay would not carry out; empty if there is none.
    pub ignored: String,
}

impl ServeObserver {
    /// `status` counts until there is enough to go by.
    pub fn new(monitor: Arc<ServeMonitor>, status: RayServiceStatus) -> Self {
        Self {
            monitor,
            desired: DesiredCache::default(),
            latest: ObservedStatus {
                status,
                ignored: String::new(),
            },
        }
    }

    /// Returns whether `latest` has changed.
    pub async fn update(&mut self, caches: &Caches, service: &RayService, trigger: Trigger) -> bool {
        let Some(observed) = self.observe(caches, service, trigger).await else {
            return false;
        };
        let before = &self.latest.status;
        let status = status::next(service, before, &observed, Timestamp::now()).unwrap_or_else(|| before.clone());
        let ignored = ignored(service, &caches.ray_clusters.owned_by(service), &observed).unwrap_or_default();
        std::mem::replace(&mut self.latest, ObservedStatus { status, ignored }) != self.latest
    }

    /// `None` while it is too early to tell how the active RayCluster is.
    async fn observe(&mut self, caches: &Caches, service: &RayService, trigger: Trigger) -> Option<Observed> {
        let stored = service.status.clone().unwrap_or_default();
        let healing = Healing::read(service.annotations()).0;
        let clusters = caches.ray_clusters.owned_by(service);
        let now = Timestamp::now();
        let named = |name: &str| clusters.iter().find(|cluster| cluster.name_any() == name);
        let pending = named(&stored.pending_service_status.ray_cluster_name).map(|cluster| {
            let applications = stored.pending_service_status.application_statuses.clone();
            let serve = ServeHealth {
                applications,
                ..ServeHealth::default()
            };
            let issue = pending_issue(service, &stored);
            Health::new(
                cluster,
                &caches.pods.owned_by(&**cluster),
                Some(serve),
                Some(issue),
                now,
            )
        });
        let mut observed = Observed {
            pending,
            is_suspending: !clusters.is_empty(),
            ..Observed::default()
        };
        let desired = self.desired.of(service);
        if let Err(problems) = desired {
            observed.blocker = Some(HealthIssue::starting(
                UnhealthyReason::ValidationFailed,
                problems.to_string(),
            ));
        }
        let Some(cluster) = named(&stored.active_service_status.ray_cluster_name) else {
            if observed.blocker.is_none() && observed.pending.is_none() {
                observed.blocker = Some(waiting_for_kuberay());
            }
            return Some(observed);
        };

        let HeadReport {
            pods: all,
            reading,
            probe,
            ..
        } = self.monitor.check(cluster, &healing, trigger).await;
        let (serve, issue) = match reading {
            None => (None, Some(health::head_issue(pods::head(&all), now))),
            Some(Reading::Undecided) => return None,
            Some(Reading::Unreachable(issue)) => (None, Some(issue)),
            Some(Reading::State(state)) => {
                let is_applied = desired
                    .as_ref()
                    .is_ok_and(|desired| is_applied(service, desired, cluster, &state));
                let issue = match health::serve_issue(&state, healing.rotate_after / 2, now) {
                    issue if is_applied => issue,
                    // A failure would be that of the spec before.
                    Some(issue) if issue.reason != UnhealthyReason::ApplicationFailed => Some(issue),
                    _ => Some(waiting_for_kuberay()),
                };
                (Some(ServeHealth::of(&state)), probe.judge(issue, false))
            }
        };
        observed.active = Some(Health::new(cluster, &all, serve, issue, now));
        Some(observed)
    }
}

fn waiting_for_kuberay() -> HealthIssue {
    HealthIssue::starting(UnhealthyReason::WaitingForKubeRay, "KubeRay has not applied the spec")
}

/// The pending RayCluster is judged by the stored status, without asking its head.
fn pending_issue(service: &RayService, stored: &RayServiceStatus) -> HealthIssue {
    // An older failure may be that of the spec before.
    let is_current = service.metadata.generation == Some(stored.observed_generation);
    let mut applications = stored.pending_service_status.application_statuses.iter();
    match applications.find(|(_, application)| application.status == "DEPLOY_FAILED") {
        Some((name, application)) if is_current => {
            let message = format!("application {name} is DEPLOY_FAILED: {}", application.message);
            HealthIssue::starting(UnhealthyReason::ApplicationFailed, message)
        }
        _ => HealthIssue::starting(UnhealthyReason::Deploying, "KubeRay is starting a new RayCluster"),
    }
}

fn is_applied(service: &RayService, desired: &Desired, cluster: &RayCluster, state: &ServeState) -> bool {
    let config = &desired.submission.config;
    state.seems_to_hold(config)
        && cluster.spec.worker_group_specs.len() == service.spec.ray_cluster_config.worker_group_specs.len()
        && AppliedSpec::adopt(service, cluster, config).is_some()
}

fn ignored(service: &RayService, clusters: &[Arc<RayCluster>], observed: &Observed) -> Option<String> {
    let active = clusters.iter().find(|cluster| {
        observed
            .active
            .as_ref()
            .is_some_and(|it| it.cluster == cluster.name_any())
    })?;
    let is_reduced = || ServeConfig::parse(&service.spec.serve_config_v2).is_ok_and(|it| it.target_capacity() < 100.0);
    if observed.pending.is_some() && is_reduced() {
        return Some("during an upgrade, KubeRay would raise the capacity only of the new RayCluster".to_owned());
    }
    let is_autoscaled = active.spec.enable_in_tree_autoscaling;
    let counts = |it: &WorkerGroupSpec| {
        (
            it.min_replicas,
            it.max_replicas,
            (!is_autoscaled).then_some(it.replicas),
        )
    };
    let mut groups = active
        .spec
        .worker_group_specs
        .iter()
        .zip(&service.spec.ray_cluster_config.worker_group_specs);
    let (_, wanted) = groups.find(|(live, wanted)| observed.pending.is_none() && counts(live) != counts(wanted))?;
    Some(format!(
        "KubeRay does not carry the worker counts of {} over to the running RayCluster",
        wanted.group_name
    ))
}
