//! The fields that Kubernetes, its tools and rayfleet add to an object. An export has them, but the author's file does
//! not.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub const SERVER_METADATA: [&str; 12] = [
    "uid",
    "resourceVersion",
    "generation",
    "generateName",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "finalizers",
    "ownerReferences",
    "selfLink",
    "source",
];

/// The labels and annotations by which tools track their objects. A tool in a member would prune a copy that had them.
const TOOL_KEYS: [&str; 5] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "argocd.argoproj.io/",
    "kustomize.toolkit.fluxcd.io/",
    "helm.toolkit.fluxcd.io/",
    "meta.helm.sh/",
];

/// The labels and annotations under `rayfleet.dev/` that rayfleet uses to track objects.
const RAYFLEET_KEYS: [&str; 19] = [
    "fleet",
    "revision",
    "capacity-percent",
    "fence",
    "role",
    "wakes",
    "split",
    "min-replicas",
    "full-capacity",
    "adopted-config-maps",
    "versioned-config-maps",
    "previous-cluster",
    "kept-cluster",
    "companions",
    "companion-in",
    "applied",
    "traceparent",
    "take-over",
    "adopt",
];

pub fn drop_tracking_keys(entries: &mut BTreeMap<String, String>) {
    entries.retain(|name, _| {
        let is_tool = |it: &&str| {
            if it.ends_with('/') {
                name.starts_with(it)
            } else {
                name == it
            }
        };
        !TOOL_KEYS.iter().any(is_tool)
            && name
                .strip_prefix("rayfleet.dev/")
                .is_none_or(|rest| !RAYFLEET_KEYS.contains(&rest))
    });
}

/// Whether two RayService specs differ only in defaults that the API server or an operator writes out.
pub fn equal_but_for_defaults(one: &Value, other: &Value) -> bool {
    without_defaults(one) == without_defaults(other)
}

fn without_defaults(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_defaults).collect(),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(name, field)| (name.clone(), without_defaults(field)));
            fields.filter(|(name, field)| !is_default(name, field)).collect()
        }
        _ => value.clone(),
    }
}

fn is_default(name: &str, value: &Value) -> bool {
    let default = match name {
        "numOfHosts" => json!(1),
        "replicas" | "minReplicas" | "priority" => json!(0),
        "maxReplicas" => json!(i32::MAX),
        "protocol" => json!("TCP"),
        "suspend" | "enableInTreeAutoscaling" | "enableIngress" | "excludeHeadPodFromServeSvc" => json!(false),
        "workerGroupSpecs" | "workersToDelete" => json!([]),
        "metadata" | "resources" | "rayStartParams" | "scaleStrategy" | "status" | "loadBalancer" => json!({}),
        _ => return false,
    };
    *value == default
}
