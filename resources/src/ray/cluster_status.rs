//! What a RayCluster reports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

pub const HEAD_POD_READY: &str = "HeadPodReady";
pub const PROVISIONED: &str = "RayClusterProvisioned";
pub const REPLICA_FAILURE: &str = "ReplicaFailure";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RayClusterStatus {
    /// `ready` once every pod has been ready.
    #[serde(skip_serializing_if = "is_default")]
    pub state: String,
    /// What is wrong, if anything.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "is_default")]
    pub desired_worker_replicas: i32,
    /// Worker pods that are running, ready or not.
    #[serde(skip_serializing_if = "is_default")]
    pub available_worker_replicas: i32,
    /// Worker pods that are running and ready.
    #[serde(skip_serializing_if = "is_default")]
    pub ready_worker_replicas: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub head: HeadInfo,
    #[serde(skip_serializing_if = "is_default")]
    pub observed_generation: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HeadInfo {
    #[serde(skip_serializing_if = "is_default")]
    pub pod_name: String,
    #[serde(rename = "podIP", skip_serializing_if = "is_default")]
    pub pod_ip: String,
    #[serde(skip_serializing_if = "is_default")]
    pub service_name: String,
}
