//! What a RayCluster asks for.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Embedded, RayClusterStatus, is_default, pod::PodTemplate};
use crate::Unknown;

/// A Ray head and its groups of workers.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "ray.io", version = "v1", kind = "RayCluster", namespaced, category = "all")]
#[kube(status = "RayClusterStatus", derive = "PartialEq", doc = "A Ray head and its groups of workers.")]
#[kube(
    printcolumn = r#"{"name": "desired workers", "type": "integer", "jsonPath": ".status.desiredWorkerReplicas"}"#,
    printcolumn = r#"{"name": "available workers", "type": "integer", "jsonPath": ".status.availableWorkerReplicas"}"#,
    printcolumn = r#"{"name": "status", "type": "string", "jsonPath": ".status.state"}"#,
    printcolumn = r#"{"name": "age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RayClusterSpec {
    pub head_group_spec: HeadGroupSpec,
    #[serde(default)]
    pub worker_group_specs: Vec<WorkerGroupSpec>,
    /// The version of Ray in the images. It picks defaults, never an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ray_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_options: Option<AuthOptions>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HeadGroupSpec {
    /// A pod template whose first container runs Ray.
    pub template: Embedded<PodTemplate>,
    /// Flags for `ray start`, as shell text.
    #[serde(default)]
    pub ray_start_params: BTreeMap<String, String>,
    /// The type of the head's Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_type: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerGroupSpec {
    pub group_name: String,
    /// A pod template whose first container runs Ray.
    pub template: Embedded<PodTemplate>,
    /// Flags for `ray start`, as shell text.
    #[serde(default)]
    pub ray_start_params: BTreeMap<String, String>,
    /// Kept between `minReplicas` and `maxReplicas`.
    #[serde(default)]
    pub replicas: i32,
    #[serde(default)]
    pub min_replicas: i32,
    #[serde(default = "unlimited")]
    pub max_replicas: i32,
    /// Pods in each replica.
    #[serde(default = "one")]
    pub num_of_hosts: i32,
    #[serde(default)]
    pub scale_strategy: ScaleStrategy,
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
    pub fn wanted_replicas(&self) -> u32 {
        self.replicas.min(self.max_replicas).max(self.min_replicas).try_into().unwrap_or(0)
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuthOptions {
    /// `token` or `disabled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// A Secret with the token in `auth_token`. Without it, one is generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl RayClusterSpec {
    /// Whether `rayVersion` is at least this. Nothing if it is missing or is free text, such as `nightly`.
    pub fn ray_is_at_least(&self, major: u32, minor: u32) -> Option<bool> {
        let mut parts = self.ray_version.as_deref()?.split('.').map(|part| part.parse::<u32>().ok());
        Some((parts.next()??, parts.next()??) >= (major, minor))
    }

    pub fn auth_mode(&self) -> Option<&str> {
        self.auth_options.as_ref()?.mode.as_deref().filter(|mode| !mode.is_empty())
    }
}
