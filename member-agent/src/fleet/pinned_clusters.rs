//! Pinned clusters. Each is created if it is not there, and never changed, since Ray's autoscaler may own parts of it.

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::{Api, ResourceExt, api::DeleteParams};
use parking_lot::Mutex;
use rayfleet_proto::{ClusterReport, ServiceRef, cluster_instruction::Action};
use rayfleet_resources::{names::ObjectKey, ray::RayCluster};
use serde_json::json;
use tokio::sync::Notify;

use super::{membership::Membership, report_tracker::ReportTracker};
use crate::kubernetes::{FLEET_LABEL, Next, Reconcile, conditions, controller, ensure, is_deleting, namespaces, write};

const ID: &str = "rayfleet.dev/pinned";

pub struct PinnedClusters {
    membership: Arc<Membership>,
    reports_ready: Arc<Notify>,
    /// Each instruction has the cluster's id.
    tracker: Mutex<ReportTracker<(Action, String), ClusterReport>>,
}

/// A copy's RayCluster has the fleet's label too, but belongs to its RayService.
pub fn is_pinned(cluster: &RayCluster) -> bool {
    controller(cluster).is_none()
        && cluster
            .metadata
            .labels
            .as_ref()
            .is_some_and(|labels| labels.contains_key(FLEET_LABEL))
}

impl PinnedClusters {
    pub fn new(membership: Arc<Membership>, reports_ready: Arc<Notify>) -> Self {
        Self {
            membership,
            reports_ready,
            tracker: ReportTracker::new().into(),
        }
    }

    /// The clusters stay as they are, but are no longer made again.
    pub fn forget_instructions(&self) {
        *self.tracker.lock() = ReportTracker::new();
    }

    pub fn instruct(&self, key: ObjectKey, action: Action, id: String) {
        self.tracker.lock().insert(key, (action, id));
    }

    pub fn take_reports(&self) -> Vec<ClusterReport> {
        self.tracker.lock().take_reports()
    }

    fn is_ours(&self, cluster: &RayCluster, id: &str) -> bool {
        is_pinned(cluster)
            && self.membership.is_ours(cluster)
            && cluster.annotations().get(ID).is_some_and(|own| own == id)
    }

    async fn run(&self, key: &ObjectKey, json: &str, id: &str) -> Result<ClusterReport> {
        let caches = &self.membership.caches;
        self.membership.require_namespace(&key.namespace)?;
        let Some(live) = ensure::find(&caches.client, Some(&caches.ray_clusters), key).await? else {
            let mut wanted = serde_json::from_str::<RayCluster>(json)
                .ok()
                .context("the assigned RayCluster cannot be read")?;
            (wanted.metadata.namespace, wanted.metadata.name) = (Some(key.namespace.clone()), Some(key.name.clone()));
            wanted
                .metadata
                .labels
                .get_or_insert_default()
                .insert(FLEET_LABEL.to_owned(), self.membership.fleet_id.clone());
            wanted.annotations_mut().insert(ID.to_owned(), id.to_owned());
            namespaces::create_if_absent(&caches.client, &key.namespace).await?;
            write::create_if_absent::<RayCluster>(&caches.client, &json!(wanted)).await?;
            return Ok(ClusterReport::default());
        };
        ensure::require_ours::<RayCluster>(key, self.is_ours(&live, id))?;
        let status = live.status.unwrap_or_default();
        Ok(ClusterReport {
            state: status.state,
            message: status.reason,
            endpoints: status.endpoints,
            ..ClusterReport::default()
        })
    }

    async fn remove(&self, key: &ObjectKey, id: &str) -> Result<ClusterReport> {
        let client = &self.membership.caches.client;
        // Not from the cache, which may not show one that was made a moment ago.
        let live = Api::<RayCluster>::namespaced(client.clone(), &key.namespace)
            .get_opt(&key.name)
            .await?
            .filter(|it| self.is_ours(it, id));
        if let Some(cluster) = live.as_ref().filter(|cluster| !is_deleting(*cluster)) {
            write::delete(client, cluster, DeleteParams::foreground()).await?;
        }
        Ok(ClusterReport {
            gone: live.is_none(),
            ..ClusterReport::default()
        })
    }
}

impl Reconcile for PinnedClusters {
    const KIND: &str = "pinned cluster";
    type State = ();

    fn keys(&self) -> Vec<ObjectKey> {
        self.tracker.lock().keys()
    }

    async fn reconcile(&self, key: &ObjectKey, (): &mut ()) -> Result<Next> {
        let Some(instruction) = self.tracker.lock().instruction(key) else {
            return Ok(Next::Forget);
        };
        let outcome = match &instruction {
            (Action::Run(json), id) => self.run(key, json, id).await,
            (Action::Remove(_), id) => self.remove(key, id).await,
        };
        let mut report = outcome.as_ref().cloned().unwrap_or_else(|error| ClusterReport {
            state: "failed".to_owned(),
            message: conditions::shorten(&write::explain(error)),
            ..ClusterReport::default()
        });
        report.cluster = Some(ServiceRef::new(&key.namespace, &key.name));
        let mut tracker = self.tracker.lock();
        let is_gone = report.gone;
        if tracker.report(key, &instruction, report) {
            self.reports_ready.notify_one();
            // If this report is lost, the next session brings the removal again.
            if is_gone {
                tracker.remove(key);
                return Ok(Next::Forget);
            }
        }
        outcome.map(|_| Next::OnChange)
    }
}
