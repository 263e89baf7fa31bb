//! A RayCluster's wish to be cut off from the other pods.

use k8s_openapi::api::networking::v1::{NetworkPolicyEgressRule, NetworkPolicyIngressRule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Embedded;
use crate::Unknown;

pub const DENY_ALL: &str = "DenyAll";
pub const DENY_INGRESS: &str = "DenyAllIngress";
pub const DENY_EGRESS: &str = "DenyAllEgress";

/// Lets the cluster's pods talk only to each other, and as these rules allow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPolicyOptions {
    /// `DenyAll`, `DenyAllIngress` or `DenyAllEgress`.
    // Always written: a spec's digest does not tell an empty object from none.
    #[serde(default = "deny_all")]
    pub mode: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<NetworkRules>,
    /// For each worker group that `workerGroups` does not name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<NetworkRules>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub worker_groups: Vec<NetworkRules>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkRules {
    /// Only in `workerGroups`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_name: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ingress_rules: Vec<Embedded<NetworkPolicyIngressRule>>,
    /// Workers find their head by name, so these must allow DNS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress_rules: Vec<Embedded<NetworkPolicyEgressRule>>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

fn deny_all() -> String {
    DENY_ALL.to_owned()
}

impl NetworkPolicyOptions {
    pub fn rules_of_workers(&self, group: &str) -> Option<&NetworkRules> {
        let mut named = self.worker_groups.iter();
        let own = named.find(|rules| rules.group_name.as_deref() == Some(group));
        own.or(self.worker.as_ref())
    }
}
