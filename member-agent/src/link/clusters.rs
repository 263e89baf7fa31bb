//! Pinned clusters. Each is created if it is not there, and never changed, since Ray's autoscaler may own parts of it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::{Api, ResourceExt, api::DeleteParams};
use parking_lot::Mutex;
use rayfleet_proto::{ClusterReport, ServiceRef, cluster_instruction::Action};
use rayfleet_resources::{names::ObjectKey, ray::RayCluster};
use serde_json::json;

use super::{assignment::FLEET_LABEL, copies::Copies, delivery::create_namespace, ledger::Ledger};
use crate::kubernetes::{Next, Reconcile, conditions, controller, ensure, is_deleting, write};

const ID: &str = "rayfleet.dev/pinned";

pub struct Clusters {
    copies: Arc<Copies>,
    /// Each order has the cluster's id.
    ledger: Mutex<Ledger<(Action, String), ClusterReport>>,
}

/// A copy's RayCluster has the fleet's label too, but belongs to its RayService.
pub fn is_pinned(cluster: &RayCluster) -> bool {
    controller(cluster).is_none()
        && cluster.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(FLEET_LABEL))
}

impl Clusters {
    pub fn new(copies: Arc<Copies>) -> Self {
        Self { copies, ledger: Ledger::new().into() }
    }

    /// They stay as they are, but are no longer made again.
    pub fn forget_orders(&self) {
        *self.ledger.lock() = Ledger::new();
    }

    pub fn instruct(&self, key: ObjectKey, action: Action, id: String) {
        self.ledger.lock().enter(key, (action, id));
    }

    pub fn take_reports(&self) -> Vec<ClusterReport> {
        self.ledger.lock().take_reports()
    }

    fn is_ours(&self, cluster: &RayCluster, id: &str) -> bool {
        is_pinned(cluster) && self.copies.is_ours(cluster) && cluster.annotations().get(ID).is_some_and(|own| own == id)
    }

    async fn run(&self, key: &ObjectKey, json: &str, id: &str) -> Result<ClusterReport> {
        let caches = &self.copies.caches;
        ensure!(
            self.copies.namespaces.allows(&key.namespace),
            "this member does not let the fleet use the namespace {}",
            key.namespace
        );
        let Some(live) = ensure::find(&caches.client, Some(&caches.ray_clusters), key).await? else {
            let mut wanted =
                serde_json::from_str::<RayCluster>(json).ok().context("the assigned RayCluster cannot be read")?;
            (wanted.metadata.namespace, wanted.metadata.name) = (Some(key.namespace.clone()), Some(key.name.clone()));
            wanted.metadata.labels.get_or_insert_default().insert(FLEET_LABEL.to_owned(), self.copies.fleet_id.clone());
            wanted.annotations_mut().insert(ID.to_owned(), id.to_owned());
            create_namespace(&caches.client, &key.namespace).await?;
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
        let client = &self.copies.caches.client;
        // Not from the cache, which may not show one that was made a moment ago.
        let live = Api::<RayCluster>::namespaced(client.clone(), &key.namespace)
            .get_opt(&key.name)
            .await?
            .filter(|it| self.is_ours(it, id));
        if let Some(cluster) = live.as_ref().filter(|cluster| !is_deleting(*cluster)) {
            write::delete(client, cluster, DeleteParams::foreground()).await?;
        }
        Ok(ClusterReport { gone: live.is_none(), ..ClusterReport::default() })
    }
}

impl Reconcile for Clusters {
    const KIND: &str = "pinned cluster";
    type Memory = ();

    fn keys(&self) -> Vec<ObjectKey> {
        self.ledger.lock().keys()
    }

    async fn reconcile(&self, key: &ObjectKey, (): &mut ()) -> Result<Next> {
        let Some(order) = self.ledger.lock().order(key) else { return Ok(Next::Forget) };
        let outcome = match &order {
            (Action::Run(json), id) => self.run(key, json, id).await,
            (Action::Remove(_), id) => self.remove(key, id).await,
        };
        let mut report = outcome.as_ref().cloned().unwrap_or_else(|error| ClusterReport {
            state: "failed".to_owned(),
            message: conditions::shorten(&write::explain(error)),
            ..ClusterReport::default()
        });
        report.cluster = Some(ServiceRef::new(&key.namespace, &key.name));
        let (mut ledger, is_gone) = (self.ledger.lock(), report.gone);
        if ledger.report(key, &order, report) {
            self.copies.announce_news();
            // If this report is lost, the next session brings the removal again.
            if is_gone {
                ledger.close(key);
                return Ok(Next::Forget);
            }
        }
        outcome.map(|_| Next::OnChange)
    }
}
