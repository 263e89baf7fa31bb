//! The RayCluster reconciler: keeps a head, its workers and what they need running.

mod auth;
mod autoscaler;
mod deletion;
mod disruption_budget;
mod expectations;
mod feature_gates;
mod gang;
mod ingress;
mod network;
mod network_policies;
mod orphaned_workers;
mod pod;
mod pod_writes;
mod prerequisites;
pub mod redis;
mod scale;
pub mod services;
mod settings;
mod status;
#[cfg(test)]
mod tests;
mod tls;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, networking::v1::NetworkPolicy};
use kube::{ResourceExt, api::ObjectMeta, runtime::watcher::Config};
use rayfleet_reasons::member::{NormalEvent, ReplicaFailureReason, WarningEvent};
use rayfleet_resources::{
    Problems,
    names::ObjectKey,
    ray::{RayCluster, RayClusterStatus, is_managed_elsewhere, labels},
};
use serde_json::Value;
use tokio::time::Instant;

use self::{
    expectations::Expectations,
    feature_gates::FeatureGates,
    gang::BatchScheduler,
    pod_writes::{GroupBackoffs, PodWriter},
    status::{Observed, ReplicaFailure},
};
pub use self::{pod::TEMPLATE_ANNOTATION, settings::Settings};
use crate::{
    kubernetes::{
        Cache, Caches, Next, Reconcile, Workers, controller, differs_only_in_status, is_deleting, key_of, owner_key,
        write,
    },
    ray::cluster::{ParsedCluster, head_service_name},
};

/// How soon to look again while time alone may change something. Such a look makes no request.
const TICK: Duration = Duration::from_secs(2);

pub struct Reconciler {
    caches: Arc<Caches>,
    settings: Settings,
    /// `None` while their feature gate is off.
    policies: Option<Arc<Cache<NetworkPolicy>>>,
}

#[derive(Default)]
pub struct State {
    /// The other fields are about this object, and not about an earlier one of the same name.
    uid: Option<String>,
    expectations: Expectations,
    backoffs: GroupBackoffs,
    orphaned_workers: orphaned_workers::OrphanedWorkers,
    /// As it was last written.
    pod_group: Option<Value>,
    /// The latest version that was found valid.
    validated: Option<ObjectMeta>,
    /// What was found in order for that version's spec.
    settled_network: Option<network::Network>,
    /// The version on which the status was last written, and when. Until the watch brings the next, a write would
    /// only meet a conflict.
    reported_on: Option<(Option<String>, Instant)>,
}

impl State {
    /// Validates the cluster only if more than its status has changed.
    fn parse<'a>(&mut self, cluster: &'a RayCluster) -> Result<ParsedCluster<'a>, Problems> {
        self.validated
            .take_if(|known| !differs_only_in_status(known, &cluster.metadata));
        if self.validated.is_some() {
            return Ok(ParsedCluster::of_valid(cluster));
        }
        self.settled_network = None;
        let parsed = ParsedCluster::of(cluster)?;
        self.validated = Some(cluster.metadata.clone());
        Ok(parsed)
    }
}

impl Reconciler {
    pub async fn new(caches: Arc<Caches>, settings: Settings) -> Self {
        let mut policies = None;
        if settings.feature_gates.network_policy {
            let of_clusters = Config::default().labels(labels::CLUSTER);
            policies = Some(Cache::within(&caches.scope, &caches.client, of_clusters, Some).await);
        }
        Self {
            caches,
            settings,
            policies,
        }
    }

    pub fn watch_objects(&self, workers: &Arc<Workers<Self>>) {
        let caches = &self.caches;
        if let Some(policies) = &self.policies {
            policies.listen(workers.waker(owner_key::<RayCluster>));
        }
        caches
            .ray_clusters
            .listen(workers.waker(|cluster| Some(key_of(cluster))));
        caches.pods.listen(workers.waker(owner_key::<RayCluster>));
        caches.services.listen(workers.waker(owner_key::<RayCluster>));
        caches.ingresses.listen(workers.waker(owner_key::<RayCluster>));
        caches.disruption_budgets.listen(workers.waker(owner_key::<RayCluster>));
        let (clusters, workers) = (caches.ray_clusters.clone(), workers.clone());
        caches.disruption_budgets.listen(move |budget| {
            if disruption_budget::is_users(budget) {
                for cluster in clusters.beside(budget) {
                    workers.wake(key_of(&*cluster));
                }
            }
        });
    }
}

