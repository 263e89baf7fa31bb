//! Lets gateways reach the new RayCluster of an incremental upgrade, and tells the control plane of each step.

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_proto::{self as proto, ReachedSplit};
use rayfleet_reasons::{Reason, member::RayServiceReason};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayService, RayServiceStatus, SETTLED, Split, annotations::SPLIT},
};

use crate::{
    fleet::exposure::Exposure,
    kubernetes::{Caches, conditions, ensure, is_controlled_by, key_of},
    operator::ray_service::serve_service_for,
};

fn split(copy: &RayService) -> Option<Split> {
    serde_json::from_str(copy.annotations().get(SPLIT)?).ok()
}

fn cluster_key(copy: &RayService, name: &str) -> ObjectKey {
    ObjectKey::new(key_of(copy).namespace, name)
}

/// `None` unless an incremental upgrade has a second RayCluster.
pub fn name<'a>(copy: &RayService, status: &'a RayServiceStatus) -> Option<&'a str> {
    let name = &status.pending_service_status.ray_cluster_name;
    split(copy).and((!name.is_empty()).then_some(name))
}

/// The member ingress takes the RayCluster for a copy of its own, since its Service has the name of a copy's. That Service
/// outlasts the switch, until the control plane has ended the upgrade.
pub async fn expose(caches: &Caches, copy: &RayService) -> Result<()> {
    let status = copy.status.clone().unwrap_or_default();
    let pending = name(copy, &status).map(|name| cluster_key(copy, name));
    if let Some(key) = &pending
        && let Some(cluster) = caches.ray_clusters.get(key)
        && let Some(serve) = serve_service_for(copy, &cluster)
        && let Some(exposed) = Exposure::new_cluster_service(copy, key, &serve)
    {
        ensure::service(caches, copy, exposed).await?;
    }
    let active = split(copy).map(|_| cluster_key(copy, &status.active_service_status.ray_cluster_name));
    let kept = [pending.or(active), Some(key_of(copy))].map(|key| key.as_ref().map(Exposure::key));
    let is_obsolete = |it: &Service| Exposure::is_own(it) && !kept.contains(&Some(key_of(it)));
    ensure::prune_services(caches, copy, is_obsolete).await
}

/// `None` unless the RayClusters are as the copy's present step asks, and the new one is exposed.
pub fn reached_split(caches: &Caches, copy: &RayService, status: &RayServiceStatus) -> Option<ReachedSplit> {
    let (split, name) = (split(copy)?, name(copy, status)?);
    let settled = conditions::find(&status.conditions, SETTLED)?;
    // A step changes no generation, so only the message shows which one the status is about.
    let is_reached = settled.reason == RayServiceReason::StepReached.name()
        && settled.message == split.to_string()
        && copy.metadata.generation == Some(status.observed_generation);
    let exposed = caches.services.get(&Exposure::key(&cluster_key(copy, name)))?;
    (is_reached && is_controlled_by(&*exposed, copy)).then(|| ReachedSplit {
        split: Some(proto::Split {
            old_percent: split.old_percent,
            new_percent: split.new_percent,
            may_switch: split.may_switch,
        }),
        new_cluster: name.to_owned(),
        max_ongoing_requests: 0,
    })
}
