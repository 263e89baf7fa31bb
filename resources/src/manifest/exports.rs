//! What Kubernetes, its tools and rayfleet add to an object, and so appears in its exports but not in its author's file.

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

/// By these, a tool in a member would take a copy for its own, and prune it.
const TOOLS: [&str; 5] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "argocd.argoproj.io/",
    "kustomize.toolkit.fluxcd.io/",
    "helm.toolkit.fluxcd.io/",
    "meta.helm.sh/",
];

/// Under `rayfleet.dev/`.
const OWN: [&str; 12] = [
    "fleet",
    "revision",
    "capacity-percent",
    "fence",
    "role",
    "wakes",
    "full-capacity",
    "adopted-config-maps",
    "applied",
    "traceparent",
    "take-over",
    "adopt",
];

pub fn drop_bookkeeping(marks: &mut BTreeMap<String, String>) {
    marks.retain(|name, _| {
        let is_tool = |it: &&str| if it.ends_with('/') { name.starts_with(it) } else { name == it };
        !TOOLS.iter().any(is_tool) && name.strip_prefix("rayfleet.dev/").is_none_or(|rest| !OWN.contains(&rest))
    });
}

/// Whether two RayService specs differ only in defaults that the API server or an operator writes out.
pub fn mean_the_same(one: &Value, other: &Value) -> bool {
    essence(one) == essence(other)
}

fn essence(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(essence).collect(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, field)| (name.clone(), essence(field)));
            fields.filter(|(name, field)| !is_default(name, field)).collect()
        }
        _ => value.clone(),
    }
}

fn is_default(name: &str, value: &Value) -> bool {
    *value
        == match name {
            "numOfHosts" => json!(1),
            "replicas" | "minReplicas" | "priority" => json!(0),
            "maxReplicas" => json!(i32::MAX),
            "protocol" => json!("TCP"),
            "suspend" | "enableInTreeAutoscaling" | "enableIngress" | "excludeHeadPodFromServeSvc" => json!(false),
            "workerGroupSpecs" | "workersToDelete" => json!([]),
            "metadata" | "resources" | "rayStartParams" | "scaleStrategy" | "status" | "loadBalancer" => json!({}),
            _ => return false,
        }
}
