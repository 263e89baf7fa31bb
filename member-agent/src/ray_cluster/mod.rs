//! The RayCluster reconciler: keeps a head, its workers and what they need running.

pub mod auth;
mod autoscaler;
pub mod blueprint;
mod deletion;
mod expectations;
mod gates;
mod ingress;
mod lineage;
mod pod;
mod pod_writes;
pub mod redis;
mod scale;
pub mod services;
mod status;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{Pod, Secret, ServiceAccount},
    rbac::v1::{Role, RoleBinding},
};
use kube::ResourceExt;
use rayfleet_reasons::member::{NormalEvent, ReplicaFailureReason, WarningEvent};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayClusterStatus, is_managed_elsewhere, labels},
};
use serde_json::Value;
use tokio::time::Instant;

use self::{
    blueprint::{Blueprint, head_service_name},
    expectations::Expectations,
    pod_writes::Holds,
    status::{Fault, Seen},
};
pub use self::{gates::FeatureGates, pod::TEMPLATE_ANNOTATION};
use crate::kubernetes::{
    Caches, Next, Reconcile, Workers,
    child_kinds::Creatable,
    controller, ensure, is_controlled_by, is_deleting, key_of, owner_key,
    write::{self, Object},
};

/// How soon to look again while time alone may change something. Such a look makes no request.
const TICK: Duration = Duration::from_secs(2);

pub struct Reconciler {
    pub caches: Arc<Caches>,
    pub domain: String,
    pub gates: FeatureGates,
}

#[derive(Default)]
pub struct Memory {
    /// The rest is about this object, and not about an earlier one of the same name.
    uid: Option<String>,
    expectations: Expectations,
    holds: Holds,
    lineage: lineage::Lineage,
}

pub fn follow_changes(caches: &Caches, workers: &Arc<Workers<Reconciler>>) {
    caches.ray_clusters.listen(workers.waker(|cluster| Some(key_of(cluster))));
    caches.pods.listen(workers.waker(owner_key::<RayCluster>));
    caches.services.listen(workers.waker(owner_key::<RayCluster>));
    caches.ingresses.listen(workers.waker(owner_key::<RayCluster>));
}

/// A RayJob's cluster lives and dies by its job, which the agent does not run.
fn is_someone_elses(cluster: &RayCluster) -> bool {
    is_managed_elsewhere(cluster.spec.managed_by.as_deref())
        || controller(cluster).is_some_and(|owner| owner.kind == "RayJob")
        || cluster.labels().get(labels::ORIGIN_KIND).is_some_and(|kind| kind == "RayJob")
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayCluster";
    type Memory = Memory;

    fn keys(&self) -> Vec<ObjectKey> {
        self.caches.ray_clusters.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, memory: &mut Memory) -> Result<Next> {
        let Some(cluster) = self.caches.ray_clusters.get(key).filter(|cluster| !is_someone_elses(cluster)) else {
            return Ok(Next::Forget);
        };
        if memory.uid != cluster.uid() {
            *memory = Memory { uid: cluster.uid(), ..Memory::default() };
        }
        let pods = memory.expectations.overlay(self.caches.pods.owned_by(&*cluster), Instant::now());
        if is_deleting(&*cluster) {
            return self.see_out(&cluster, &pods, memory).await;
        }

        let mut faults = Faults::default();
        match Blueprint::of(&cluster) {
            Ok(blueprint) => {
                // Before any pod, so that no key in Redis goes without its cleanup.
                let (client, finalizer) = (&self.caches.client, deletion::FINALIZER);
                if redis::is_used(&cluster) && write::set_finalizer(client, &*cluster, finalizer, true).await? {
                    return Ok(Next::OnChange);
                }
                self.keep_network(&blueprint, &mut faults).await;
                self.keep_pods(&blueprint, &pods, memory, &mut faults).await;
            }
            Err(problems) => {
                memory.holds = Holds::default();
                faults.first = Some(Fault::new(ReplicaFailureReason::InvalidRayClusterSpec, &problems.into()));
            }
        }
        self.report(&cluster, &pods, faults.first.as_ref()).await?;

        let now = Timestamp::now();
        let is_unsettled = !memory.expectations.are_met() || pods.iter().any(|pod| scale::needs_watching(pod, now));
        match (faults.to_retry, memory.holds.shortest()) {
            (Some(error), _) => Err(error),
            (None, Some(hold)) => Ok(Next::After(hold.min(TICK))),
            (None, None) => Ok(if is_unsettled { Next::After(TICK) } else { Next::OnChange }),
        }
    }
}

/// One that an earlier RayCluster of the same name has left is about to be collected.
fn require_lasting<K: Object>(child: &K, cluster: &RayCluster) -> Result<()> {
    let is_leftover = owner_key::<RayCluster>(child) == Some(key_of(cluster)) && !is_controlled_by(child, cluster);
    anyhow::ensure!(!is_leftover, "waiting for an earlier RayCluster's {} to be deleted", K::kind(&()));
    Ok(())
}

