//! Finalizes a deleted RayCluster: its pods go, its keys in Redis are erased, and its finalizer is released.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{ResourceExt, api::DeleteParams};
use rayfleet_reasons::member::{NormalEvent, WarningEvent};
use rayfleet_resources::ray::{RayCluster, annotations::CLEANUP_TIMEOUT};

use super::{
    TICK,
    expectations::Expectations,
    pod_writes::remove_pod,
    redis::{self, CLEANS_UP_AFTER},
    scale,
};
use crate::{
    kubernetes::{Caches, Next, elapsed, is_controlled_by, is_deleting, pods, write},
    ray::cluster::ParsedCluster,
};

/// KubeRay's name, so that either operator can release what the other added.
pub const FINALIZER: &str = "ray.io/gcs-ft-redis-cleanup-finalizer";
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;

enum Cleanup {
    Waiting(&'static str),
    Done,
    /// Trying again would not help.
    Failed(String),
}

pub async fn finalize(
    caches: &Caches,
    cluster: &RayCluster,
    all: &[Arc<Pod>],
    expectations: &mut Expectations,
) -> Result<Next> {
    let has_finalizer = |name| cluster.finalizers().iter().any(|present| present == name);
    let needs_cleanup = has_finalizer(FINALIZER) && !has_finalizer("orphan");
    let now = Timestamp::now();
    let removals = if needs_cleanup {
        scale::remove_all(all, now)
    } else {
        scale::force_overdue(all, now)
    };
    let mut outcome = Ok(());
    for removal in removals {
        outcome = outcome.and(remove_pod(caches, cluster, &removal, expectations).await);
    }
    if !has_finalizer(FINALIZER) {
        return outcome.map(|()| Next::After(TICK));
    }

    let limit = cluster
        .annotations()
        .get(CLEANUP_TIMEOUT)
        .and_then(|seconds| seconds.parse().ok());
    let limit = Duration::from_secs(limit.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
    let is_late = cluster
        .metadata
        .deletion_timestamp
        .as_ref()
        .is_some_and(|at| elapsed(at.0, now) > limit);
    let progress = if needs_cleanup {
        clean_up(caches, cluster, all).await
    } else {
        Ok(Cleanup::Done)
    };
    let failure = match outcome.and(progress) {
        Ok(Cleanup::Done) => None,
        Ok(Cleanup::Failed(cause)) => Some(cause),
        Ok(Cleanup::Waiting(what)) if is_late => Some(format!("{what} after {limit:?}")),
        Err(error) if is_late => Some(write::explain(&error)),
        Ok(Cleanup::Waiting(_)) => return Ok(Next::After(TICK)),
        // Not a back-off, which could outlast the limit.
        Err(error) => {
            tracing::warn!(cluster = cluster.name_any(), cause = ?write::explain(&error), "cleaning up Redis");
            return Ok(Next::After(TICK));
        }
    };
    // One that ran later could erase the keys of a successor. One that has failed stays for its log.
    if let Ok(Some(job)) = find_job(caches, cluster).await
        && is_for(&job, cluster)
        && !has_condition(&job, "Failed")
    {
        write::delete(&caches.client, &job, DeleteParams::background()).await?;
    }
    write::set_finalizer(&caches.client, cluster, FINALIZER, false).await?;
    if let Some(cause) = failure {
        let keys = format!("RAY{}@", redis::storage_namespace(cluster));
        let message = format!("The keys that start with {keys} were left in Redis: {cause}");
        caches
            .events
            .warning(cluster, WarningEvent::ForceDeletedStuckCluster, &message);
    }
    Ok(Next::OnChange)
}

async fn find_job(caches: &Caches, cluster: &RayCluster) -> Result<Option<Job>> {
    let name = redis::cleanup_job_name(cluster);
    let job = write::api::<Job>(&caches.client, cluster).get_opt(&name).await;
    job.with_context(|| format!("reading the Job {name}"))
}

async fn clean_up(caches: &Caches, cluster: &RayCluster, all: &[Arc<Pod>]) -> Result<Cleanup> {
    if !redis::is_used(cluster) {
        return Ok(Cleanup::Done);
    }
    // A head that still runs would write its keys again.
    if all.iter().any(|pod| pods::is_head(pod) && !scale::is_forced(pod)) {
        return Ok(Cleanup::Waiting("the head had not stopped"));
    }
    let sharers = redis::sharers(caches, cluster);
    if let Some(user) = sharers.iter().find(|other| !caches.pods.owned_by(&***other).is_empty()) {
        return Ok(Cleanup::Failed(format!("the RayCluster {} uses them", user.name_any())));
    }
    let client = &caches.client;
    let name = redis::cleanup_job_name(cluster);
    let job = match find_job(caches, cluster).await? {
        Some(job) if is_for(&job, cluster) => job,
        Some(earlier) if earlier.annotations().contains_key(CLEANS_UP_AFTER) => {
            if !is_deleting(&earlier) {
                write::delete(client, &earlier, DeleteParams::background()).await?;
            }
            return Ok(Cleanup::Waiting("an earlier cleanup Job was still there"));
        }
        Some(_) => bail!("the Job {name} already exists and belongs to something else"),
        None => {
            let job = match ParsedCluster::of(cluster) {
                Ok(parsed) => redis::cleanup_job(&parsed),
                Err(problems) => return Ok(Cleanup::Failed(problems.to_string())),
            };
            if write::create_if_absent::<Job>(client, &job).await? {
                caches.events.normal(
                    cluster,
                    NormalEvent::CreatedRedisCleanupJob,
                    &format!("Created Job {name}"),
                );
            }
            return Ok(Cleanup::Waiting("the cleanup Job had not started"));
        }
    };
    Ok(match (has_condition(&job, "Complete"), has_condition(&job, "Failed")) {
        (true, _) => Cleanup::Done,
        (_, true) => Cleanup::Failed(format!("the Job {name} failed; its log is kept for an hour")),
        _ => Cleanup::Waiting("the cleanup Job had not finished"),
    })
}

/// KubeRay's Job, which may be under way at a takeover, is owned by its RayCluster.
fn is_for(job: &Job, cluster: &RayCluster) -> bool {
    job.annotations().get(CLEANS_UP_AFTER) == cluster.metadata.uid.as_ref() || is_controlled_by(job, cluster)
}

fn has_condition(job: &Job, kind: &str) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == kind && condition.status == "True")
}
