//! The Services in front of a RayCluster's pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_resources::ray::{
    Embedded,
    annotations::{self, SERVE_SERVICE},
    labels,
};
use serde_json::{Value, json};

use crate::{
    kubernetes::write::{self, Object},
    ray::cluster::{DASHBOARD_PORT, GCS_PORT, METRICS_PORT, ParsedCluster, SERVE_PORT, head_service_name},
};

const CLIENT_PORT: u16 = 10001;

/// A Service that is being built. It starts as the user's own, if there is one.
pub struct ServiceBuilder {
    pub labels: Value,
    pub annotations: Value,
    pub spec: Value,
}

impl ServiceBuilder {
    fn new(users: Option<&Embedded<Service>>, kind: &str, selector: Value) -> Self {
        let part = |pointer| {
            users
                .and_then(|users| users.json.pointer(pointer))
                .filter(|part| part.is_object())
        };
        let [labels, annotations, mut spec] =
            ["/metadata/labels", "/metadata/annotations", "/spec"].map(|at| part(at).cloned().unwrap_or(json!({})));
        spec.as_object_mut()
            .into_iter()
            .for_each(|spec| spec.retain(|_, value| *value != ""));
        if spec["type"].is_null() {
            spec["type"] = kind.into();
        }
        spec["selector"] = selector;
        Self {
            labels,
            annotations,
            spec,
        }
    }

    fn take_ports(&mut self) -> Vec<Value> {
        let mut ports: Vec<Value> = serde_json::from_value(self.spec["ports"].take()).unwrap_or_default();
        for port in ports.iter_mut().filter_map(Value::as_object_mut) {
            // Go's encoder writes 0 where there was none.
            port.retain(|_, value| *value != 0);
            port.entry("protocol").or_insert("TCP".into());
        }
        ports
    }

    /// `labels` win over the user's.
    pub fn finish(mut self, owner: &impl Object, name: &str, labels: Value) -> Value {
        labels
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| self.labels[name] = value.clone());
        let metadata = json!({"name": name, "labels": self.labels, "annotations": self.annotations});
        write::child::<Service>(owner, metadata, json!({"spec": self.spec}))
    }
}

/// The head's ports by name. As in KubeRay, declaring one port drops all the default ones.
fn head_ports(parsed: &ParsedCluster<'_>) -> BTreeMap<String, u16> {
    let head = &parsed.head;
    let mut ports: BTreeMap<_, _> = (head.ray.ports.iter())
        .map(|port| match port.name.as_str() {
            "" => (format!("{}-port", port.container_port), port.container_port),
            name => (name.to_owned(), port.container_port),
        })
        .collect();
    if ports.is_empty() {
        let defaults = [
            ("client", CLIENT_PORT),
            ("dashboard", head.port_param("dashboard-port", DASHBOARD_PORT)),
            ("gcs-server", head.port_param("port", GCS_PORT)),
            ("serve", SERVE_PORT),
        ];
        ports.extend(defaults.map(|(name, port)| (name.to_owned(), port)));
    }
    let metrics = head.port_param("metrics-export-port", METRICS_PORT);
    if ports.values().all(|port| *port != metrics) {
        ports.entry("metrics".to_owned()).or_insert(metrics);
    }
    ports
}

fn service_type<'a>(parsed: &'a ParsedCluster<'_>) -> &'a str {
    let chosen = parsed.cluster.spec.head_group_spec.service_type.as_deref();
    chosen.filter(|kind| !kind.is_empty()).unwrap_or("ClusterIP")
}

pub fn head_builder(parsed: &ParsedCluster<'_>, users: Option<&Embedded<Service>>) -> ServiceBuilder {
    let selector = json!({labels::CLUSTER: parsed.name, labels::NODE_TYPE: labels::HEAD});
    let mut builder = ServiceBuilder::new(users, service_type(parsed), selector);
    let mut ports = builder.take_ports();
    for (name, port) in head_ports(parsed) {
        if ports.iter().all(|own| own["name"] != name && own["port"] != port) {
            ports.push(json!({"name": name, "port": port, "protocol": "TCP", "appProtocol": "tcp"}));
        }
    }
    builder.spec["ports"] = ports.into();
    if users.is_none() && builder.spec["type"] == "ClusterIP" {
        builder.spec["clusterIP"] = "None".into();
        // Workers must find GCS before the head is ready.
        builder.spec["publishNotReadyAddresses"] = true.into();
    }
    builder
}

/// The serve Service's ports are the head's `serve` and `serve-*`, each replaced by the user's port of the same name.
pub fn serve_builder(parsed: &ParsedCluster<'_>, users: Option<&Embedded<Service>>, selector: Value) -> ServiceBuilder {
    let mut builder = ServiceBuilder::new(users, service_type(parsed), selector);
    let own = builder.take_ports();
    let mut declared = head_ports(parsed);
    declared.retain(|name, _| name == "serve" || name.starts_with("serve-"));
    if declared.is_empty() && !own.is_empty() {
        builder.spec["ports"] = own.into();
        return builder;
    }
    if declared.values().all(|port| *port != SERVE_PORT) {
        declared.entry("serve".to_owned()).or_insert(SERVE_PORT);
    }
    let ports = declared.into_iter().map(|(name, port)| {
        let replacement = own.iter().find(|own| own["name"] == name).cloned();
        replacement.unwrap_or(json!({"name": name, "port": port, "protocol": "TCP"}))
    });
    builder.spec["ports"] = ports.collect();
    builder
}

/// The head's Service is first.
pub fn all(parsed: &ParsedCluster<'_>) -> Vec<Value> {
    let cluster = parsed.cluster;
    let name = &parsed.name;
    let mut head = head_builder(parsed, cluster.spec.head_group_spec.head_service.as_ref());
    let mut head_labels = parsed.head_labels();
    for (name, value) in &cluster.spec.head_service_annotations {
        head.annotations[name] = value.clone().into();
    }
    head_labels[labels::NODE_TYPE] = labels::HEAD.into();
    let mut services = vec![head.finish(cluster, &head_service_name(cluster), head_labels)];

    if parsed.workers.iter().any(|group| group.hosts() > 1) {
        // It gives the hosts of a replica names by which to find each other.
        let mut builder = ServiceBuilder::new(
            None,
            "ClusterIP",
            json!({labels::CLUSTER: name, labels::NODE_TYPE: labels::WORKER}),
        );
        (builder.spec["clusterIP"], builder.spec["publishNotReadyAddresses"]) = ("None".into(), true.into());
        services.push(builder.finish(
            cluster,
            &format!("{name}-headless"),
            json!({labels::HEADLESS_SERVICE: name}),
        ));
    }
    if annotations::is_on(cluster.annotations(), SERVE_SERVICE) {
        let origin = json!({labels::ORIGIN_KIND: "RayCluster", labels::ORIGIN_NAME: name, labels::SERVE: format!("{name}-serve")});
        let builder = serve_builder(parsed, None, json!({labels::CLUSTER: name}));
        services.push(builder.finish(cluster, &format!("{name}-serve-svc"), origin));
    }
    services
}
