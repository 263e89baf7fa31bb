//! Deletes the RayClusters that are no longer needed, once no request can be lost by it.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_reasons::member::WarningEvent;
use rayfleet_resources::ray::{RayCluster, RayService, healing::Healing};
use serde_json::json;

use super::{
    children::{self, is_serve_service},
    cluster_set::OwnedCluster,
};
use crate::{
    kubernetes::{Caches, elapsed, ensure, is_controlled_by, selected_cluster, write},
    serve::{
        dashboard::Dashboard,
        drain::{Drain, IDLE_NEEDED},
    },
};

const DEFAULT_DELAY_SECONDS: i32 = 60;

#[derive(Default)]
pub struct Retirement {
    drain: Drain,
    /// The Service that was last reported as keeping it.
    kept_by: Option<String>,
}

impl Retirement {
    pub async fn retire(
        &mut self,
        caches: &Caches,
        dashboard: &Dashboard,
        service: &RayService,
        healing: &Healing,
        OwnedCluster { cluster, record, .. }: &mut OwnedCluster,
    ) -> Result<()> {
        let client = &caches.client;
        let now = Timestamp::now();
        // KubeRay's incremental upgrades leave each RayCluster a serve Service, which an HTTPRoute may still use.
        let is_routed =
            |own: &Service| is_serve_service(own) && !own.annotations().contains_key(ensure::APPLIED_ANNOTATION);
        let mut others = caches.services.beside(&**cluster);
        others.retain(|other| !is_controlled_by(&**other, &**cluster) || is_routed(other));
        if let Some(selector) = others.into_iter().find(|other| selects(other, cluster)) {
            // One of the RayService's own is only a moment behind the switch.
            let name = selector.name_any();
            if !is_controlled_by(&*selector, service) && self.kept_by.as_ref() != Some(&name) {
                self.kept_by = Some(name.clone());
                let message = format!(
                    "RayCluster {} is kept, because the Service {name} selects it",
                    cluster.name_any()
                );
                caches
                    .events
                    .warning(service, WarningEvent::RayClusterStillSelected, &message);
            }
            return Ok(());
        }

        if record.has_served {
            let Some(retired_at) = record.retired_at else {
                record.retired_at = Some(now);
                let patch = json!({"metadata": {"annotations": record.annotations(None)}});
                return write::merge_if_unchanged(client, &**cluster, patch).await.map(drop);
            };
            let delay = service
                .spec
                .ray_cluster_deletion_delay_seconds
                .unwrap_or(DEFAULT_DELAY_SECONDS);
            let delay = Duration::from_secs(if service.spec.suspend {
                0
            } else {
                delay.unsigned_abs().into()
            });
            let age = elapsed(retired_at, now);
            let pods = caches.pods.owned_by(&**cluster);
            let is_drained = age >= healing.drain
                || (age + IDLE_NEEDED >= delay && self.drain.is_done(client, dashboard, &pods).await);
            if age < delay || !is_drained {
                return Ok(());
            }
        }

        // The cache may be behind a switch that this very agent made.
        let serve = ensure::find::<Service>(client, None, &children::serve_service_key(service)).await?;
        if serve.is_some_and(|serve| selects(&serve, cluster)) {
            return Ok(());
        }
        ensure::remove_child::<RayCluster>(caches, service, cluster).await
    }
}

fn selects(service: &Service, cluster: &RayCluster) -> bool {
    selected_cluster(service) == Some(&cluster.name_any())
}
