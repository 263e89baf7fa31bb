//! Creates and deletes the pods that `scale` asks for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::DeleteParams};
use rand::{Rng, distr::Alphanumeric};
use rayfleet_reasons::member::{NormalEvent, ReplicaFailureReason};
use rayfleet_resources::ray::{RayCluster, labels};
use serde_json::json;
use tokio::time::Instant;

use super::{
    Failures, Settings, State,
    expectations::Expectations,
    gang,
    pod::{self, PodSlot},
    prerequisites, redis,
    scale::{self, Creation, Removal},
    status::{self, ReplicaFailure},
};
use crate::{
    kubernetes::{Backoff, Caches, is_deleting, key_of, pods, write},
    ray::cluster::ParsedCluster,
};

/// As long as the suffix that the API server adds to a `generateName`.
const RANDOM_CHARACTERS: usize = 5;

/// The groups whose pods were refused. Every pass would otherwise try again, and a half-made replica causes passes.
#[derive(Default)]
pub struct GroupBackoffs(HashMap<String, GroupBackoff>);

struct GroupBackoff {
    backoff: Backoff,
    until: Instant,
    /// An edit of the spec ends it.
    generation: Option<i64>,
    fault: ReplicaFailure,
}

impl GroupBackoffs {
    pub fn shortest(&self) -> Option<Duration> {
        self.0
            .values()
            .map(|held| held.until.saturating_duration_since(Instant::now()))
            .min()
    }
}

pub struct PodWriter<'a> {
    pub caches: &'a Caches,
    pub settings: &'a Settings,
    pub parsed: &'a ParsedCluster<'a>,
    pub may_create: bool,
}

