//! Writes an assignment's objects, and takes over existing ones when it says so.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::{join, try_join};
use kube::ResourceExt;
use rayfleet_proto::{Assignment, Position};
use rayfleet_resources::{
    manifest::references,
    names::ObjectKey,
    ray::{RayService, RayServiceSpec},
};
use serde_json::{Value, json};

use super::{
    assignment,
    config_maps::ConfigMaps,
    delivery::{self, Delivery},
    drift,
    ownership::Ownership,
};
use crate::{
    fleet::membership::belongs_to,
    kubernetes::{
        Caches,
        ensure::{self, Outcome},
        is_deleting, namespaces, write,
    },
};

/// Watching ConfigMaps would take the right to list them all. So a copy's are looked at this often.
const CHECK_PERIOD: Duration = Duration::from_secs(30);

/// What earlier passes have done, and need not be repeated. Each pair begins with the RayService's UID.
#[derive(Default)]
pub struct Applied {
    /// The revision whose ConfigMaps have been written.
    config_maps: Option<(Option<String>, u32)>,
    /// The generation that is known to have no added fields.
    generation: Option<(Option<String>, Option<i64>)>,
    /// `None` if there is no ConfigMap to look after.
    pub next_check: Option<Instant>,
}

pub struct Applier<'a> {
    pub caches: &'a Caches,
    pub fleet_id: &'a str,
    pub key: &'a ObjectKey,
    pub assignment: &'a Assignment,
    pub position: Position,
}

impl<'a> Applier<'a> {
    pub async fn run(&self, applied: &mut Applied) -> Result<()> {
        let client = &self.caches.client;
        let spec = self.assigned_spec()?;
        let (mut live, prepared) = match self.caches.ray_services.get(self.key) {
            Some(cached) => (Some(RayService::clone(&cached)), Ok(())),
            // It is most likely new, and a failover waits for each round trip.
            None => {
                let (live, prepared) = join(ensure::find(client, None, self.key), self.prepare(&spec)).await;
                (live?, prepared)
            }
        };
        let is_adoption = live.as_ref().is_some_and(|it| !belongs_to(it, self.fleet_id));
        let delivery = match &live {
            Some(service) if is_adoption => self.delivery_for_adoption(&spec, service).await?,
            // Somebody deleted it. It is made again once it is gone.
            Some(service) if is_deleting(service) => {
                *applied = Applied::default();
                return Ok(());
            }
            Some(service) => {
                let adopted = service.annotations().get(delivery::ADOPTED).cloned();
                let delivery = self.delivery(&spec, Some(service), adopted);
                // New pods must find the new ConfigMaps, so these go first.
                self.write_config_maps(service, &delivery, applied).await?;
                delivery
            }
            None => prepared.map(|()| self.delivery(&spec, None, None))?,
        };

        let mut versioned = live.as_ref().map(delivery::recorded_names).unwrap_or_default();
        if let Some(service) = live.as_ref().filter(|_| !is_adoption) {
            versioned = &versioned - &self.look_after_config_maps(service, &delivery, applied).await;
        }
        versioned.extend(delivery.versioned_names());
        let wanted = assignment::ray_service(self, spec, live.as_ref(), &delivery, &versioned)?;
        if is_adoption && let Some(service) = &live {
            live = Some(write::replace_field(client, service, "/spec", &wanted["spec"]).await?);
        }
        let service = self.write_service(live, wanted, applied).await?;
        self.write_config_maps(&service, &delivery, applied).await?;
        applied.next_check = (!delivery.maps.is_empty() || !versioned.is_empty())
            .then(|| applied.next_check.unwrap_or_else(|| Instant::now() + CHECK_PERIOD));
        Ok(())
    }

    fn assigned_spec(&self) -> Result<Value> {
        let spec: RayServiceSpec =
            serde_json::from_str(&self.assignment.ray_service).context("reading the assigned spec")?;
        let problems = spec.problems(&self.assignment.annotations);
        problems.into_result().context("the assigned spec")?;
        Ok(json!(spec))
    }

