//! How a RayService that KubeRay runs really is.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::{
    RayCluster, RayService, RayServiceStatus, ServeConfig, WorkerGroupSpec, healing::Healing,
};

use super::{
    build::Build,
    cast::Goal,
    checks::{Checks, Reading},
    dashboard::Dashboard,
    health::{self, Ailment, Health, ServeHealth},
    status::{self, Seen},
};
use crate::kubernetes::{Caches, pods};

/// Works out the status that the built-in reconciler would write, and changes nothing.
#[derive(Default)]
pub struct Onlooker {
    checks: Checks,
    pub finding: Finding,
}

#[derive(Clone, Default, PartialEq)]
pub struct Finding {
    pub status: RayServiceStatus,
    /// A part of the spec that KubeRay would not carry out; empty if there is none.
    pub ignored: String,
}

fn ignored(service: &RayService, clusters: &[Arc<RayCluster>], seen: &Seen) -> Option<String> {
    let active =
        clusters.iter().find(|cluster| seen.active.as_ref().is_some_and(|it| it.cluster == cluster.name_any()))?;
    let is_reduced = ServeConfig::parse(&service.spec.serve_config_v2).is_ok_and(|it| it.target_capacity() < 100.0);
    if is_reduced && seen.pending.is_some() {
        return Some("during an upgrade, KubeRay would raise the capacity only of the new RayCluster".to_owned());
    }
    let is_autoscaled = active.spec.enable_in_tree_autoscaling;
    let counts = |it: &WorkerGroupSpec| (it.min_replicas, it.max_replicas, (!is_autoscaled).then_some(it.replicas));
    let mut groups = active.spec.worker_group_specs.iter().zip(&service.spec.ray_cluster_config.worker_group_specs);
    let (_, wanted) = groups.find(|(live, wanted)| seen.pending.is_none() && counts(live) != counts(wanted))?;
    Some(format!("KubeRay does not carry the worker counts of {} over to the running RayCluster", wanted.group_name))
}

impl Onlooker {
    /// Whether `finding` has changed.
    pub async fn look(&mut self, caches: &Caches, dashboard: &Dashboard, service: &RayService) -> bool {
        let Some(seen) = self.see(caches, dashboard, service).await else { return false };
        let before = &self.finding.status;
        let status = status::next(service, before, &seen, Timestamp::now()).unwrap_or_else(|| before.clone());
        let ignored = ignored(service, &caches.ray_clusters.owned_by(service), &seen).unwrap_or_default();
        std::mem::replace(&mut self.finding, Finding { status, ignored }) != self.finding
    }

    async fn see(&mut self, caches: &Caches, dashboard: &Dashboard, service: &RayService) -> Option<Seen> {
        let (theirs, healing) = (service.status.clone().unwrap_or_default(), Healing::read(service.annotations()).0);
        let (clusters, now) = (caches.ray_clusters.owned_by(service), Timestamp::now());
        let named = |name: &str| clusters.iter().find(|cluster| cluster.name_any() == name);
        let pending = named(&theirs.pending_service_status.ray_cluster_name).map(|cluster| {
            let applications = theirs.pending_service_status.application_statuses.clone();
            // A failure may be that of the spec before.
            let is_current = service.metadata.generation == Some(theirs.observed_generation);
            let ailment = match applications.iter().find(|(_, it)| is_current && it.status == "DEPLOY_FAILED") {
                Some((name, it)) => Ailment::starting(
                    UnhealthyReason::ApplicationFailed,
                    format!("application {name} is DEPLOY_FAILED: {}", it.message),
                ),
                None => Ailment::starting(UnhealthyReason::Deploying, "KubeRay is starting a new RayCluster"),
            };
            let serve = ServeHealth { applications, ..ServeHealth::default() };
            Health::new(cluster, &caches.pods.owned_by(&**cluster), Some(serve), Some(ailment), now)
        });
        let mut seen = Seen { pending, is_suspending: !clusters.is_empty(), ..Seen::default() };
        let goal = Goal::of(service);
        seen.obstacle = goal
            .as_ref()
            .err()
            .map(|problems| Ailment::starting(UnhealthyReason::ValidationFailed, problems.to_string()));
        let waiting = || Ailment::starting(UnhealthyReason::WaitingForKubeRay, "KubeRay has not applied the spec");
        let Some(cluster) = named(&theirs.active_service_status.ray_cluster_name) else {
            seen.obstacle = seen.obstacle.or_else(|| seen.pending.is_none().then(waiting));
            return Some(seen);
        };

        let all = caches.pods.owned_by(&**cluster);
        let (serve, ailment) = match pods::head(&all) {
            Some(head) if self.checks.is_worth_asking(head) => {
                self.checks.follow(head);
                if self.checks.is_due(&healing) {
                    self.checks.check(&caches.client, dashboard, cluster, head, healing.failure_threshold).await;
                }
                match self.checks.reading(healing.failure_threshold) {
                    Reading::Undecided => return None,
                    Reading::Unreachable(ailment) => (None, Some(ailment)),
                    Reading::State(state) => {
                        let is_applied = goal.is_ok_and(|Goal { submission, .. }| {
                            let (live, wanted) = (&cluster.spec, &service.spec.ray_cluster_config);
                            state.seems_to_hold(&submission.config)
                                && live.worker_group_specs.len() == wanted.worker_group_specs.len()
                                && Build::adopt(service, cluster, &submission.config).is_some()
                        });
                        let ailment = health::serve_ailment(state, healing.rotate_after / 2, now)
                            .filter(|ailment| is_applied || ailment.reason != UnhealthyReason::ApplicationFailed);
                        (Some(ServeHealth::of(state)), ailment.or_else(|| (!is_applied).then(waiting)))
                    }
                }
            }
            head => (None, Some(health::head_ailment(head, now))),
        };
        seen.active = Some(Health::new(cluster, &all, serve, ailment, now));
        Some(seen)
    }
}
