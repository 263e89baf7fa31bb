//! The optional features of a RayCluster.

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVarSource, SecurityContext};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Embedded, is_default,
    pod::{EnvVar, Named, Resources},
};
use crate::Unknown;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuthOptions {
    /// `token` or `disabled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// A Secret with the token in `auth_token`. Without it, one is generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// Has Ray check tokens with Kubernetes, instead of against a Secret.
    #[serde(default, skip_serializing_if = "is_default", rename = "enableK8sTokenAuth")]
    pub uses_kubernetes_tokens: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Settings of Ray's autoscaler, and of its container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoscalerOptions {
    /// `v1` or `v2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout_seconds: Option<i32>,
    /// `Default`, `Aggressive` or `Conservative`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upscaling_mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Embedded<Resources>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_context: Option<Embedded<SecurityContext>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Embedded<EnvVar>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<Embedded<EnvFromSource>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<Embedded<Named>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Keeps the head's state in Redis, so that the workers outlive a head.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FaultToleranceOptions {
    /// The storage backend. Only `redis` is supported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub redis_address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redis_username: Option<Credential>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redis_password: Option<Credential>,
    /// The prefix of the cluster's keys in Redis. It defaults to the RayCluster's UID.
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_storage_namespace: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Credential {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<Embedded<EnvVarSource>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Credential {
    pub fn as_variable(&self, name: &str) -> EnvVar {
        let value_from = self.value_from.as_ref().map(|source| source.json.clone());
        EnvVar {
            name: name.to_owned(),
            value: self.value.clone(),
            value_from,
            ..EnvVar::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TlsOptions {
    /// Has Ray's processes use mutual TLS among themselves, with a CA that is made for this RayCluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enabled: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterUpgradeStrategy {
    /// `Recreate` replaces every pod when a template changes. `None`, the default, leaves running pods as they are.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// The default resources of the autoscaler's container.
pub fn autoscaler_resources() -> serde_json::Value {
    let allowance = serde_json::json!({"cpu": "500m", "memory": "512Mi"});
    serde_json::json!({"requests": allowance, "limits": allowance})
}
