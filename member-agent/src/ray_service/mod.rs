//! The RayService reconciler: keeps a RayCluster running the Serve config, and replaces it when its spec changes.

mod children;
mod dashboard;
mod heads;
mod health;
mod status;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::{ResourceExt, api::DeleteParams};
use rayfleet_resources::{
    Problems,
    names::{self, ObjectKey},
    ray::{RayCluster, RayService, RayServiceSpec, ServeConfig, labels},
};
use serde_json::json;

pub use self::children::serve_service_key;
use self::{
    dashboard::Dashboard,
    heads::HeadLinks,
    health::Health,
    status::{Seen, has_served},
};
use crate::{
    kubernetes::{Caches, Next, Reconcile, Workers, is_deleting, key_of, owner_key, pods, write},
    ray_cluster::blueprint::Blueprint,
};

/// Ray has no watch, so its dashboard is asked: often while a change is under way, and then every second.
const CHANGING_PERIOD: Duration = Duration::from_millis(400);
const STEADY_PERIOD: Duration = Duration::from_secs(1);
const DEFAULT_DELETION_DELAY_SECONDS: i32 = 60;
/// When a RayCluster stopped being needed, in seconds since the epoch. On the object, so that a restart keeps the timer.
const RETIRED_ANNOTATION: &str = "rayfleet.dev/retired-at";

pub struct Reconciler {
    caches: Arc<Caches>,
    dashboard: Dashboard,
}

pub fn follow_changes(caches: &Arc<Caches>, workers: &Arc<Workers<Reconciler>>) {
    caches.ray_services.listen(workers.waker(|service| Some(key_of(service))));
    caches.ray_clusters.listen(workers.waker(owner_key::<RayService>));
    caches.services.listen(workers.waker(owner_key::<RayService>));
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayService";
    type Memory = HeadLinks;

    async fn reconcile(&self, key: &ObjectKey, links: &mut HeadLinks) -> Result<Next> {
        let Some(service) = self.caches.ray_services.get(key).filter(|service| !is_deleting(&**service)) else {
            return Ok(Next::Forget);
        };
        let mut clusters = self.caches.ray_clusters.owned_by(&*service);
        clusters.retain(|cluster| !is_deleting(&**cluster));
        links.keep_only(&clusters);

        let mut seen = Seen::default();
        let outcome = self.converge(&service, &clusters, links, &mut seen).await;
        if let Err(error) = &outcome {
            seen.obstacle = Some(("ReconcileFailed", write::explain(error)));
        }
        if let Some(status) = status::next(&service, &seen, Timestamp::now()) {
            write::status(&self.caches.client, &*service, status).await?;
        }
        // No back-off: whatever failed, the applications' health still has to be watched.
        Ok(Next::After(if outcome.is_ok() && seen.is_changing() { CHANGING_PERIOD } else { STEADY_PERIOD }))
    }
}

fn validate(service: &RayService) -> Result<ServeConfig, Problems> {
    let mut problems = Problems::default();
    problems.check("metadata.name", names::service_name(&service.name_any(), RayServiceSpec::LONGEST_NAME));
    problems.nest("spec", service.spec.problems());
    problems.into_result()?;
    ServeConfig::parse(&service.spec.serve_config_v2).map_err(|problem| Problems(vec![problem]))
}

fn selected_by(service: &Service) -> Option<String> {
    service.spec.as_ref()?.selector.as_ref()?.get(labels::CLUSTER).cloned()
}

impl Reconciler {
    pub fn new(caches: Arc<Caches>) -> Self {
        Self { caches, dashboard: Dashboard::default() }
    }

    async fn converge(
        &self,
        service: &RayService,
        clusters: &[Arc<RayCluster>],
        links: &mut HeadLinks,
        seen: &mut Seen,
    ) -> Result<()> {
        let named = |name: &str| clusters.iter().map(Arc::as_ref).find(|cluster| cluster.name_any() == name);
        let wanted_name = children::cluster_name(service);
        let wanted = named(&wanted_name);
        let active = self.selected_cluster(service).and_then(|name| named(&name));
        let config = validate(service);

        // The active RayCluster is looked after even if the new spec is invalid, or its successor cannot be made.
        if let Some(cluster) = active.filter(|active| config.is_err() || active.name_any() != wanted_name) {
            seen.active = Some(self.tend(service, cluster, None, links).await);
        }
        let config = match config {
            Ok(config) => config,
            Err(problems) => {
                seen.obstacle = Some(("ValidationFailed", problems.to_string()));
                return Ok(());
            }
        };
        let Some(wanted) = wanted else {
            seen.pending = Some(Health::absent(&wanted_name, "Initializing", "creating the RayCluster"));
            return write::create_if_absent::<RayCluster>(&self.caches.client, &children::cluster(service)).await;
        };

        let health = self.tend(service, wanted, Some(&config), links).await;
        let takes_over =
            seen.active.as_ref().is_none_or(|active| health.should_take_over_from(active, has_served(service)));
        if active.is_some_and(|active| active.uid() == wanted.uid()) {
            seen.active = Some(health);
        } else {
            seen.pending = Some(health);
        }
        if let Some(patch) = children::scaling_patch(service, wanted) {
            write::merge(&self.caches.client, wanted, patch).await?;
        }
        let selected = active.filter(|_| !takes_over).unwrap_or(wanted);
        for stable in children::stable_services(service, &Blueprint::of(selected)?) {
            write::ensure_service(&self.caches, service, stable).await?;
        }
        if let Some(promoted) = seen.pending.take_if(|_| takes_over) {
            seen.active = Some(promoted);
        }

        let in_use: Vec<_> = self.caches.services.owned_by(service).iter().filter_map(|it| selected_by(it)).collect();
        for cluster in clusters {
            let name = cluster.name_any();
            let is_needed = name == wanted_name || name == selected.name_any() || in_use.contains(&name);
            self.retire_unless(is_needed, service, cluster).await?;
        }
        Ok(())
    }

    /// The serve Service's selector is the record of which RayCluster is active. Status stands in if it is deleted.
    fn selected_cluster(&self, service: &RayService) -> Option<String> {
        let selected = self.caches.services.get(&serve_service_key(&key_of(service))).and_then(|it| selected_by(&it));
        selected.or_else(|| Some(service.status.as_ref()?.active_service_status.ray_cluster_name.clone()))
    }

    async fn retire_unless(&self, is_needed: bool, service: &RayService, cluster: &RayCluster) -> Result<()> {
        let client = &self.caches.client;
        let now = Timestamp::now().as_second();
        let delay = service.spec.ray_cluster_deletion_delay_seconds.unwrap_or(DEFAULT_DELETION_DELAY_SECONDS);
        let mark =
            |at: Option<i64>| json!({"metadata": {"annotations": {RETIRED_ANNOTATION: at.map(|at| at.to_string())}}});
        match (is_needed, cluster.annotations().get(RETIRED_ANNOTATION).and_then(|at| at.parse::<i64>().ok())) {
            (true, Some(_)) => write::merge(client, cluster, mark(None)).await,
            (false, None) => write::merge(client, cluster, mark(Some(now))).await,
            (false, Some(at)) if now.saturating_sub(at) > delay.into() => {
                write::delete(client, cluster, DeleteParams::default()).await
            }
            _ => Ok(()),
        }
    }

    fn count_endpoints(&self, cluster: &RayCluster) -> usize {
        let pods = self.caches.pods.owned_by(cluster);
        pods.iter().filter(|pod| pods::is_ready(pod) && pods::label(pod, labels::SERVE) == "true").count()
    }
}
