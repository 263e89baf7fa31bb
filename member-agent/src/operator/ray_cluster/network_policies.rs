//! The NetworkPolicies that a RayCluster's `networkPolicy` asks for: one for each group.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use rayfleet_resources::ray::{DENY_EGRESS, DENY_INGRESS, NetworkPolicyOptions, labels};
use serde_json::{Value, json};

use crate::{
    kubernetes::{AGENT_SERVICE, Cache, Caches, INGRESS_SERVICE, ensure, key_of, write},
    ray::cluster::{Group, ParsedCluster},
};

/// `own_namespace` is the agent's. Its pods and the member ingress's must still reach Ray.
pub fn build(parsed: &ParsedCluster<'_>, own_namespace: &str) -> Vec<Value> {
    let Some(options) = &parsed.cluster.spec.network_policy else {
        return Vec::new();
    };
    let policies = parsed
        .groups()
        .map(|group| of_group(parsed, options, group, own_namespace));
    policies.collect()
}

fn of_group(
    parsed: &ParsedCluster<'_>,
    options: &NetworkPolicyOptions,
    group: &Group<'_>,
    own_namespace: &str,
) -> Value {
    let (name, rules) = if group.is_head() {
        (format!("{}-head", parsed.name), options.head.as_ref())
    } else {
        let name = format!("{}-workers-{}", parsed.name, group.name);
        (
            name.to_lowercase().replace('_', "-"),
            options.rules_of_workers(group.name),
        )
    };
    let rules = rules.cloned().unwrap_or_default();
    let siblings = json!({"podSelector": {"matchLabels": {labels::CLUSTER: parsed.name}}});
    let programs = json!({"key": labels::APP_NAME, "operator": "In", "values": [AGENT_SERVICE, INGRESS_SERVICE]});
    let agents = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": own_namespace}},
        "podSelector": {"matchExpressions": [programs]},
    });
    let mut spec = json!({"podSelector": {"matchLabels": {labels::CLUSTER: parsed.name, labels::GROUP: group.name}}});
    let mut types = Vec::new();
    if options.mode != DENY_EGRESS {
        types.push("Ingress");
        let users = rules.ingress_rules.into_iter().map(|rule| rule.json);
        spec["ingress"] = [json!({"from": [siblings, agents]})].into_iter().chain(users).collect();
    }
    if options.mode != DENY_INGRESS {
        types.push("Egress");
        let users = rules.egress_rules.into_iter().map(|rule| rule.json);
        spec["egress"] = [json!({"to": [siblings]})].into_iter().chain(users).collect();
    }
    spec["policyTypes"] = types.into();
    let metadata = json!({"name": name, "labels": parsed.labels()});
    write::child::<NetworkPolicy>(parsed.cluster, metadata, json!({"spec": spec}))
}

/// `cache` is `None` while the feature gate is off.
pub async fn reconcile(
    caches: &Caches,
    cache: Option<&Arc<Cache<NetworkPolicy>>>,
    parsed: &ParsedCluster<'_>,
) -> Result<()> {
    let wanted = build(parsed, caches.client.default_namespace());
    let cache = match cache {
        Some(cache) => cache,
        None if wanted.is_empty() => return Ok(()),
        None => bail!("networkPolicy needs the agent's feature gate RayClusterNetworkPolicy"),
    };
    let keys: Vec<_> = wanted.iter().map(ensure::key).collect();
    for (policy, key) in wanted.into_iter().zip(&keys) {
        let live = ensure::find(&caches.client, Some(cache), key).await?;
        ensure::child(caches, parsed.cluster, live, policy).await?;
    }
    for policy in cache.owned_by(parsed.cluster) {
        if !keys.contains(&key_of(&*policy)) {
            ensure::remove_child(caches, parsed.cluster, &*policy).await?;
        }
    }
    Ok(())
}
