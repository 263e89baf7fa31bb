//! The PodDisruptionBudget that lets a drain take a serving RayCluster's pods one at a time.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    api::DeleteParams,
    core::{Selector, SelectorExt},
};
use rayfleet_resources::ray::labels;
use serde_json::{Value, json};

use crate::{
    kubernetes::{Caches, elapsed, ensure, is_controlled_by, pods, write},
    ray::cluster::ParsedCluster,
};

/// A pod that has not been ready for this long stops counting, so that no drain waits for it for ever.
const COUNTS_UNREADY_FOR: Duration = Duration::from_secs(5 * 60);

/// Whether the pod keeps drains waiting until it is ready, it has gone, or its time is up.
pub fn is_awaited(pod: &Pod, now: Timestamp) -> bool {
    let since = match &pod.metadata.deletion_timestamp {
        Some(end_of_grace_period) => Some(end_of_grace_period),
        None => pods::condition(pod, "Ready").and_then(|ready| ready.last_transition_time.as_ref()),
    };
    let since = since.map_or_else(|| pods::created(pod), |time| time.0);
    !pods::is_ready(pod) && elapsed(since, now) < COUNTS_UNREADY_FOR
}

/// `maxUnavailable` would be simpler, but Kubernetes allows it only for the pods of an owner that can be scaled.
fn min_available(all: &[Arc<Pod>], now: Timestamp) -> usize {
    let counted = all.iter().filter(|pod| pods::is_ready(pod) || is_awaited(pod, now));
    counted.count().saturating_sub(1)
}

fn build(parsed: &ParsedCluster<'_>, min_available: usize) -> Value {
    let spec = json!({
        "minAvailable": min_available,
        "selector": {"matchLabels": {labels::CLUSTER: parsed.name}},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    });
    let metadata = json!({"name": parsed.name, "labels": parsed.labels()});
    write::child::<PodDisruptionBudget>(parsed.cluster, metadata, json!({"spec": spec}))
}

pub fn is_users(budget: &PodDisruptionBudget) -> bool {
    !budget.annotations().contains_key(ensure::APPLIED_ANNOTATION)
}

fn selects(budget: &PodDisruptionBudget, pod: &Pod) -> bool {
    let selector = || Selector::try_from(budget.spec.as_ref()?.selector.clone()?).ok();
    budget.metadata.namespace == pod.metadata.namespace && selector().is_some_and(|it| it.matches(pod.labels()))
}

/// Kubernetes refuses to evict a pod that two budgets select, so ours gives way to the user's own.
pub async fn reconcile(caches: &Caches, parsed: &ParsedCluster<'_>, all: &[Arc<Pod>], now: Timestamp) -> Result<()> {
    let is_ours = |budget: &PodDisruptionBudget| is_controlled_by(budget, parsed.cluster);
    let mut rivals = caches
        .disruption_budgets
        .beside(parsed.cluster)
        .into_iter()
        .filter(|it| is_users(it));
    if all.is_empty() || rivals.any(|rival| all.iter().any(|pod| selects(&rival, pod))) {
        for own in caches.disruption_budgets.owned_by(parsed.cluster) {
            write::delete(&caches.client, &*own, DeleteParams::background()).await?;
        }
        return Ok(());
    }
    let wanted = build(parsed, min_available(all, now));
    let key = ensure::key(&wanted);
    let live = ensure::find(&caches.client, Some(&caches.disruption_budgets), &key).await?;
    ensure::require_ours::<PodDisruptionBudget>(&key, live.as_ref().is_none_or(is_ours))?;
    ensure::apply(&caches.client, live, wanted).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, at};

    #[test]
    fn a_drain_waits_for_a_pod_that_is_not_ready_but_not_for_ever() {
        let all = samples::pods("head ready, gpu-0 ready, gpu-1 unschedulable");
        assert_eq!([299, 300].map(|second| min_available(&all, at(second))), [2, 1]);
        assert_eq!(min_available(&samples::pods("head ready"), at(0)), 0);
    }
}
