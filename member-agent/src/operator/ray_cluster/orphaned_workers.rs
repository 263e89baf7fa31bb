//! Without Redis, a head that starts anew knows none of its workers, and they take a minute to notice and end. So
//! they are replaced as soon as it is ready. An agent that has restarted meanwhile leaves that to Ray.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::ray::annotations;

use crate::kubernetes::pods::{self, ContainerRun};

#[derive(Default)]
pub struct OrphanedWorkers {
    head: Option<ContainerRun>,
    /// The workers that ran while that head was ready.
    workers: HashSet<ContainerRun>,
    orphaned: HashSet<ContainerRun>,
}

impl OrphanedWorkers {
    /// The workers of an earlier head, once there is a new one for their replacements to join.
    pub fn orphaned<'a>(&mut self, all: &'a [Arc<Pod>]) -> Vec<&'a Pod> {
        // The pod says whether it has Redis, since the spec may have been edited after it started.
        let lacks_redis = |head: &&Pod| !annotations::is_on(head.annotations(), annotations::FAULT_TOLERANCE);
        let head = pods::head(all).filter(lacks_redis).filter(|head| pods::is_ready(head));
        let Some(head) = head.map(pods::run) else {
            return Vec::new();
        };
        if self.head.replace(head.clone()).is_some_and(|before| before != head) {
            self.orphaned.extend(self.workers.drain());
        }
        let workers = all
            .iter()
            .map(Arc::as_ref)
            .filter(|pod| pods::is_worker(pod) && pods::runs_ray(pod));
        let (orphaned, joined): (Vec<_>, Vec<_>) = workers.partition(|pod| self.orphaned.contains(&pods::run(pod)));
        self.workers = joined.into_iter().map(pods::run).collect();
        self.orphaned = orphaned.iter().copied().map(pods::run).collect();
        orphaned
    }
}

#[cfg(test)]
mod tests {
    use rayfleet_resources::ray::labels;
    use serde_json::json;

    use super::*;

    fn pod(name: &str, restarts: i32, ready: &str) -> Arc<Pod> {
        let kind = if name.starts_with("head") {
            labels::HEAD
        } else {
            labels::WORKER
        };
        let ray = json!({"name": "ray", "restartCount": restarts, "state": {"running": {}}});
        let pod = json!({
            "metadata": {"name": name, "uid": name, "labels": {labels::NODE_TYPE: kind}},
            "spec": {"containers": [{"name": "ray"}]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}], "containerStatuses": [ray]},
        });
        Arc::new(serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn only_workers_that_ran_under_an_earlier_head_are_orphaned_and_only_once_the_next_is_ready() {
        for (next_head, restarts) in [("head", 1), ("head-2", 0)] {
            let mut orphaned_workers = OrphanedWorkers::default();
            let mut orphaned = |all: &[Arc<Pod>]| {
                orphaned_workers
                    .orphaned(all)
                    .iter()
                    .map(|it| it.name_any())
                    .collect::<String>()
            };
            assert_eq!(
                orphaned(&[pod("head", 0, "True"), pod("a", 0, "True"), pod("b", 0, "False")]),
                ""
            );
            // A head that is only unready for a while still knows them.
            assert_eq!(
                orphaned(&[pod("head", 0, "False"), pod("a", 0, "True"), pod("b", 0, "True")]),
                ""
            );
            assert_eq!(
                orphaned(&[pod("head", 0, "True"), pod("a", 0, "True"), pod("b", 0, "True")]),
                ""
            );

            let after = |ready| {
                [
                    pod(next_head, restarts, ready),
                    pod("a", 0, "True"),
                    pod("b", 1, "True"),
                    pod("c", 0, "True"),
                ]
            };
            assert_eq!(orphaned(&after("False")), "");
            assert_eq!([orphaned(&after("True")), orphaned(&after("True"))], ["a", "a"]);

            let mut on_redis = after("True");
            Arc::make_mut(&mut on_redis[0])
                .annotations_mut()
                .insert(annotations::FAULT_TOLERANCE.into(), "true".into());
            assert_eq!(orphaned(&on_redis), "");
        }
    }
}
