//! Writes an assignment's objects, and takes over existing ones when it says so.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::{join, try_join, try_join_all};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use rayfleet_proto::{Assignment, Position};
use rayfleet_resources::{names::ObjectKey, ray::RayService};
use serde_json::json;

use super::assignment;
use crate::{
    fleet::membership::belongs_to,
    kubernetes::{
        Caches, FLEET_LABEL,
        ensure::{self, Outcome},
        is_deleting, namespaces,
        write::{self, FIELD_MANAGER},
    },
};

const REFRESHED: &str = "rayfleet.dev/mounts-refreshed";

/// Watching ConfigMaps would take the right to list them all. So it is asked this often whether a copy's are still there.
const CHECK_PERIOD: Duration = Duration::from_secs(30);

/// The ConfigMaps that were last written.
pub struct AppliedConfigMaps {
    /// The RayService's UID, and the revision.
    to: (Option<String>, u32),
    pub next_check: Instant,
}

pub struct Applier<'a> {
    pub caches: &'a Caches,
    pub fleet_id: &'a str,
    pub key: &'a ObjectKey,
    pub assignment: &'a Assignment,
    pub position: Position,
}

impl Applier<'_> {
    pub async fn run(&self, applied_maps: &mut Option<AppliedConfigMaps>) -> Result<()> {
        let client = &self.caches.client;
        let (mut live, prepared) = match self.caches.ray_services.get(self.key) {
            Some(cached) => (Some(RayService::clone(&cached)), Ok(())),
            // It is most likely new, and a failover waits for each round trip.
            None => {
                let prepare = try_join(
                    self.check_config_maps(),
                    namespaces::create_if_absent(client, &self.key.namespace),
                );
                let (live, prepared) = join(ensure::find(client, None, self.key), prepare).await;
                (live?, prepared.map(drop))
            }
        };
        let mut adopted_maps = live.as_ref().and_then(assignment::adopted_config_maps);
        let mut is_adoption = false;
        match &live {
            // Somebody deleted it. It is made again once it is gone.
            Some(service) if self.is_ours(service) && is_deleting(service) => return Ok(()),
            // New pods must find the new ConfigMaps, so these go first.
            Some(service) if self.is_ours(service) => self.apply_config_maps(service, applied_maps).await?,
            Some(service) => {
                self.require_ours_or_adoptable::<RayService>(&self.key.name, service)?;
                ensure!(
                    self.assignment.capacity_percent == 100,
                    "RayService {} is not adopted, because as a standby it would lose capacity. Name this member first \
                     in placement.prefer",
                    self.key
                );
                let is_unchanged = self.check_config_maps().await?;
                adopted_maps = (is_unchanged && assignment::config_maps_of(&service.spec.ray_cluster_config).is_none())
                    .then(|| assignment::config_maps_digest(self.assignment));
                is_adoption = true;
            }
            None => prepared?,
        }

        let wanted = assignment::ray_service(self, live.as_ref(), adopted_maps)?;
        if is_adoption && let Some(service) = &live {
            live = Some(write::replace_field(client, service, "/spec", &wanted["spec"]).await?);
        }
        let (service, outcome) = ensure::apply(client, live, wanted).await?;
        if outcome != Outcome::Unchanged {
            let Assignment {
                revision,
                capacity_percent,
                ..
            } = self.assignment;
            tracing::info!(service = %self.key, revision, capacity_percent, "applied");
            self.remove_other_managers(&service).await?;
        }
        self.apply_config_maps(&service, applied_maps).await?;
        // Last, and no failure of the pass: it must not hold up a failover.
        if let Some(applied_maps) = applied_maps.as_mut().filter(|it| it.next_check <= Instant::now()) {
            applied_maps.next_check = Instant::now() + CHECK_PERIOD;
            if let Err(error) = self.repair_config_maps(&service).await {
                tracing::warn!(service = %self.key, cause = write::explain(&error), "cannot look after its ConfigMaps");
            }
        }
        Ok(())
    }

    fn is_ours(&self, object: &impl ResourceExt) -> bool {
        belongs_to(object, self.fleet_id)
    }

    fn require_ours_or_adoptable<K: write::Object>(&self, name: &str, object: &impl ResourceExt) -> Result<()> {
        let can_adopt = self.assignment.adopt && !object.labels().contains_key(FLEET_LABEL);
        ensure::require_ours::<K>(
            &ObjectKey::new(&self.key.namespace, name),
            self.is_ours(object) || can_adopt,
        )
    }

    /// Applying removes a field only if nobody else has a claim on it, as whoever wrote an adopted RayService has.
    async fn remove_other_managers(&self, service: &RayService) -> Result<()> {
        let mut managers = service.managed_fields().to_vec();
        managers.retain(|entry| {
            let is_ours =
                entry.manager.as_deref() == Some(FIELD_MANAGER) && entry.operation.as_deref() == Some("Apply");
            is_ours || json!(entry.fields_v1)["f:spec"].is_null()
        });
        if managers.len() < service.managed_fields().len() {
            write::merge(
                &self.caches.client,
                service,
                json!({"metadata": {"managedFields": managers}}),
            )
            .await?;
        }
        Ok(())
    }

    /// Fails if one is somebody else's. Returns whether all are there already, with the same contents.
    async fn check_config_maps(&self) -> Result<bool> {
        let mut are_all_there = true;
        for map in &self.assignment.config_maps {
            let key = ObjectKey::new(&self.key.namespace, &map.name);
            let live = ensure::find::<ConfigMap>(&self.caches.client, None, &key).await?;
            live.iter()
                .try_for_each(|live| self.require_ours_or_adoptable::<ConfigMap>(&map.name, live))?;
            are_all_there &= live.is_some_and(|live| live.data.unwrap_or_default() == map.data);
        }
        Ok(are_all_there)
    }

    async fn apply_config_maps(
        &self,
        service: &RayService,
        applied_maps: &mut Option<AppliedConfigMaps>,
    ) -> Result<()> {
        let to = (service.uid(), self.assignment.revision);
        if applied_maps.as_ref().is_none_or(|before| before.to != to) {
            self.write_config_maps(service).await?;
            *applied_maps = Some(AppliedConfigMaps {
                to,
                next_check: Instant::now() + CHECK_PERIOD,
            });
        }
        Ok(())
    }

    async fn write_config_maps(&self, service: &RayService) -> Result<()> {
        let were_current = self.check_config_maps().await?;
        // A manager for each service, so that two which share a ConfigMap both stay among its owners.
        let params = PatchParams::apply(&format!("{FIELD_MANAGER}/{}", service.name_any())).force();
        for map in &self.assignment.config_maps {
            let patch = Patch::Apply(assignment::config_map(service, map, self.fleet_id));
            let applied = write::api::<ConfigMap>(&self.caches.client, service)
                .patch(&map.name, &params, &patch)
                .await;
            applied.with_context(|| format!("applying ConfigMap {}", map.name))?;
        }
        if !were_current {
            self.refresh_mounts(service).await?;
        }
        Ok(())
    }

    /// Other contents are left, since two services that share one would otherwise undo each other for ever.
    async fn repair_config_maps(&self, service: &RayService) -> Result<()> {
        let api = write::api::<ConfigMap>(&self.caches.client, service);
        let found = try_join_all(
            self.assignment
                .config_maps
                .iter()
                .map(|map| api.get_metadata_opt(&map.name)),
        )
        .await?;
        // Another service that shares one may have made it again, for itself alone.
        let is_owner = |owner: &OwnerReference| Some(&owner.uid) == service.metadata.uid.as_ref();
        if !found.iter().all(|map| {
            map.as_ref()
                .is_some_and(|map| map.owner_references().iter().any(is_owner))
        }) {
            self.write_config_maps(service).await?;
        }
        Ok(())
    }

    /// After a rollback, the RayCluster that stays would show the bad contents to any replica that restarts in the
    /// next minute or two. A kubelet refreshes a pod's volumes at once when its annotations change.
    async fn refresh_mounts(&self, service: &RayService) -> Result<()> {
        let digest = assignment::config_maps_digest(self.assignment);
        let touch = json!({"metadata": {"annotations": {REFRESHED: self.position.to_string()}}});
        for cluster in self.caches.ray_clusters.owned_by(service) {
            if assignment::config_maps_of(&cluster.spec)
                .or(assignment::adopted_config_maps(service))
                .as_ref()
                == Some(&digest)
            {
                for pod in self.caches.pods.owned_by(&*cluster) {
                    write::merge(&self.caches.client, &*pod, touch.clone()).await?;
                }
            }
        }
        Ok(())
    }
}
