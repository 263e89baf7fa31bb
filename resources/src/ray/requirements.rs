//! What a RayService spec needs in a member: capacity for its pods, and the objects that it refers to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Dependency, NO_UPGRADE, NodeSpec, RayClusterSpec, RayServiceSpec, ServeConfig, dependency, labels};
use crate::scheduling::{self, Amounts, Constraints};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requirements {
    pub groups: Vec<GroupRequirements>,
    pub dependencies: BTreeSet<Dependency>,
    pub is_autoscaled: bool,
    /// For each application, a digest of the settings that cannot change without restarting its replicas.
    pub replica_digests: BTreeMap<String, String>,
    /// Whether the member may start a second RayCluster for the service.
    pub can_rebuild: bool,
    /// `None` unless the spec itself asks for an incremental upgrade.
    pub max_surge_percent: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupRequirements {
    pub name: String,
    /// The number of pods, counting every host of every replica.
    pub pods: u64,
    /// The resource requests of each pod.
    pub requests: Amounts,
    /// The ResourceClaimTemplates that each pod names. Only a member knows which devices they stand for.
    pub claim_templates: Vec<String>,
    pub constraints: Constraints,
}

impl Requirements {
    /// Computes a spec's requirements. `delivered` names the ConfigMaps that come with each copy, which are no
    /// dependencies.
    pub fn of<'a>(spec: &RayServiceSpec, delivered: impl Iterator<Item = &'a str>) -> Self {
        Self {
            replica_digests: ServeConfig::parse(&spec.serve_config_v2)
                .map(|it| it.replica_digests())
                .unwrap_or_default(),
            can_rebuild: spec.upgrade_kind() != NO_UPGRADE,
            max_surge_percent: spec.max_surge_percent(),
            ..Self::of_cluster(&spec.ray_cluster_config, delivered)
        }
    }

    pub fn of_cluster<'a>(cluster: &RayClusterSpec, delivered: impl Iterator<Item = &'a str>) -> Self {
        let group = |name: &str, node: &NodeSpec, pods| {
            let pod = &node.template.json["spec"];
            let (requests, constraints) = (scheduling::pod_requests(pod), Constraints::of(pod));
            GroupRequirements {
                name: name.to_owned(),
                pods,
                requests,
                claim_templates: scheduling::claim_templates(pod),
                constraints,
            }
        };
        let mut head = group(labels::HEAD_GROUP, &cluster.head_group_spec.node, 1);
        if cluster.enable_in_tree_autoscaling {
            let resources = cluster
                .autoscaler_options
                .as_ref()
                .and_then(|options| options.resources.as_ref());
            let resources = resources.map_or_else(super::autoscaler_resources, |own| own.json.clone());
            let mut sidecar = scheduling::pod_requests(&json!({"containers": [{"resources": resources}]}));
            sidecar.remove("pods");
            scheduling::combine(&mut head.requests, &sidecar, u64::saturating_add);
        }
        let workers = cluster.worker_group_specs.iter();
        let workers = workers.map(|it| group(&it.group_name, &it.node, it.pods_of(it.wanted_replicas())));

        let mut dependencies = BTreeSet::new();
        dependency::collect(&json!(cluster), &mut dependencies);
        let delivered: Vec<_> = delivered.collect();
        dependencies.retain(|Dependency { kind, name, .. }| match kind.as_str() {
            "ConfigMap" => !delivered.contains(&name.as_str()) && name != "kube-root-ca.crt",
            // Kubernetes creates the default service account in every namespace.
            "ServiceAccount" => name != "default",
            _ => true,
        });
        Self {
            groups: [head].into_iter().chain(workers).collect(),
            dependencies,
            is_autoscaled: cluster.enable_in_tree_autoscaling,
            ..Self::default()
        }
    }

    /// Whether changing the Serve config from this spec's to that of `next` would restart replicas.
    pub fn restarts_replicas_for(&self, next: &Self) -> bool {
        // If one application is removed while another is added, it may have been renamed, which restarts it.
        let adds_one = next
            .replica_digests
            .keys()
            .any(|name| !self.replica_digests.contains_key(name));
        self.replica_digests
            .iter()
            .any(|(name, shape)| next.replica_digests.get(name).map_or(adds_one, |it| it != shape))
    }
}