/// What went wrong in a pass. A pass goes on after a fault, so that a refused Ingress, say, holds back no pod.
#[derive(Default)]
struct Faults {
    first: Option<Fault>,
    to_retry: Option<anyhow::Error>,
}

impl Faults {
    /// Whether it went well.
    fn note(&mut self, reason: ReplicaFailureReason, outcome: Result<impl Sized>) -> bool {
        let Err(error) = outcome else { return true };
        if !write::is_stale(&error) {
            self.first.get_or_insert_with(|| Fault::new(reason, &error));
        }
        self.to_retry.get_or_insert(error);
        false
    }
}

impl Reconciler {
    async fn keep_network(&self, blueprint: &Blueprint<'_>, faults: &mut Faults) {
        let (caches, cluster) = (&self.caches, blueprint.cluster);
        let wanted = services::all(blueprint);
        let keys: Vec<_> = wanted.iter().map(ensure::key).collect();
        for service in wanted {
            faults.note(ReplicaFailureReason::FailedCreateService, ensure::service(caches, cluster, service).await);
        }
        let pruned = ensure::prune_services(caches, cluster, |service| !keys.contains(&key_of(service))).await;
        faults.note(ReplicaFailureReason::FailedDeleteService, pruned);

        let existing = caches.ingresses.owned_by(cluster).pop();
        match (ingress::build(blueprint, existing.as_ref().map(|ingress| ingress.name_any())), existing) {
            (Some(wanted), _) => {
                let applied = async {
                    let live = ensure::find(&caches.client, Some(&caches.ingresses), &ensure::key(&wanted)).await?;
                    ensure::child(caches, cluster, live, wanted).await
                };
                faults.note(ReplicaFailureReason::FailedCreateIngress, applied.await);
            }
            (None, Some(unwanted)) => {
                faults.note(
                    ReplicaFailureReason::FailedDeleteIngress,
                    ensure::remove_child(caches, cluster, &*unwanted).await,
                );
            }
            (None, None) => {}
        }
    }

    /// What a head needs before it can start. As in KubeRay, an object of the user's own by the same name is used.
    async fn prepare_for_head(&self, blueprint: &Blueprint<'_>) -> Result<()> {
        let cluster = blueprint.cluster;
        self.provide::<Secret>(cluster, auth::generated_secret(blueprint)).await?;
        let Some(permissions) = autoscaler::permissions(blueprint) else { return Ok(()) };
        self.provide::<ServiceAccount>(cluster, permissions.account).await?;
        self.provide::<Role>(cluster, Some(permissions.role)).await?;
        match ensure::find::<RoleBinding>(&self.caches.client, None, &key_of(cluster)).await? {
            Some(other) if !is_controlled_by(&other, cluster) => require_lasting(&other, cluster),
            live => ensure::child(&self.caches, cluster, live, permissions.binding).await.map(drop),
        }
    }

    async fn provide<K: Creatable>(&self, cluster: &RayCluster, object: Option<Value>) -> Result<()> {
        let (Some(object), client) = (object, &self.caches.client) else { return Ok(()) };
        let key = ensure::key(&object);
        if write::create_if_absent::<K>(client, &object).await? {
            self.caches.events.created::<K>(cluster, &key.name);
            return Ok(());
        }
        require_lasting(&ensure::find::<K>(client, None, &key).await?.context("it was deleted meanwhile")?, cluster)
    }

    async fn report(&self, cluster: &RayCluster, pods: &[Arc<Pod>], fault: Option<&Fault>) -> Result<()> {
        let service_key = ObjectKey { name: head_service_name(cluster), ..key_of(cluster) };
        let head_service = self.caches.services.get(&service_key);
        let seen = Seen { pods, head_service: head_service.as_deref(), fault };
        let Some(status) = status::next(cluster, &seen, self.gates, Timestamp::now()) else { return Ok(()) };
        if !write::status(&self.caches.client, cluster, &status).await? {
            return Ok(());
        }
        let (events, RayClusterStatus { state, reason, .. }) =
            (&self.caches.events, cluster.status.clone().unwrap_or_default());
        if let Some(fault) = fault.filter(|fault| fault.message != reason) {
            events.warning(cluster, fault.reason.event(), &fault.message);
        }
        match (state.as_str(), status.state.as_str()) {
            (status::READY, status::UNHEALTHY) => events.warning(cluster, WarningEvent::Unhealthy, &status.reason),
            (status::UNHEALTHY, status::READY) => {
                events.normal(cluster, NormalEvent::Recovered, "The RayCluster is ready again")
            }
            _ => {}
        }
        Ok(())
    }
}
