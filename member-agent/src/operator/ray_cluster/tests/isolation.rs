//! `tlsOptions` and `networkPolicy`.

use serde_json::{Value, json};

use super::objects::children;
use crate::{operator::ray_cluster::network_policies, ray::cluster::ParsedCluster, samples::cluster};

#[test]
fn only_the_init_container_sees_the_key_of_the_ca() {
    let head = &children(&cluster(&[
        ("tlsOptions.enabled", "true"),
        ("enableInTreeAutoscaling", "true"),
    ]))[0]["spec"];
    let with = |list: &str, word: &str| -> Vec<Value> {
        let containers = head[list].as_array().unwrap().iter();
        let matching = containers.filter(|container| container.to_string().contains(word));
        matching.map(|container| container["name"].clone()).collect()
    };
    assert_eq!(with("containers", "RAY_USE_TLS"), ["head", "autoscaler"]);
    assert_eq!(with("initContainers", "ray-ca"), ["issue-certificate"]);
    assert!(with("containers", "ray-ca").is_empty());
}

#[test]
fn a_groups_own_rules_replace_those_of_all_workers_and_the_agent_is_let_in() {
    let policies = |options| {
        network_policies::build(
            &ParsedCluster::of(&cluster(&[("networkPolicy", options)])).unwrap(),
            "fleet",
        )
    };
    let closed = policies("{}");
    assert_eq!(closed[0]["spec"]["policyTypes"], json!(["Ingress", "Egress"]));
    let agents = &closed[0]["spec"]["ingress"][0]["from"][1]["namespaceSelector"];
    assert_eq!(agents["matchLabels"]["kubernetes.io/metadata.name"], "fleet");
    let own = policies(
        "{mode: DenyAllEgress, worker: {egressRules: [{}]}, workerGroups: [{groupName: cpu, egressRules: [{ports: [{port: 53}]}]}]}",
    );
    let workers = &own[1]["spec"];
    assert_eq!(workers["policyTypes"], json!(["Egress"]));
    assert_eq!(
        workers["egress"].as_array().unwrap()[1..],
        [json!({"ports": [{"port": 53}]})]
    );
}
