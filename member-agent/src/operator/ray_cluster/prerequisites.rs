//! The Secrets and the RBAC objects that a head needs before it can start.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    core::v1::{Secret, ServiceAccount},
    rbac::v1::{Role, RoleBinding},
};
use rayfleet_resources::ray::RayCluster;
use serde_json::Value;

use super::{auth, autoscaler, tls};
use crate::{
    kubernetes::{
        Caches,
        child_kinds::Creatable,
        ensure, is_controlled_by, key_of, owner_key,
        write::{self, Object},
    },
    ray::cluster::ParsedCluster,
};

/// As in KubeRay, an object of the user's own by the same name is used.
pub async fn prepare_for_head(caches: &Caches, parsed: &ParsedCluster<'_>) -> Result<()> {
    let cluster = parsed.cluster;
    create_unless_present::<Secret>(caches, cluster, auth::generated_secret(parsed)).await?;
    create_unless_present::<Secret>(caches, cluster, tls::generated_secret(parsed)?).await?;
    let Some(permissions) = autoscaler::permissions(parsed) else {
        return Ok(());
    };
    create_unless_present::<ServiceAccount>(caches, cluster, permissions.account).await?;
    create_unless_present::<Role>(caches, cluster, Some(permissions.role)).await?;
    match ensure::find::<RoleBinding>(&caches.client, None, &key_of(cluster)).await? {
        Some(other) if !is_controlled_by(&other, cluster) => require_not_leftover(&other, cluster),
        live => ensure::child(caches, cluster, live, permissions.binding)
            .await
            .map(drop),
    }
}

async fn create_unless_present<K: Creatable>(
    caches: &Caches,
    cluster: &RayCluster,
    object: Option<Value>,
) -> Result<()> {
    let Some(object) = object else { return Ok(()) };
    let client = &caches.client;
    let key = ensure::key(&object);
    if write::create_if_absent::<K>(client, &object).await? {
        caches.events.created::<K>(cluster, &key.name);
        return Ok(());
    }
    require_not_leftover(
        &ensure::find::<K>(client, None, &key)
            .await?
            .context("it was deleted meanwhile")?,
        cluster,
    )
}

/// A child that an earlier RayCluster of the same name has left is about to be collected.
fn require_not_leftover<K: Object>(child: &K, cluster: &RayCluster) -> Result<()> {
    let is_leftover = owner_key::<RayCluster>(child) == Some(key_of(cluster)) && !is_controlled_by(child, cluster);
    anyhow::ensure!(
        !is_leftover,
        "waiting for an earlier RayCluster's {} to be deleted",
        K::kind(&())
    );
    Ok(())
}
