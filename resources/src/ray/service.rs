//! The spec and the status of a RayService.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Service,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Embedded, RayClusterSpec, RayClusterStatus, is_default};
use crate::Unknown;

/// KubeRay's condition: the serve Service has an endpoint.
pub const READY: &str = "Ready";
pub const UPGRADE_IN_PROGRESS: &str = "UpgradeInProgress";
/// The condition that the applications have replicas that can answer.
pub const SERVING: &str = "Serving";
/// The condition that Ray runs exactly what the spec says.
pub const SETTLED: &str = "Settled";
/// The condition that Kubernetes is evicting the head, or many workers. It is present only while it is true.
pub const DISRUPTED: &str = "Disrupted";
/// The condition that Ray wants replicas for which the cluster has no room. It is present only while it is true.
pub const SHORT_OF_REPLICAS: &str = "ShortOfReplicas";
pub const SUSPENDING: &str = "Suspending";
pub const SUSPENDED: &str = "Suspended";
/// The condition that the built-in reconcilers leave the object alone, because KubeRay also runs in the cluster.
pub const STOOD_DOWN: &str = "StoodDown";

pub const NEW_CLUSTER: &str = "NewCluster";
pub const INCREMENTAL_UPGRADE: &str = "NewClusterWithIncrementalUpgrade";
pub const NO_UPGRADE: &str = "None";

/// Serve applications, and the RayCluster that runs them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(feature = "kube", derive(kube::CustomResource))]
#[cfg_attr(
    feature = "kube",
    kube(group = "ray.io", version = "v1", kind = "RayService", namespaced, category = "all")
)]
#[cfg_attr(
    feature = "kube",
    kube(
        status = "RayServiceStatus",
        derive = "PartialEq",
        doc = "Serve applications, and the RayCluster that runs them."
    )
)]
#[cfg_attr(
    feature = "kube",
    kube(
        printcolumn = r#"{"name": "service status", "type": "string", "jsonPath": ".status.serviceStatus"}"#,
        printcolumn = r#"{"name": "num serve endpoints", "type": "string", "jsonPath": ".status.numServeEndpoints"}"#
    )
)]
#[serde(rename_all = "camelCase")]
pub struct RayServiceSpec {
    pub ray_cluster_config: RayClusterSpec,
    /// A Serve config file, as YAML text.
    #[serde(default)]
    pub serve_config_v2: String,
    /// Sends no requests through the head's proxy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclude_head_pod_from_serve_svc: bool,
    /// A template for the serve Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serve_service: Option<Embedded<Service>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade_strategy: Option<UpgradeStrategy>,
    /// While true, the service's RayClusters and Services are removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// The controller that manages this object. The operator ignores the object if this is set to anything but
    /// `ray.io/kuberay-operator`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    /// The minimum time for which a replaced RayCluster keeps running. It defaults to 60.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ray_cluster_deletion_delay_seconds: Option<i32>,
    /// Ignored, as it is by KubeRay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_unhealthy_second_threshold: Option<i32>,
    /// Ignored, as it is by KubeRay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment_unhealthy_second_threshold: Option<i32>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStrategy {
    /// `NewCluster`, which is the default, or `None`. `NewClusterWithIncrementalUpgrade` needs a fleet, and
    /// otherwise runs as `NewCluster`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// For `NewClusterWithIncrementalUpgrade`. A fleet reads only its `maxSurgePercent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_upgrade_options: Option<Embedded<Unknown>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl RayServiceSpec {
    pub fn upgrade_kind(&self) -> &str {
        self.upgrade_strategy
            .as_ref()
            .and_then(|strategy| strategy.kind.as_deref())
            .unwrap_or(NEW_CLUSTER)
    }

    /// `None` unless the spec asks for KubeRay's incremental upgrade, whose default surge is 100.
    pub fn max_surge_percent(&self) -> Option<u32> {
        let options = self.upgrade_strategy.as_ref()?.cluster_upgrade_options.as_ref();
        let percent = options.and_then(|options| options.json["maxSurgePercent"].as_u64());
        (self.upgrade_kind() == INCREMENTAL_UPGRADE).then(|| percent.unwrap_or(100).clamp(1, 100) as u32)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RayServiceStatus {
    /// The RayCluster that the Services select.
    #[serde(skip_serializing_if = "is_default")]
    pub active_service_status: ClusterServeStatus,
    /// The RayCluster that will replace the active one.
    #[serde(skip_serializing_if = "is_default")]
    pub pending_service_status: ClusterServeStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "is_default")]
    pub num_serve_endpoints: i32,
    /// `Running` while the condition `Ready` is true.
    #[serde(skip_serializing_if = "is_default")]
    pub service_status: String,
    #[serde(skip_serializing_if = "is_default")]
    pub observed_generation: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterServeStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub ray_cluster_name: String,
    /// A copy of that RayCluster's own status.
    #[serde(skip_serializing_if = "is_default")]
    pub ray_cluster_status: RayClusterStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub application_statuses: BTreeMap<String, ApplicationStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ApplicationStatus {
    pub status: String,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub serve_deployment_statuses: BTreeMap<String, DeploymentStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeploymentStatus {
    pub status: String,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}
