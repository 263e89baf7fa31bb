//! The RayCluster reconciler: keeps a head, its workers and their Service running.

pub mod auth;
pub mod blueprint;
mod expectations;
mod pod;
mod scale;
pub mod services;
mod status;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{ResourceExt, api::DeleteParams};
use rayfleet_resources::{names::ObjectKey, ray::RayCluster};
use tokio::time::Instant;

use self::{blueprint::Blueprint, expectations::Expectations, scale::Change, status::Fault};
use crate::kubernetes::{Caches, Next, Reconcile, Workers, is_deleting, key_of, owner_key, write};

/// How soon to look again while the cache has not caught up with a write.
const CATCH_UP: Duration = Duration::from_secs(5);

pub struct Reconciler {
    pub caches: Arc<Caches>,
    pub domain: String,
}

#[derive(Default)]
pub struct Memory {
    /// The rest is about this object, and not about an earlier one of the same name.
    uid: Option<String>,
    expectations: Expectations,
}

pub fn follow_changes(caches: &Caches, workers: &Arc<Workers<Reconciler>>) {
    caches.ray_clusters.listen(workers.waker(|cluster| Some(key_of(cluster))));
    caches.pods.listen(workers.waker(owner_key::<RayCluster>));
    caches.services.listen(workers.waker(owner_key::<RayCluster>));
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayCluster";
    type Memory = Memory;

    async fn reconcile(&self, key: &ObjectKey, memory: &mut Memory) -> Result<Next> {
        let Some(cluster) = self.caches.ray_clusters.get(key).filter(|cluster| !is_deleting(&**cluster)) else {
            return Ok(Next::Forget);
        };
        if memory.uid != cluster.uid() {
            *memory = Memory { uid: cluster.uid(), ..Memory::default() };
        }
        let pods = memory.expectations.overlay(self.caches.pods.owned_by(&*cluster), Instant::now());

        let outcome = match Blueprint::of(&cluster) {
            Ok(blueprint) => self.converge(&blueprint, &pods, &mut memory.expectations).await,
            Err(problems) => Err(Fault { reason: status::INVALID_SPEC, error: problems.into() }),
        };
        if let Some(status) = status::next(&cluster, &pods, outcome.as_ref().err(), Timestamp::now()) {
            write::status(&self.caches.client, &*cluster, status).await?;
        }
        match outcome {
            Err(fault) if fault.reason != status::INVALID_SPEC => Err(fault.error),
            _ if memory.expectations.are_met() => Ok(Next::OnChange),
            _ => Ok(Next::After(CATCH_UP)),
        }
    }
}

impl Reconciler {
    async fn converge(
        &self,
        blueprint: &Blueprint<'_>,
        pods: &[Arc<Pod>],
        expectations: &mut Expectations,
    ) -> Result<(), Fault> {
        let head_service = services::head_service(blueprint);
        write::ensure_service(&self.caches, blueprint.cluster, head_service)
            .await
            .map_err(Fault::of("FailedCreateService"))?;

        for change in scale::changes(blueprint, pods) {
            let reason = change.failure_reason();
            self.apply(blueprint, change, expectations).await.map_err(Fault::of(reason))?;
        }
        Ok(())
    }

    async fn apply(
        &self,
        blueprint: &Blueprint<'_>,
        change: Change<'_>,
        expectations: &mut Expectations,
    ) -> Result<()> {
        let client = &self.caches.client;
        match change {
            Change::Create { group, index } => {
                if let Some(secret) = auth::generated_secret(blueprint).filter(|_| group.is_head()) {
                    write::create_if_absent::<Secret>(client, &secret).await?;
                }
                let pod = pod::build(blueprint, group, index, &self.domain);
                let pod: Pod =
                    write::create(client, &pod).await.with_context(|| format!("creating a pod of {}", group.name))?;
                tracing::info!("created Pod {}", key_of(&pod));
                expectations.created(pod, Instant::now());
            }
            Change::Delete(pod) => {
                write::delete(client, pod, DeleteParams::default()).await?;
                expectations.deleted(pod);
            }
        }
        Ok(())
    }
}
