//! Writes a copy's ConfigMaps, repairs them, and deletes the versions that nothing uses.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, Patch},
};
use rayfleet_resources::{manifest::references, names::ObjectKey, ray::RayService};
use serde_json::json;

use super::{
    delivery::{self, DeliveredMap},
    ownership::Ownership,
};
use crate::kubernetes::{Caches, FLEET_LABEL, ensure, is_owned_by, write};

pub struct ConfigMaps<'a> {
    pub caches: &'a Caches,
    pub ownership: Ownership<'a>,
    pub namespace: &'a str,
}

fn has_contents(live: &ConfigMap, wanted: &rayfleet_proto::ConfigMap) -> bool {
    live.data.iter().flatten().eq(&wanted.data) && live.binary_data.is_none()
}

impl ConfigMaps<'_> {
    async fn find(&self, name: &str) -> Result<Option<ConfigMap>> {
        ensure::find(&self.caches.client, None, &ObjectKey::new(self.namespace, name)).await
    }

    async fn find_own(&self, name: &str) -> Result<Option<ConfigMap>> {
        let live = self.find(name).await?;
        live.iter().try_for_each(|live| self.ownership.require(live))?;
        Ok(live)
    }

    /// Fails if one is somebody else's.
    pub async fn check_names(&self, maps: &[DeliveredMap<'_>]) -> Result<()> {
        for map in maps {
            self.find_own(&map.name).await?;
        }
        Ok(())
    }

    /// Whether all exist under their own names, with these contents.
    pub async fn exist_as(&self, sources: &[rayfleet_proto::ConfigMap]) -> Result<bool> {
        for source in sources {
            if !self
                .find(&source.name)
                .await?
                .is_some_and(|it| has_contents(&it, source))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn write_all(&self, service: &RayService, maps: &[DeliveredMap<'_>]) -> Result<()> {
        for map in maps {
            self.write(service, map, self.find_own(&map.name).await?).await?;
        }
        Ok(())
    }

    /// Other contents stay in one that two services share, since they would otherwise undo each other for ever.
    pub async fn repair(&self, service: &RayService, maps: &[DeliveredMap<'_>]) -> Result<()> {
        for map in maps {
            let live = self.find_own(&map.name).await?;
            let is_sound = |live: &ConfigMap| {
                is_owned_by(live, service) && (has_contents(live, map.source) || live.owner_references().len() > 1)
            };
            if !live.as_ref().is_some_and(is_sound) {
                self.write(service, map, live).await?;
            }
        }
        Ok(())
    }

    async fn write(&self, service: &RayService, map: &DeliveredMap<'_>, live: Option<ConfigMap>) -> Result<()> {
        let client = &self.caches.client;
        match live.filter(|live| !has_contents(live, map.source)) {
            Some(other) if other.immutable == Some(true) => {
                write::delete(client, &other, DeleteParams::background()).await?;
            }
            // Applying would leave the keys that somebody else has added.
            Some(other) => drop(write::replace_field(client, &other, "/data", &map.source.data).await?),
            None => {}
        }
        let labels = json!({FLEET_LABEL: self.ownership.fleet_id});
        let metadata = json!({"name": map.name, "labels": labels, "ownerReferences": [service.owner_ref(&())]});
        let mut object =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": map.source.data});
        if map.is_versioned() {
            object["immutable"] = true.into();
        }
        let params = write::apply_params_for(&service.name_any());
        let api = write::api::<ConfigMap>(client, service);
        let applied = api.patch(&map.name, &params, &Patch::Apply(object)).await;
        applied.with_context(|| format!("applying ConfigMap {}", map.name))?;
        Ok(())
    }

    /// Deletes the versions that neither the service nor any of its RayClusters refers to. Returns their names.
    pub async fn delete_unused(&self, service: &RayService) -> Result<BTreeSet<String>> {
        let clusters = self.caches.ray_clusters.owned_by(service);
        let specs: Vec<_> = clusters.iter().map(|cluster| &cluster.spec).collect();
        let in_use = references::config_maps(&json!([service.spec, specs]));
        let unused = &delivery::recorded_names(service) - &in_use;
        for name in &unused {
            if let Some(map) = self.find(name).await?.filter(|map| is_owned_by(map, service)) {
                write::delete(&self.caches.client, &map, DeleteParams::background()).await?;
            }
        }
        Ok(unused)
    }
}
