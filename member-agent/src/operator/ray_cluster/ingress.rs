//! The Ingress to a head's dashboard.

use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use rayfleet_resources::ray::annotations;
use serde_json::{Value, json};

use super::services;
use crate::{
    kubernetes::write,
    ray::cluster::{ParsedCluster, head_service_name},
};

const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";

/// `existing` is the name of the one that the cluster has: KubeRay cuts long names short.
pub fn build(parsed: &ParsedCluster<'_>, existing: Option<String>) -> Option<Value> {
    let cluster = parsed.cluster;
    let name = &parsed.name;
    let head = &cluster.spec.head_group_spec;
    let options = head
        .enable_ingress
        .then(|| head.ingress_options.clone().unwrap_or_default())?;
    let mut annotations = annotations::inherited(cluster.annotations());
    let class = annotations.remove(CLASS_ANNOTATION);
    let (path, path_type) = match options.path {
        Some(path) => (path, "Prefix"),
        // ingress-nginx admits a regular expression under no other path type.
        None if annotations.keys().any(|key| key.ends_with("/rewrite-target")) => {
            (format!("/{name}/(.*)"), "ImplementationSpecific")
        }
        None => ("/".to_owned(), "Prefix"),
    };
    let service = services::head_builder(parsed, parsed.cluster.spec.head_group_spec.head_service.as_ref()).spec;
    let port = service["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|port| port["name"] == "dashboard");
    let port = port.map_or(json!(parsed.head.dashboard_port()), |port| port["port"].clone());
    let backend = json!({"name": head_service_name(cluster), "port": {"number": port}});
    let path_type = options.path_type.as_deref().unwrap_or(path_type);
    let mut rule = json!({"http": {"paths": [{"path": path, "pathType": path_type, "backend": {"service": backend}}]}});
    if let Some(host) = options.host {
        rule["host"] = host.into();
    }
    let mut spec = json!({"rules": [rule]});
    if let Some(class) = class {
        spec["ingressClassName"] = class.into();
    }
    if !options.tls.is_empty() {
        spec["tls"] = json!(options.tls);
    }
    let name = existing.unwrap_or_else(|| format!("{name}-head-ingress"));
    let metadata = json!({"name": name, "labels": parsed.head_labels(), "annotations": annotations});
    Some(write::child::<Ingress>(cluster, metadata, json!({"spec": spec})))
}
