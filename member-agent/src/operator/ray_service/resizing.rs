//! Gives up a RayCluster's idle workers first, and tells when a step of an incremental upgrade has been reached.

use std::collections::BTreeSet;

use anyhow::Context;
use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_resources::ray::{RayCluster, RayClusterSpec};

use super::{cluster_set::OwnedCluster, idle_workers, worker_share::WorkerShare};
use crate::{
    kubernetes::{Caches, pods, write},
    serve::{ServeMonitor, actors, dashboard::Dashboard, health::Health},
};

pub struct Resizer<'a> {
    pub caches: &'a Caches,
    pub dashboard: &'a Dashboard,
    pub monitor: &'a ServeMonitor,
}

/// What one RayCluster is to have of its workers.
pub struct WantedShare<'a> {
    /// `None` outside an incremental upgrade.
    pub percent: Option<u32>,
    /// The RayService's spec, if the RayCluster runs that. Otherwise its whole is what it had when the upgrade began.
    pub whole: Option<&'a RayClusterSpec>,
}

impl Resizer<'_> {
    /// Changes `spec`, which is to be written to the RayCluster along with its record.
    pub async fn resize(
        &self,
        owned: &mut OwnedCluster,
        spec: &mut RayClusterSpec,
        wanted: WantedShare<'_>,
        health: &Health,
    ) {
        let now = Timestamp::now();
        let mut share = match (owned.record.worker_share.take(), wanted.percent) {
            (Some(share), _) => share,
            (None, Some(percent)) => WorkerShare::of(spec, percent, now),
            (None, None) => return self.spare_busy_workers(&owned.cluster, spec, health).await,
        };
        share.set_percent(wanted.percent.unwrap_or(100), now);
        if let Some(whole) = wanted.whole {
            share.set_whole(whole);
        }
        let busy = if share.has_surplus(spec) {
            self.busy_nodes(&owned.cluster, health).await
        } else {
            None
        };
        share.apply(spec, &self.caches.pods.owned_by(&*owned.cluster), busy.as_ref());
        let is_needed = wanted.percent.is_some() || share.has_surplus(spec);
        owned.record.worker_share = is_needed.then_some(share);
    }

    /// For a `spec` that lowers a group's count.
    async fn spare_busy_workers(&self, cluster: &RayCluster, spec: &mut RayClusterSpec, health: &Health) {
        for (group, before) in spec.worker_group_specs.iter_mut().zip(&cluster.spec.worker_group_specs) {
            let surplus = usize::try_from(before.wanted_replicas() - group.wanted_replicas()).unwrap_or(0);
            if surplus > 0 && group.group_name == before.group_name && !spec.enable_in_tree_autoscaling {
                let busy = self.busy_nodes(cluster, health).await;
                idle_workers::name_for_deletion(group, surplus, &self.caches.pods.owned_by(cluster), busy.as_ref());
            }
        }
    }

    /// `None` if that is not known, or while Ray may still be placing replicas.
    async fn busy_nodes(&self, cluster: &RayCluster, health: &Health) -> Option<BTreeSet<String>> {
        if health.issue.is_some() {
            return health.cannot_answer().then(BTreeSet::new);
        }
        let all = self.caches.pods.owned_by(cluster);
        let ask = async {
            let head = pods::head(&all).context("there is no head")?;
            let target = self.monitor.dashboard_target(cluster, head).await?;
            actors::busy_nodes(self.dashboard, &target).await
        };
        let warn = |error: &anyhow::Error| {
            let cause = match error.downcast_ref::<crate::serve::dashboard::Refusal>() {
                Some(refusal) => format!("Ray answered {}", refusal.status),
                None => write::explain(error),
            };
            tracing::warn!(
                ray_cluster = cluster.name_any(),
                cause,
                "cannot tell which workers are idle"
            );
        };
        ask.await.inspect_err(warn).ok()
    }

    /// Whether the other RayCluster need not wait for this one any longer.
    pub fn is_resized(&self, owned: &OwnedCluster, is_new: bool, health: &Health) -> bool {
        let Some(share) = &owned.record.worker_share else {
            return false;
        };
        let live = &owned.cluster.spec;
        // Nothing says how many workers the autoscaler should have given a new RayCluster.
        let has_freed_room = (is_new && live.enable_in_tree_autoscaling)
            || share.has_freed_room(live, &self.caches.pods.owned_by(&*owned.cluster));
        let has_replicas = health.issue.is_none() || health.cannot_answer();
        (has_freed_room && has_replicas) || share.is_overdue(Timestamp::now())
    }
}