/// A RayJob's cluster lives and dies by its job, which the agent does not run.
fn is_managed_by_another(cluster: &RayCluster) -> bool {
    is_managed_elsewhere(cluster.spec.managed_by.as_deref())
        || controller(cluster).is_some_and(|owner| owner.kind == "RayJob")
        || cluster
            .labels()
            .get(labels::ORIGIN_KIND)
            .is_some_and(|kind| kind == "RayJob")
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayCluster";
    type State = State;

    fn keys(&self) -> Vec<ObjectKey> {
        self.caches.ray_clusters.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, state: &mut State) -> Result<Next> {
        let Some(cluster) = self
            .caches
            .ray_clusters
            .get(key)
            .filter(|cluster| !is_managed_by_another(cluster))
        else {
            return Ok(Next::Forget);
        };
        if state.uid != cluster.uid() {
            *state = State {
                uid: cluster.uid(),
                ..State::default()
            };
        }
        let mut pods = state
            .expectations
            .overlay(self.caches.pods.owned_by(&*cluster), Instant::now());
        if is_deleting(&*cluster) {
            return deletion::finalize(&self.caches, &cluster, &pods, &mut state.expectations).await;
        }

        let mut failures = Failures::default();
        let mut budget_awaits_pod = false;
        match state.parse(&cluster) {
            Ok(parsed) => {
                // Before any pod, so that no key in Redis goes without its cleanup.
                let client = &self.caches.client;
                let finalizer = deletion::FINALIZER;
                if redis::is_used(&cluster) && write::set_finalizer(client, &*cluster, finalizer, true).await? {
                    return Ok(Next::OnChange);
                }
                network::reconcile(&self.caches, &parsed, &mut state.settled_network, &mut failures).await;
                let writer = PodWriter {
                    caches: &self.caches,
                    settings: &self.settings,
                    parsed: &parsed,
                    may_create: self.prepare_for_pods(&parsed, state, &mut failures).await,
                };
                writer.reconcile_pods(&pods, state, &mut failures).await;
                // With the pods that this pass has made, so that the budget does not dip between a pod and its replacement.
                pods = state
                    .expectations
                    .overlay(self.caches.pods.owned_by(&*cluster), Instant::now());
                if parsed.is_for_serve() {
                    budget_awaits_pod = self.reconcile_budget(&parsed, &pods, &mut failures).await;
                }
            }
            Err(problems) => {
                state.backoffs = GroupBackoffs::default();
                failures.first = Some(ReplicaFailure::new(
                    ReplicaFailureReason::InvalidRayClusterSpec,
                    &problems.into(),
                ));
            }
        }
        let version = cluster.resource_version();
        let awaits_watch = matches!(&state.reported_on, Some((on, at)) if *on == version && at.elapsed() < TICK);
        if !awaits_watch && self.report(&cluster, &pods, failures.first.as_ref()).await? {
            state.reported_on = Some((version, Instant::now()));
        }

        let now = Timestamp::now();
        let is_unsettled = !state.expectations.are_met() || pods.iter().any(|pod| scale::needs_watching(pod, now));
        match (failures.to_retry, state.backoffs.shortest()) {
            (Some(error), _) => Err(error),
            (None, Some(delay)) => Ok(Next::After(delay.min(TICK))),
            (None, None) => Ok(if is_unsettled || budget_awaits_pod || awaits_watch {
                Next::After(TICK)
            } else {
                Next::OnChange
            }),
        }
    }
}

/// What went wrong in a pass. A pass goes on after a fault, so that a refused Ingress, say, holds back no pod.
#[derive(Default)]
struct Failures {
    first: Option<ReplicaFailure>,
    to_retry: Option<anyhow::Error>,
}

impl Failures {
    /// Returns whether `outcome` is a success.
    fn record(&mut self, reason: ReplicaFailureReason, outcome: Result<impl Sized>) -> bool {
        let Err(error) = outcome else { return true };
        if !write::is_conflict(&error) {
            self.first.get_or_insert_with(|| ReplicaFailure::new(reason, &error));
        }
        self.to_retry.get_or_insert(error);
        false
    }
}

impl Reconciler {
    /// Returns whether pods may be made. One must never run without the isolation or the gang that it was promised.
    async fn prepare_for_pods(&self, parsed: &ParsedCluster<'_>, state: &mut State, failures: &mut Failures) -> bool {
        let isolated = network_policies::reconcile(&self.caches, self.policies.as_ref(), parsed).await;
        if !failures.record(ReplicaFailureReason::FailedCreateNetworkPolicy, isolated) {
            return false;
        }
        let wanted = (self.settings.batch_scheduler == Some(BatchScheduler::Volcano)).then(|| gang::pod_group(parsed));
        // PodGroups are not watched, so one is written again whenever pods are about to be made for it.
        let lacks_pods = || self.caches.pods.owned_by(parsed.cluster).len() < parsed.wanted_pods();
        if let Some(group) = wanted.as_ref().filter(|_| wanted != state.pod_group || lacks_pods()) {
            let applied = gang::apply_pod_group(&self.caches.client, group).await;
            if !failures.record(ReplicaFailureReason::FailedCreatePodGroup, applied) {
                return false;
            }
        }
        state.pod_group = wanted;
        true
    }

    /// Returns whether time alone may change the budget. A refused budget leaves the RayCluster's status as it is.
    async fn reconcile_budget(&self, parsed: &ParsedCluster<'_>, pods: &[Arc<Pod>], failures: &mut Failures) -> bool {
        let now = Timestamp::now();
        if let Err(error) = disruption_budget::reconcile(&self.caches, parsed, pods, now).await {
            if !write::is_conflict(&error) {
                let reason = WarningEvent::FailedToUpdateDisruptionBudget;
                self.caches
                    .events
                    .warning(parsed.cluster, reason, &write::explain(&error));
            }
            failures.to_retry.get_or_insert(error);
        }
        pods.iter().any(|pod| disruption_budget::is_awaited(pod, now))
    }

    /// Returns whether it has written the status.
    async fn report(&self, cluster: &RayCluster, pods: &[Arc<Pod>], fault: Option<&ReplicaFailure>) -> Result<bool> {
        let service_key = ObjectKey {
            name: head_service_name(cluster),
            ..key_of(cluster)
        };
        let head_service = self.caches.services.get(&service_key);
        let observed = Observed {
            pods,
            head_service: head_service.as_deref(),
            fault,
        };
        let Some(status) = status::next(cluster, &observed, self.settings.feature_gates, Timestamp::now()) else {
            return Ok(false);
        };
        if !write::status(&self.caches.client, cluster, &status).await? {
            return Ok(false);
        }
        let events = &self.caches.events;
        let RayClusterStatus { state, reason, .. } = cluster.status.clone().unwrap_or_default();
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
        Ok(true)
    }
}