impl PodWriter<'_> {
    pub(super) async fn reconcile_pods(&self, all: &[Arc<Pod>], state: &mut State, failures: &mut Failures) {
        let cluster = self.parsed.cluster;
        let now = Timestamp::now();
        let is_suspending = status::is_suspending(cluster);
        if cluster.spec.suspend || is_suspending {
            state.backoffs.0.clear();
            // The condition is saved first, so that a restart in the middle still finishes the job.
            if !is_suspending && self.settings.feature_gates.status_conditions {
                return;
            }
            for removal in &scale::remove_all(all, now) {
                failures.record(
                    ReplicaFailureReason::FailedDeleteAllPods,
                    remove_pod(self.caches, cluster, removal, &mut state.expectations).await,
                );
            }
            return;
        }

        let changes = scale::changes(self.parsed, all, &state.orphaned_workers.orphaned(all), now);
        let mut head_has_left = true;
        for removal in &changes.removals {
            let is_head = pods::is_head(removal.pod);
            let reason = if is_head {
                ReplicaFailureReason::FailedDeleteHeadPod
            } else {
                ReplicaFailureReason::FailedDeleteWorkerPod
            };
            head_has_left &= failures.record(
                reason,
                remove_pod(self.caches, cluster, removal, &mut state.expectations).await,
            ) || !is_head;
        }
        if head_has_left {
            for head in &changes.former_heads {
                head_has_left &=
                    failures.record(ReplicaFailureReason::FailedDeleteHeadPod, self.retire_head(head).await);
            }
        }

        let backoffs = &mut state.backoffs.0;
        backoffs.retain(|group, held| {
            held.generation == cluster.metadata.generation && changes.creations.iter().any(|it| it.group.name == group)
        });
        let is_replacing_head = changes
            .creations
            .first()
            .is_some_and(|creation| creation.group.is_head());
        let head = pods::head(all).filter(|head| !is_replacing_head && !is_deleting(*head));
        for creation in changes
            .creations
            .iter()
            .filter(|creation| self.may_create && (head_has_left || !creation.group.is_head()))
        {
            let group = creation.group;
            if state
                .backoffs
                .0
                .get(group.name)
                .is_none_or(|held| held.until <= Instant::now())
            {
                let backoff = state.backoffs.0.remove(group.name).map(|held| held.backoff);
                let Err(fault) = self.create_replica(creation, all, head, state).await else {
                    continue;
                };
                let mut backoff = backoff.unwrap_or_default();
                let generation = cluster.metadata.generation;
                let until = Instant::now() + backoff.next_pause();
                state.backoffs.0.insert(
                    group.name.to_owned(),
                    GroupBackoff {
                        backoff,
                        until,
                        generation,
                        fault,
                    },
                );
            }
            if let Some(held) = state.backoffs.0.get(group.name) {
                failures.first.get_or_insert_with(|| held.fault.clone());
            }
        }
    }

    /// The head's Service publishes pods that are not ready, and Ray takes up to 30 s to stop.
    async fn retire_head(&self, head: &Pod) -> Result<()> {
        let patch = json!({"metadata": {"labels": {labels::NODE_TYPE: "former-head"}}});
        match write::merge(&self.caches.client, head, patch).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.is_not_found()) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn create_replica(
        &self,
        creation: &Creation<'_>,
        all: &[Arc<Pod>],
        head: Option<&Pod>,
        state: &mut State,
    ) -> Result<(), ReplicaFailure> {
        let cluster = self.parsed.cluster;
        let group = creation.group;
        if all.is_empty() {
            self.check_storage_is_free(cluster)
                .map_err(|error| ReplicaFailure::new(ReplicaFailureReason::StorageNamespaceInUse, &error))?;
        }
        let (reason, failure) = if group.is_head() {
            (NormalEvent::CreatedHeadPod, ReplicaFailureReason::FailedCreateHeadPod)
        } else {
            (
                NormalEvent::CreatedWorkerPod,
                ReplicaFailureReason::FailedCreateWorkerPod,
            )
        };
        let create = async {
            if group.is_head() {
                prerequisites::prepare_for_head(self.caches, self.parsed).await?;
            }
            let suffix = rand::rng()
                .sample_iter(Alphanumeric)
                .take(RANDOM_CHARACTERS)
                .map(char::from);
            let suffix = suffix.collect::<String>().to_lowercase();
            for host in 0..group.hosts() {
                let slot = PodSlot {
                    creation,
                    replica_suffix: &suffix,
                    host,
                    head,
                };
                let mut wanted = pod::build(self.parsed, &slot, &self.settings.cluster_domain);
                if let Some(scheduler) = self.settings.batch_scheduler {
                    gang::add_to_pod(scheduler, self.parsed, group, &mut wanted);
                }
                let prefix = wanted["metadata"]["generateName"].as_str().unwrap_or_default();
                let created = write::create::<Pod>(&self.caches.client, &wanted).await;
                let created = created
                    .map_err(|error| anyhow!(without_random_names(&write::explain(&error), prefix)))
                    .with_context(|| format!("creating a pod of {}", group.name))?;
                self.caches
                    .events
                    .normal(cluster, reason, &format!("Created Pod {}", created.name_any()));
                state.expectations.created(pods::trim(created), Instant::now());
            }
            Ok(())
        };
        create.await.map_err(|error| ReplicaFailure::new(failure, &error))
    }

    /// Of two RayClusters that name the same keys in Redis, the one that runs keeps them, or else the older.
    fn check_storage_is_free(&self, cluster: &RayCluster) -> Result<()> {
        let age_order = |cluster: &RayCluster| (cluster.creation_timestamp(), key_of(cluster));
        for other in redis::sharers(self.caches, cluster) {
            let has_claim = is_deleting(&*other) || (!other.spec.suspend && age_order(&other) < age_order(cluster));
            if has_claim || !self.caches.pods.owned_by(&*other).is_empty() {
                bail!(
                    "the RayCluster {} keeps its state under the same Redis storage namespace, {:?}, and this one would \
                     read it. Remove externalStorageNamespace, or change it",
                    key_of(&*other),
                    redis::storage_namespace(cluster),
                );
            }
        }
        Ok(())
    }
}

pub async fn remove_pod(
    caches: &Caches,
    cluster: &RayCluster,
    &Removal { pod, why, is_forced }: &Removal<'_>,
    expectations: &mut Expectations,
) -> Result<()> {
    let params = DeleteParams {
        grace_period_seconds: is_forced.then_some(0),
        ..DeleteParams::default()
    };
    if write::delete(&caches.client, pod, params).await? {
        let reason = if pods::is_worker(pod) {
            NormalEvent::DeletedWorkerPod
        } else {
            NormalEvent::DeletedHeadPod
        };
        caches
            .events
            .normal(cluster, reason, &format!("Deleted Pod {}: {why}", pod.name_any()));
    }
    expectations.deleted(pod);
    Ok(())
}

/// A refusal names the pod that would have been made. Each try would otherwise be a new status and a new event.
pub(super) fn without_random_names(message: &str, prefix: &str) -> String {
    let mut parts = message.split(prefix);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let random = part
            .bytes()
            .take(RANDOM_CHARACTERS)
            .take_while(u8::is_ascii_alphanumeric)
            .count();
        format!("{text}{prefix}{}", &part[random..])
    })
}
