//! The pods that were created or deleted, but that the watch has not shown so yet. Without this, a watch that
//! lags would have the same pod made, or a second one deleted, on every pass.

use std::{collections::HashSet, sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use tokio::time::Instant;

use crate::kubernetes::is_deleting;

/// A pod that was deleted again at once may never show up.
const CREATION_SHOWS_WITHIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Expectations {
    created: Vec<(Arc<Pod>, Instant)>,
    deleted: HashSet<Option<String>>,
}

impl Expectations {
    pub fn created(&mut self, pod: Pod, now: Instant) {
        self.created.push((Arc::new(pod), now + CREATION_SHOWS_WITHIN));
    }

    pub fn deleted(&mut self, pod: &Pod) {
        self.deleted.insert(pod.uid());
    }

    pub fn are_met(&self) -> bool {
        self.created.is_empty() && self.deleted.is_empty()
    }

    /// The pods as they will be once the cache has caught up.
    pub fn overlay(&mut self, mut pods: Vec<Arc<Pod>>, now: Instant) -> Vec<Arc<Pod>> {
        let cached: HashSet<_> = pods.iter().map(|pod| pod.uid()).collect();
        self.created
            .retain(|(pod, until)| now < *until && !cached.contains(&pod.uid()));
        pods.extend(self.created.iter().map(|(pod, _)| pod.clone()));

        let mut still_awaited = HashSet::new();
        for pod in pods
            .iter_mut()
            .filter(|pod| !is_deleting(&***pod) && self.deleted.contains(&pod.uid()))
        {
            still_awaited.insert(pod.uid());
            Arc::make_mut(pod).metadata.deletion_timestamp = Some(Time(jiff::Timestamp::MAX));
        }
        self.deleted = still_awaited;
        pods
    }
}
