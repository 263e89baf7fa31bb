//! The workers that a RayCluster keeps while it runs only a share of the service, in an incremental upgrade.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use rayfleet_resources::ray::{RayClusterSpec, WorkerGroupSpec};
use serde::{Deserialize, Serialize};

use super::idle_workers::{self, in_group};
use crate::kubernetes::elapsed;

/// A step waits no longer than this for a RayCluster whose replicas leave no worker free.
const LONGEST_RESIZE: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerShare {
    percent: u32,
    since: Timestamp,
    /// By the name of the group.
    whole: BTreeMap<String, Counts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Counts {
    replicas: i32,
    min_replicas: i32,
}

fn counts(spec: &RayClusterSpec) -> BTreeMap<String, Counts> {
    let of_group = |group: &WorkerGroupSpec| Counts {
        replicas: group.wanted_replicas(),
        min_replicas: group.min_replicas,
    };
    let groups = spec.worker_group_specs.iter().filter(|group| !group.suspend);
    groups.map(|it| (it.group_name.clone(), of_group(it))).collect()
}

impl WorkerShare {
    /// A share of what `whole` asks for.
    pub fn of(whole: &RayClusterSpec, percent: u32, now: Timestamp) -> Self {
        Self {
            percent,
            since: now,
            whole: counts(whole),
        }
    }

    pub fn set_percent(&mut self, percent: u32, now: Timestamp) {
        if self.percent != percent {
            (self.percent, self.since) = (percent, now);
        }
    }

    pub fn set_whole(&mut self, whole: &RayClusterSpec) {
        self.whole = counts(whole);
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        elapsed(self.since, now) > LONGEST_RESIZE
    }

    /// Rounded up, so that the replicas of the same share always fit. `None` for a group that is left as it is.
    fn wanted(&self, group: &WorkerGroupSpec) -> Option<Counts> {
        let share =
            |count: i32| (u64::from(count.max(0).unsigned_abs()) * u64::from(self.percent)).div_ceil(100) as i32;
        self.whole.get(&group.group_name).map(|whole| Counts {
            replicas: share(whole.replicas),
            min_replicas: share(whole.min_replicas),
        })
    }

    /// For a RayCluster that has no pods yet.
    pub fn apply_to_new(&self, spec: &mut RayClusterSpec) {
        for group in &mut spec.worker_group_specs {
            if let Some(wanted) = self.wanted(group) {
                (group.replicas, group.min_replicas) = (wanted.replicas, wanted.min_replicas);
            }
        }
    }

    /// Whether there are workers to give up that Ray's autoscaler will not see to.
    pub fn has_surplus(&self, live: &RayClusterSpec) -> bool {
        let is_above = |group| {
            self.wanted(group)
                .is_some_and(|it| group.wanted_replicas() > it.replicas)
        };
        !live.enable_in_tree_autoscaling && live.worker_group_specs.iter().any(is_above)
    }

    /// Adds workers at once, and removes only those whose addresses are not `busy`. `None` stands for all being busy.
    pub fn apply(&self, live: &mut RayClusterSpec, all: &[Arc<Pod>], busy: Option<&BTreeSet<String>>) {
        for group in &mut live.worker_group_specs {
            let Some(wanted) = self.wanted(group) else { continue };
            let present = group.wanted_replicas();
            group.min_replicas = wanted.min_replicas;
            if live.enable_in_tree_autoscaling {
                continue;
            }
            let surplus = usize::try_from(present - wanted.replicas).unwrap_or(0);
            let named = idle_workers::name_for_deletion(group, surplus, all, busy);
            group.replicas = wanted.replicas + (surplus - named) as i32;
        }
    }

    /// Whether the surplus pods are gone, and no longer hold their nodes.
    pub fn has_freed_room(&self, live: &RayClusterSpec, all: &[Arc<Pod>]) -> bool {
        live.worker_group_specs.iter().all(|group| {
            let wanted = self.wanted(group);
            wanted.is_none_or(|wanted| in_group(all, group).count() as u64 <= group.pods_of(wanted.replicas))
        })
    }
}

#[cfg(test)]
mod tests {
    use rayfleet_resources::ray::labels;
    use serde_json::json;

    use super::*;
    use crate::samples::at;

    fn spec(replicas: i32, hosts: i32) -> RayClusterSpec {
        let template = json!({"spec": {"containers": []}});
        let group = json!({"groupName": "gpu", "replicas": replicas, "minReplicas": replicas, "numOfHosts": hosts, "template": template});
        serde_json::from_value(json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": [group]})).unwrap()
    }

    /// Each pod's address is its name.
    fn workers(count: usize, hosts: usize) -> Vec<Arc<Pod>> {
        let pod = |index: usize| {
            let labels = json!({labels::NODE_TYPE: "worker", labels::GROUP: "gpu", labels::REPLICA_NAME: (index / hosts).to_string()});
            let pod = json!({"metadata": {"name": index.to_string(), "labels": labels}, "status": {"podIP": index.to_string()}});
            Arc::new(serde_json::from_value(pod).unwrap())
        };
        (0..count).map(pod).collect()
    }

    fn after(share: &WorkerShare, live: &mut RayClusterSpec, all: &[Arc<Pod>], busy: Option<&[&str]>) -> String {
        let busy = busy.map(|busy| busy.iter().map(ToString::to_string).collect());
        share.apply(live, all, busy.as_ref());
        let group = &live.worker_group_specs[0];
        format!(
            "{} {:?}",
            group.wanted_replicas(),
            group.scale_strategy.workers_to_delete
        )
    }

    #[test]
    fn only_idle_workers_are_given_up_and_the_whole_comes_back() {
        let (mut live, all) = (spec(4, 1), workers(4, 1));
        let mut share = WorkerShare::of(&live, 50, at(0));
        assert_eq!(after(&share, &mut live, &all, None), "4 []");
        assert_eq!(after(&share, &mut live, &all, Some(&["0", "2", "3"])), r#"3 ["1"]"#);
        assert_eq!(after(&share, &mut live, &all, Some(&["0", "2", "3"])), r#"3 ["1"]"#);
        assert_eq!(after(&share, &mut live, &all, Some(&[])), r#"2 ["1", "0"]"#);
        assert!(!share.has_surplus(&live) && !share.has_freed_room(&live, &all));
        assert!(share.has_freed_room(&live, &all[2..]));
        share.set_percent(100, at(1));
        assert_eq!(after(&share, &mut live, &all[2..], None), "4 []");
        assert_eq!(live, spec(4, 1));
    }

    #[test]
    fn one_busy_host_keeps_its_whole_replica() {
        let (mut live, all) = (spec(2, 2), workers(4, 2));
        let share = WorkerShare::of(&live, 25, at(0));
        assert_eq!(after(&share, &mut live, &all, Some(&["1", "2"])), "2 []");
        assert_eq!(after(&share, &mut live, &all, Some(&["1"])), r#"1 ["2", "3"]"#);
    }

    #[test]
    fn under_the_autoscaler_only_the_minimum_changes() {
        let mut live = spec(4, 1);
        live.enable_in_tree_autoscaling = true;
        let share = WorkerShare::of(&live, 30, at(0));
        assert_eq!(after(&share, &mut live, &workers(4, 1), Some(&[])), "4 []");
        assert_eq!(live.worker_group_specs[0].min_replicas, 2);
    }
}
