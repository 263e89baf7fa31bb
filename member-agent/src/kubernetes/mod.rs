//! What the reconcilers share: watched copies of the objects, a worker for each object, and careful writes.

mod api_health;
mod cache;
pub mod conditions;
pub mod pods;
mod workers;
pub mod write;

use std::sync::Arc;

pub use api_health::ApiHealth;
pub use cache::Cache;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{Client, Resource};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayService, labels},
};
pub use workers::{Next, Reconcile, Workers};

pub struct Caches {
    pub client: Client,
    pub api_health: Arc<ApiHealth>,
    pub ray_services: Arc<Cache<RayService>>,
    pub ray_clusters: Arc<Cache<RayCluster>>,
    pub pods: Arc<Cache<Pod>>,
    pub services: Arc<Cache<Service>>,
}

impl Caches {
    /// Returns once every cache holds its first full list.
    pub async fn start(client: &Client) -> Arc<Self> {
        let api_health = ApiHealth::start(client.clone());
        let (ray_services, ray_clusters, pods, services) = tokio::join!(
            Cache::start(client, &api_health, "", |_| {}),
            Cache::start(client, &api_health, "", |_| {}),
            Cache::start(client, &api_health, labels::NODE_TYPE, pods::trim),
            Cache::start(client, &api_health, write::MANAGED_LABEL, |_| {}),
        );
        Arc::new(Self { client: client.clone(), api_health, ray_services, ray_clusters, pods, services })
    }
}

pub fn key_of(object: &impl Resource) -> ObjectKey {
    let meta = object.meta();
    ObjectKey::new(meta.namespace.clone().unwrap_or_default(), meta.name.clone().unwrap_or_default())
}

/// The key of the object's controller, if that is an `Owner`.
pub fn owner_key<Owner: Resource<DynamicType = ()>>(object: &impl Resource) -> Option<ObjectKey> {
    let owner = cache::controller(object).filter(|owner| owner.kind == Owner::kind(&()))?;
    Some(ObjectKey::new(object.meta().namespace.clone()?, &owner.name))
}

pub fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}
