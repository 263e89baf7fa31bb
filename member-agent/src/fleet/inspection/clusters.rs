//! The RayClusters of a copy. Every inspection starts here, so none reaches a pod that the fleet does not own.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayService},
};

use crate::{
    fleet::{copies::assignment, membership::Membership},
    kubernetes::pods,
    ray::{cluster::Group, token},
    serve::dashboard::Target,
};

pub struct CopyCluster {
    pub service: Arc<RayService>,
    pub cluster: Arc<RayCluster>,
    /// 0 if it is not known.
    pub revision: u32,
    pub pods: Vec<Arc<Pod>>,
}

impl CopyCluster {
    /// Never empty, and with the one that serves first. The revision 0 stands for any.
    pub fn all_of(membership: &Membership, key: &ObjectKey, revision: u32) -> Result<Vec<Self>> {
        membership.require_namespace(&key.namespace)?;
        let service = membership.copy(key);
        let service = service.with_context(|| format!("the RayService {key} does not exist yet"))?;
        let caches = &membership.caches;
        let clusters = caches.ray_clusters.owned_by(&*service).into_iter();
        let clusters = clusters.map(|cluster| Self {
            revision: assignment::revision_in(&service, &cluster.name_any()),
            pods: caches.pods.owned_by(&*cluster),
            service: service.clone(),
            cluster,
        });
        let mut clusters: Vec<_> = clusters.collect();
        ensure!(!clusters.is_empty(), "the RayService {key} has no RayCluster yet");
        clusters.retain(|it| revision == 0 || it.revision == revision);
        ensure!(!clusters.is_empty(), "no RayCluster of {key} runs revision {revision}");
        let status = service.status.as_ref();
        let active = status.map_or("", |it| &it.active_service_status.ray_cluster_name);
        clusters.sort_by_key(|it| it.cluster.name_any() != active);
        Ok(clusters)
    }

    pub async fn dashboard(&self, client: &Client) -> Result<Target> {
        let head = pods::head(&self.pods).filter(|head| pods::runs_ray(head));
        let head = head.with_context(|| format!("the head of {} is not running", self.cluster.name_any()))?;
        let token = token::read(client, head).await?;
        Target::new(
            head,
            Group::head(&self.cluster).dashboard_port_of(head),
            token.as_deref(),
        )
    }
}
