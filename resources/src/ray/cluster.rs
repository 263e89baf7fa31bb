//! The spec of a RayCluster. Enumerated fields are strings, so that an invalid value affects only its object and cannot
//! fail a whole watch.

use std::collections::BTreeMap;

use k8s_openapi::api::{core::v1::Service, networking::v1::IngressTLS};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AuthOptions, AutoscalerOptions, ClusterUpgradeStrategy, Embedded, FaultToleranceOptions, NetworkPolicyOptions,
    TlsOptions, is_default, pod::PodTemplate,
};
use crate::Unknown;

/// The value of `managedBy` that leaves an object to the cluster's Ray operator.
pub const OPERATOR: &str = "ray.io/kuberay-operator";

/// A Ray head and its groups of workers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(feature = "kube", derive(kube::CustomResource))]
#[cfg_attr(
    feature = "kube",
    kube(group = "ray.io", version = "v1", kind = "RayCluster", namespaced, category = "all")
)]
#[cfg_attr(
    feature = "kube",
    kube(
        status = "super::RayClusterStatus",
        derive = "PartialEq",
        doc = "A Ray head and its groups of workers."
    )
)]
#[cfg_attr(
    feature = "kube",
    kube(
        printcolumn = r#"{"name": "desired workers", "type": "integer", "jsonPath": ".status.desiredWorkerReplicas"}"#,
        printcolumn = r#"{"name": "available workers", "type": "integer", "jsonPath": ".status.availableWorkerReplicas"}"#,
        printcolumn = r#"{"name": "cpus", "type": "string", "jsonPath": ".status.desiredCPU"}"#,
        printcolumn = r#"{"name": "memory", "type": "string", "jsonPath": ".status.desiredMemory"}"#,
        printcolumn = r#"{"name": "gpus", "type": "string", "jsonPath": ".status.desiredGPU"}"#,
        printcolumn = r#"{"name": "tpus", "type": "string", "jsonPath": ".status.desiredTPU", "priority": 1}"#,
        printcolumn = r#"{"name": "status", "type": "string", "jsonPath": ".status.state"}"#,
        printcolumn = r#"{"name": "age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
        printcolumn = r#"{"name": "head pod IP", "type": "string", "jsonPath": ".status.head.podIP", "priority": 1}"#,
        printcolumn = r#"{"name": "head service IP", "type": "string", "jsonPath": ".status.head.serviceIP", "priority": 1}"#,
        printcolumn = r#"{"name": "ready workers", "type": "integer", "jsonPath": ".status.readyWorkerReplicas", "priority": 1}"#,
        printcolumn = r#"{"name": "reason", "type": "string", "jsonPath": ".status.reason", "priority": 1}"#
    )
)]
#[serde(rename_all = "camelCase")]
pub struct RayClusterSpec {
    pub head_group_spec: HeadGroupSpec,
    // Always written, like each group's counts and `scaleStrategy`: Ray's autoscaler fails without them.
    #[serde(default)]
    pub worker_group_specs: Vec<WorkerGroupSpec>,
    /// The version of Ray in the images. It selects defaults, and never changes an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ray_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_options: Option<AuthOptions>,
    /// Runs Ray's autoscaler in the head pod. The autoscaler then manages each group's `replicas`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enable_in_tree_autoscaling: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscaler_options: Option<AutoscalerOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gcs_fault_tolerance_options: Option<FaultToleranceOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_options: Option<TlsOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_policy: Option<NetworkPolicyOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade_strategy: Option<ClusterUpgradeStrategy>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub head_service_annotations: BTreeMap<String, String>,
    /// While true, every pod of the cluster is removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// The controller that manages this object. The operator ignores the object if this is set to anything but
    /// `ray.io/kuberay-operator`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// What the head and each worker group have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSpec {
    /// A pod template whose first container runs Ray.
    pub template: Embedded<PodTemplate>,
    /// Flags for `ray start`, as shell text.
    #[serde(default)]
    pub ray_start_params: BTreeMap<String, String>,
    /// Ray's logical resources, as quantities. They do not change the container's resources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, String>,
    /// Labels for both the pods and the Ray nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HeadGroupSpec {
    #[serde(flatten)]
    pub node: NodeSpec,
    /// The type of the head's Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_type: Option<String>,
    /// A template for the head's Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_service: Option<Embedded<Service>>,
    /// Adds an Ingress for the dashboard.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enable_ingress: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingress_options: Option<IngressOptions>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IngressOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// `Exact`, `Prefix` or `ImplementationSpecific`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_type: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tls: Vec<Embedded<IngressTLS>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerGroupSpec {
    pub group_name: String,
    #[serde(flatten)]
    pub node: NodeSpec,
    /// The wanted number of replicas. It is clamped between `minReplicas` and `maxReplicas`.
    #[serde(default)]
    pub replicas: i32,
    #[serde(default)]
    pub min_replicas: i32,
    #[serde(default = "unlimited")]
    pub max_replicas: i32,
    /// The number of pods in each replica. They are created and removed together.
    #[serde(default = "one")]
    pub num_of_hosts: i32,
    #[serde(default)]
    pub scale_strategy: ScaleStrategy,
    /// While true, this group's pods are removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// How long a worker may be idle before it is removed. Only version 2 of the autoscaler reads this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout_seconds: Option<i32>,
    /// The group's priority when the autoscaler chooses a group to grow. Only version 2 of the autoscaler reads this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(flatten)]
    pub unknown: Unknown,
}

fn unlimited() -> i32 {
    i32::MAX
}

fn one() -> i32 {
    1
}

impl WorkerGroupSpec {
    pub fn wanted_replicas(&self) -> i32 {
        if self.suspend {
            0
        } else {
            self.replicas.min(self.max_replicas).max(self.min_replicas).max(0)
        }
    }

    /// The number of pods in this many replicas.
    pub fn pods_of(&self, replicas: i32) -> u64 {
        u64::try_from(i64::from(replicas) * i64::from(self.num_of_hosts.max(0))).unwrap_or(0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScaleStrategy {
    /// Pods to remove, whatever `replicas` says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub workers_to_delete: Vec<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Whether a `managedBy` field leaves its object to another controller.
pub fn is_managed_elsewhere(managed_by: Option<&str>) -> bool {
    managed_by.is_some_and(|manager| manager != OPERATOR)
}

/// The major and the minor number of a `rayVersion`.
pub fn minor_version(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.split('.').map(|part| part.parse().ok());
    Some((parts.next()??, parts.next()??))
}

impl RayClusterSpec {
    /// Whether `rayVersion` is at least `major.minor`. `None` if it is missing or is free text, such as `nightly`.
    pub fn ray_is_at_least(&self, major: u32, minor: u32) -> Option<bool> {
        Some(minor_version(self.ray_version.as_deref()?)? >= (major, minor))
    }

    pub fn auth_mode(&self) -> Option<&str> {
        self.auth_options
            .as_ref()?
            .mode
            .as_deref()
            .filter(|mode| !mode.is_empty())
    }

    pub fn uses_tls(&self) -> bool {
        self.tls_options.as_ref().is_some_and(|tls| tls.enabled)
    }

    /// Whether an edit of a template replaces every pod.
    pub fn recreates_pods(&self) -> bool {
        let strategy = self.upgrade_strategy.as_ref();
        strategy.is_some_and(|strategy| strategy.kind.as_deref() == Some("Recreate"))
    }

    pub fn autoscaler_version(&self) -> Option<&str> {
        self.autoscaler_options.as_ref()?.version.as_deref()
    }
}
