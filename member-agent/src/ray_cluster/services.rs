//! The Service in front of a head.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Service;
use rayfleet_resources::ray::labels;
use serde_json::{Value, json};

use super::blueprint::{Blueprint, DASHBOARD_PORT, GCS_PORT, METRICS_PORT, SERVE_PORT, head_service_name};
use crate::kubernetes::write;

const CLIENT_PORT: u16 = 10001;

/// By name. As in KubeRay, declaring one port drops all the default ones.
pub fn head_ports(blueprint: &Blueprint<'_>) -> BTreeMap<String, u16> {
    let head = &blueprint.head;
    let mut ports: BTreeMap<_, _> = (head.ray.ports.iter())
        .map(|port| match port.name.as_str() {
            "" => (format!("{}-port", port.container_port), port.container_port),
            name => (name.to_owned(), port.container_port),
        })
        .collect();
    if ports.is_empty() {
        let defaults =
            [("client", CLIENT_PORT), ("dashboard", DASHBOARD_PORT), ("gcs-server", GCS_PORT), ("serve", SERVE_PORT)];
        ports.extend(defaults.map(|(name, port)| (name.to_owned(), port)));
    }
    if ports.values().all(|port| *port != METRICS_PORT) {
        ports.entry("metrics".to_owned()).or_insert(METRICS_PORT);
    }
    ports
}

pub fn port_list(ports: impl IntoIterator<Item = (String, u16)>) -> Vec<Value> {
    let entry = |(name, port)| json!({"name": name, "port": port, "protocol": "TCP", "appProtocol": "tcp"});
    ports.into_iter().map(entry).collect()
}

pub fn service_type<'a>(blueprint: &'a Blueprint<'_>) -> &'a str {
    blueprint
        .cluster
        .spec
        .head_group_spec
        .service_type
        .as_deref()
        .filter(|kind| !kind.is_empty())
        .unwrap_or("ClusterIP")
}

pub fn head_service_spec(blueprint: &Blueprint<'_>) -> Value {
    let mut spec = json!({
        "type": service_type(blueprint),
        "selector": {labels::CLUSTER: blueprint.name, labels::NODE_TYPE: labels::HEAD},
        "ports": port_list(head_ports(blueprint)),
        // Workers must find GCS before the head is ready.
        "publishNotReadyAddresses": true,
    });
    if service_type(blueprint) == "ClusterIP" {
        spec["clusterIP"] = "None".into();
    }
    spec
}

pub fn head_service(blueprint: &Blueprint<'_>) -> Value {
    let name = &blueprint.name;
    let labels = json!({
        labels::CLUSTER: name,
        labels::NODE_TYPE: labels::HEAD,
        labels::IDENTIFIER: format!("{name}-{}", labels::HEAD),
        labels::APP_NAME: "kuberay",
        labels::CREATED_BY: "kuberay-operator",
    });
    let metadata = json!({"name": head_service_name(name), "labels": labels});
    write::child::<Service>(blueprint.cluster, metadata, json!({"spec": head_service_spec(blueprint)}))
}
