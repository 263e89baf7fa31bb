//! Chooses the workers that can go without ending an actor. A pod's readiness does not show that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::ray::{WorkerGroupSpec, labels};

use crate::kubernetes::{is_deleting, pods};

pub fn in_group<'a>(all: &'a [Arc<Pod>], group: &'a WorkerGroupSpec) -> impl Iterator<Item = &'a Pod> {
    let is_in_group = |pod: &&Pod| pods::is_worker(pod) && pods::label(pod, labels::GROUP) == group.group_name;
    all.iter().map(Arc::as_ref).filter(is_in_group)
}

/// Lists up to `most` idle replicas in `workersToDelete`, and returns how many. `None` stands for all being busy.
pub fn name_for_deletion(
    group: &mut WorkerGroupSpec,
    most: usize,
    all: &[Arc<Pod>],
    busy: Option<&BTreeSet<String>>,
) -> usize {
    let mut idle = busy.map(|busy| idle_replicas(group, all, busy)).unwrap_or_default();
    idle.truncate(most);
    let listed = &mut group.scale_strategy.workers_to_delete;
    listed.retain(|name| all.iter().any(|pod| pod.name_any() == *name));
    listed.extend(idle.iter().flatten().cloned());
    idle.len()
}

/// The names of the pods of each replica in which no host is busy. Those that are not ready come first.
fn idle_replicas(group: &WorkerGroupSpec, all: &[Arc<Pod>], busy: &BTreeSet<String>) -> Vec<Vec<String>> {
    let mut replicas = BTreeMap::<String, Vec<&Pod>>::new();
    for pod in in_group(all, group) {
        let name = pod.labels().get(labels::REPLICA_NAME).cloned();
        replicas.entry(name.unwrap_or(pod.name_any())).or_default().push(pod);
    }
    let is_idle = |pod: &&Pod| {
        let is_leaving = is_deleting(*pod) || group.scale_strategy.workers_to_delete.contains(&pod.name_any());
        !is_leaving && pods::ip(pod).is_none_or(|ip| !busy.contains(ip))
    };
    let is_whole = |hosts: &Vec<&Pod>| hosts.len() as u64 == group.pods_of(1);
    let mut idle: Vec<_> = replicas
        .into_values()
        .filter(|hosts| is_whole(hosts) && hosts.iter().all(is_idle))
        .collect();
    idle.sort_by_key(|hosts| hosts.iter().all(|pod| pods::is_ready(pod)));
    let names = |hosts: Vec<&Pod>| hosts.into_iter().map(ResourceExt::name_any).collect();
    idle.into_iter().map(names).collect()
}
