//! Tells a change that a running RayCluster can take from one that needs a new RayCluster.

use std::collections::BTreeMap;

use rayfleet_resources::ray::{
    NO_UPGRADE, RayCluster, RayClusterSpec, RayService, SETTLED, ServeConfig, WorkerGroupSpec, shape,
};
use serde::{Deserialize, Serialize};

use crate::kubernetes::conditions;

/// What a RayCluster was asked to be. The live spec cannot say: webhooks, people and the autoscaler all change it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AppliedSpec {
    /// The digest of all but the worker groups, with the Serve options that Ray fixes at start-up.
    base: String,
    groups: BTreeMap<String, AppliedGroup>,
    suspend: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AppliedGroup {
    /// The digest of all but the fields below.
    shape: String,
    replicas: i32,
    min_replicas: i32,
    max_replicas: i32,
    suspend: bool,
}

impl AppliedSpec {
    pub fn of(spec: &RayClusterSpec, config: &ServeConfig) -> Self {
        let group = |group: &WorkerGroupSpec| {
            let &WorkerGroupSpec {
                replicas,
                min_replicas,
                max_replicas,
                suspend,
                ..
            } = group;
            let shape = shape::group_digest(group);
            (
                group.group_name.clone(),
                AppliedGroup {
                    shape,
                    replicas,
                    min_replicas,
                    max_replicas,
                    suspend,
                },
            )
        };
        Self {
            base: shape::base_digest(spec, config),
            groups: spec.worker_group_specs.iter().map(group).collect(),
            suspend: spec.suspend,
        }
    }

    /// The applied spec of a RayCluster that KubeRay made. `None` if KubeRay would have replaced it for this spec.
    /// Its counts are taken to be in step, so that taking over removes no pod.
    pub fn adopt(service: &RayService, cluster: &RayCluster, config: &ServeConfig) -> Option<Self> {
        let live = &cluster.spec;
        let wanted = &service.spec.ray_cluster_config;
        (shape::satisfies_kuberay(live, wanted) || is_accepted_by_kuberay(service, cluster)).then(|| {
            let mut applied_spec = Self::of(wanted, config);
            applied_spec
                .groups
                .retain(|name, _| live.worker_group_specs.iter().any(|group| group.group_name == *name));
            applied_spec
        })
    }

    /// Whether this spec differs from `wanted` only in counts, and in groups that it does not have yet.
    pub fn can_become(&self, wanted: &Self) -> bool {
        let is_kept =
            |(name, group): (_, &AppliedGroup)| wanted.groups.get(name).is_some_and(|it| it.shape == group.shape);
        self.base == wanted.base && self.groups.iter().all(is_kept)
    }

    /// Carries what has been edited since over to `live`. What has not been edited stays as others have set it.
    pub fn update(&mut self, wanted: &Self, spec: &RayClusterSpec, live: &mut RayClusterSpec) {
        fn carry<T: Copy + PartialEq>(recorded: &mut T, wanted: T, live: &mut T) {
            if *recorded != wanted {
                (*recorded, *live) = (wanted, wanted);
            }
        }
        let is_autoscaled = live.enable_in_tree_autoscaling;
        for group in &mut live.worker_group_specs {
            let name = &group.group_name;
            let Some((recorded, wanted)) = self.groups.get_mut(name).zip(wanted.groups.get(name)) else {
                continue;
            };
            if (recorded.min_replicas, recorded.max_replicas) != (wanted.min_replicas, wanted.max_replicas) {
                // Together, since one alone could pass the other's live value.
                (recorded.min_replicas, recorded.max_replicas) = (wanted.min_replicas, wanted.max_replicas);
                (group.min_replicas, group.max_replicas) = (wanted.min_replicas, wanted.max_replicas);
            }
            carry(&mut recorded.suspend, wanted.suspend, &mut group.suspend);
            if !is_autoscaled {
                carry(&mut recorded.replicas, wanted.replicas, &mut group.replicas);
            }
        }
        carry(&mut self.suspend, wanted.suspend, &mut live.suspend);
        if !self.can_become(wanted) {
            return;
        }
        // At the end, wherever the spec has them: the autoscaler patches groups by their index.
        for (group, name) in spec.worker_group_specs.iter().map(|group| (group, &group.group_name)) {
            if !self.groups.contains_key(name)
                && let Some(added) = wanted.groups.get(name)
            {
                self.groups.insert(name.clone(), added.clone());
                live.worker_group_specs.retain(|present| present.group_name != *name);
                live.worker_group_specs.push(group.clone());
            }
        }
    }
}

/// KubeRay has seen this very spec, and found no need for another RayCluster. What differs then is the work of a
/// webhook or a person.
fn is_accepted_by_kuberay(service: &RayService, cluster: &RayCluster) -> bool {
    service.status.as_ref().is_some_and(|status| {
        conditions::find(&status.conditions, SETTLED).is_none()
            && service.metadata.generation == Some(status.observed_generation)
            && cluster.metadata.name.as_ref() == Some(&status.active_service_status.ray_cluster_name)
            && status.pending_service_status.ray_cluster_name.is_empty()
            && service.spec.upgrade_kind() != NO_UPGRADE
    })
}
