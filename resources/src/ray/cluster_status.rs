//! The status of a RayCluster. It has no field that KubeRay's CRD lacks, since that CRD would drop it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{
    api::resource::Quantity,
    apis::meta::v1::{Condition, Time},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

pub const HEAD_POD_READY: &str = "HeadPodReady";
pub const PROVISIONED: &str = "RayClusterProvisioned";
pub const REPLICA_FAILURE: &str = "ReplicaFailure";
pub const CLUSTER_SUSPENDING: &str = "RayClusterSuspending";
pub const CLUSTER_SUSPENDED: &str = "RayClusterSuspended";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RayClusterStatus {
    /// Empty until every pod has been ready; then `ready`, `unhealthy` or `suspended`.
    #[serde(skip_serializing_if = "is_default")]
    pub state: String,
    /// What is wrong, if anything.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "is_default")]
    pub desired_worker_replicas: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub min_worker_replicas: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub max_worker_replicas: i32,
    /// Worker pods that are running, ready or not.
    #[serde(skip_serializing_if = "is_default")]
    pub available_worker_replicas: i32,
    /// Worker pods that are running and ready.
    #[serde(skip_serializing_if = "is_default")]
    pub ready_worker_replicas: i32,
    #[serde(rename = "desiredCPU", skip_serializing_if = "Option::is_none")]
    pub desired_cpu: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_memory: Option<Quantity>,
    #[serde(rename = "desiredGPU", skip_serializing_if = "Option::is_none")]
    pub desired_gpu: Option<Quantity>,
    #[serde(rename = "desiredTPU", skip_serializing_if = "Option::is_none")]
    pub desired_tpu: Option<Quantity>,
    /// The head Service's ports by name: the node port, or else the target port.
    #[serde(skip_serializing_if = "is_default")]
    pub endpoints: BTreeMap<String, String>,
    /// When each state was last entered.
    #[serde(skip_serializing_if = "is_default")]
    pub state_transition_times: BTreeMap<String, Time>,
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
    #[serde(rename = "serviceIP", skip_serializing_if = "is_default")]
    pub service_ip: String,
}
