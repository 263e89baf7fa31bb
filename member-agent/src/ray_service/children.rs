//! The objects that a RayService owns.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_resources::{
    digest,
    names::ObjectKey,
    ray::{RayCluster, RayService, ScaleStrategy, labels},
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{key_of, write},
    ray_cluster::{
        blueprint::{Blueprint, head_service_name},
        services::{head_ports, head_service_spec, port_list, service_type},
    },
};

/// As long as KubeRay's random suffix, so that the same names fit.
const SUFFIX_LENGTH: u32 = 5;

/// Named after all that cannot change in place. So a changed spec has a new name, and creating it twice is harmless.
pub fn cluster_name(service: &RayService) -> String {
    let mut spec = service.spec.ray_cluster_config.clone();
    for group in &mut spec.worker_group_specs {
        (group.replicas, group.min_replicas, group.max_replicas) = (0, 0, 0);
        group.scale_strategy = ScaleStrategy::default();
    }
    let number = u128::from_str_radix(&digest(&json!([service.uid(), spec])), 16).unwrap_or_default();
    let digit = |place| char::from_digit((number / 36u128.pow(place) % 36) as u32, 36);
    format!("{}-{}", service.name_any(), (0..SUFFIX_LENGTH).filter_map(digit).collect::<String>())
}

pub fn serve_service_key(service: &ObjectKey) -> ObjectKey {
    ObjectKey::new(&service.namespace, format!("{}-serve-svc", service.name))
}

fn origin_labels(service: &RayService, mut labels: Value) -> Value {
    labels[labels::ORIGIN_KIND] = "RayService".into();
    labels[labels::ORIGIN_NAME] = service.name_any().into();
    labels
}

pub fn cluster(service: &RayService) -> Value {
    let mut annotations = service.annotations().clone();
    annotations.retain(|name, _| !name.starts_with("rayfleet.dev/") && !name.starts_with("kubectl.kubernetes.io/"));
    let labels = origin_labels(service, json!(service.labels()));
    let metadata = json!({"name": cluster_name(service), "labels": labels, "annotations": annotations});
    write::child::<RayCluster>(service, metadata, json!({"spec": service.spec.ray_cluster_config}))
}

/// Carries edited worker counts over to the running RayCluster.
pub fn scaling_patch(service: &RayService, cluster: &RayCluster) -> Option<Value> {
    let mut groups = cluster.spec.worker_group_specs.clone();
    for (group, wanted) in groups.iter_mut().zip(&service.spec.ray_cluster_config.worker_group_specs) {
        (group.replicas, group.min_replicas, group.max_replicas) =
            (wanted.replicas, wanted.min_replicas, wanted.max_replicas);
    }
    (groups != cluster.spec.worker_group_specs).then(|| json!({"spec": {"workerGroupSpecs": groups}}))
}

/// The Services whose names outlast any one RayCluster. The serve Service is last: writing it is the switch.
pub fn stable_services(service: &RayService, active: &Blueprint<'_>) -> [Value; 2] {
    let name = service.name_any();
    let mut ports = head_ports(active);
    ports.retain(|name, _| name.starts_with("serve-"));
    ports.insert("serve".to_owned(), active.head.serve_port());
    let serve = json!({"type": service_type(active), "selector": {labels::CLUSTER: active.name, labels::SERVE: "true"}, "ports": port_list(ports)});

    let head_labels = json!({labels::IDENTIFIER: format!("{name}-head"), labels::NODE_TYPE: labels::HEAD});
    [
        (head_service_name(&name), head_labels, head_service_spec(active)),
        (serve_service_key(&key_of(service)).name, json!({labels::SERVE: format!("{name}-serve")}), serve),
    ]
    .map(|(name, labels, spec)| {
        write::child::<Service>(
            service,
            json!({"name": name, "labels": origin_labels(service, labels)}),
            json!({"spec": spec}),
        )
    })
}
