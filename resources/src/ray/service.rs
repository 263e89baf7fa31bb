//! What a RayService asks for, and what it reports.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RayClusterSpec, is_default};
use crate::Unknown;

/// KubeRay's condition: the serve Service has an endpoint.
pub const READY: &str = "Ready";
pub const UPGRADE_IN_PROGRESS: &str = "UpgradeInProgress";
/// The applications have replicas that can answer.
pub const SERVING: &str = "Serving";
/// Ray runs exactly what the spec says.
pub const SETTLED: &str = "Settled";

/// Serve applications, and the RayCluster that runs them.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "ray.io", version = "v1", kind = "RayService", namespaced, category = "all")]
#[kube(
    status = "RayServiceStatus",
    derive = "PartialEq",
    doc = "Serve applications, and the RayCluster that runs them."
)]
#[kube(
    printcolumn = r#"{"name": "service status", "type": "string", "jsonPath": ".status.serviceStatus"}"#,
    printcolumn = r#"{"name": "num serve endpoints", "type": "string", "jsonPath": ".status.numServeEndpoints"}"#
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
    /// How long a replaced RayCluster keeps running. 60 if unset.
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
#[serde(default, rename_all = "camelCase")]
pub struct RayServiceStatus {
    /// The RayCluster that the Services select.
    #[serde(skip_serializing_if = "is_default")]
    pub active_service_status: ClusterServeStatus,
    /// The RayCluster that will replace it.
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
