//! What each namespace's ResourceQuotas leave for further pods.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use rayfleet_resources::scheduling::{self, Amounts};
use serde_json::json;

/// A quota with a scope may not apply to Ray's pods. If it does refuse one, the copy says so.
pub fn keep_unscoped(quota: ResourceQuota) -> Option<ResourceQuota> {
    let spec = quota.spec.as_ref()?;
    let is_scoped = spec.scope_selector.is_some() || spec.scopes.as_ref().is_some_and(|scopes| !scopes.is_empty());
    (!is_scoped).then_some(quota)
}

/// The request that a quota's entry bounds. A limit is never below its request, so it bounds that too.
fn bounded_request(entry: &str) -> Option<&str> {
    match entry {
        "pods" | "count/pods" => Some("pods"),
        "cpu" | "memory" | "ephemeral-storage" => Some(entry),
        "requests.storage" => None,
        _ => entry.strip_prefix("requests.").or(entry.strip_prefix("limits.")),
    }
}

pub fn free_by_namespace(quotas: &[Arc<ResourceQuota>]) -> BTreeMap<String, Amounts> {
    let mut all = BTreeMap::<String, Amounts>::new();
    for quota in quotas {
        let status = json!(quota.status);
        let used = scheduling::amounts(&status["used"]);
        for (entry, hard) in scheduling::amounts(&status["hard"]) {
            let Some(resource) = bounded_request(&entry) else {
                continue;
            };
            let left = hard.saturating_sub(used.get(&entry).copied().unwrap_or(0));
            let free = all.entry(quota.namespace().unwrap_or_default()).or_default();
            let least = free.entry(resource.to_owned()).or_insert(left);
            *least = left.min(*least);
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_entry_counts_and_other_objects_do_not() {
        let hard = json!({"requests.cpu": "4", "limits.cpu": "6", "requests.nvidia.com/gpu": "0", "secrets": "1"});
        let status = json!({"hard": hard, "used": {"requests.cpu": "1", "limits.cpu": "3500m"}});
        let quota = serde_json::from_value(json!({"metadata": {"namespace": "ml"}, "status": status})).unwrap();
        let free = free_by_namespace(&[Arc::new(quota)]);
        assert_eq!(json!(free), json!({"ml": {"cpu": 2500, "nvidia.com/gpu": 0}}));
    }
}