    fn ownership(&self) -> Ownership<'a> {
        Ownership {
            fleet_id: self.fleet_id,
            adopts: self.assignment.adopt,
        }
    }

    fn config_maps(&self) -> ConfigMaps<'a> {
        ConfigMaps {
            caches: self.caches,
            ownership: self.ownership(),
            namespace: &self.key.namespace,
        }
    }

    /// What a RayService that does not exist yet needs first.
    async fn prepare(&self, spec: &Value) -> Result<()> {
        let delivery = self.delivery(spec, None, None);
        let namespace = namespaces::create_if_absent(&self.caches.client, &self.key.namespace);
        try_join(self.config_maps().check_names(&delivery.maps), namespace).await?;
        Ok(())
    }

    fn delivery(&self, spec: &Value, live: Option<&RayService>, adopted: Option<String>) -> Delivery<'a> {
        let clusters = live.map(|it| self.caches.ray_clusters.owned_by(it)).unwrap_or_default();
        let of_clusters = clusters.iter().map(|cluster| &cluster.spec);
        let in_member = of_clusters.chain(live.map(|service| &service.spec.ray_cluster_config));
        Delivery::of(&self.key.name, spec, &self.assignment.config_maps, in_member, adopted)
    }

    async fn delivery_for_adoption(&self, spec: &Value, service: &RayService) -> Result<Delivery<'a>> {
        self.ownership().require(service)?;
        ensure!(
            self.assignment.capacity_percent == 100,
            "RayService {} is not adopted, because as a standby it would lose capacity. Name this member first in \
             placement.prefer",
            self.key
        );
        let sources = &self.assignment.config_maps;
        // One that has been a copy before says for itself what it runs.
        let runs_them = delivery::unversioned_digest(&service.spec.ray_cluster_config).is_none()
            && references::config_maps(&json!(service.spec)) == references::config_maps(spec)
            && self.config_maps().exist_as(sources).await?;
        let delivery = self.delivery(
            spec,
            Some(service),
            runs_them.then(|| delivery::contents_digest(sources)),
        );
        self.config_maps().check_names(&delivery.maps).await?;
        Ok(delivery)
    }

    async fn write_service(
        &self,
        live: Option<RayService>,
        wanted: Value,
        applied: &mut Applied,
    ) -> Result<RayService> {
        let client = &self.caches.client;
        let (mut service, outcome) = ensure::apply(client, live, wanted.clone()).await?;
        if outcome != Outcome::Unchanged {
            let Assignment {
                revision,
                capacity_percent,
                ..
            } = self.assignment;
            tracing::info!(service = %self.key, revision, capacity_percent, "applied");
        }
        let generation = |service: &RayService| Some((service.uid(), service.metadata.generation));
        if outcome != Outcome::Unchanged || applied.generation != generation(&service) {
            service = drift::remove_added_fields(client, service, &wanted).await?;
            applied.generation = generation(&service);
        }
        drift::remove_added_settings(client, service, &wanted).await
    }

    async fn write_config_maps(
        &self,
        service: &RayService,
        delivery: &Delivery<'_>,
        applied: &mut Applied,
    ) -> Result<()> {
        let written = Some((service.uid(), self.assignment.revision));
        if applied.config_maps != written {
            self.config_maps().write_all(service, &delivery.maps).await?;
            applied.config_maps = written;
            // Until the RayService refers to them, the new versions would seem unused.
            applied.next_check = None;
        }
        Ok(())
    }

    /// Returns the names that it has deleted. It fails no pass, since that would hold up a failover.
    async fn look_after_config_maps(
        &self,
        service: &RayService,
        delivery: &Delivery<'_>,
        applied: &mut Applied,
    ) -> BTreeSet<String> {
        if applied.next_check.take_if(|due| *due <= Instant::now()).is_none() {
            return BTreeSet::new();
        }
        let maps = self.config_maps();
        let deleted = async {
            let deleted = maps.delete_unused(service).await;
            maps.repair(service, &delivery.maps).await.and(deleted)
        };
        deleted.await.unwrap_or_else(|error| {
            tracing::warn!(service = %self.key, cause = write::explain(&error), "cannot look after its ConfigMaps");
            BTreeSet::new()
        })
    }
}
