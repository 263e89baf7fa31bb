//! The objects that a RayService owns.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_resources::{
    digest,
    names::ObjectKey,
    ray::{Embedded, RayCluster, RayService, ServeConfig, annotations, labels},
};
use serde_json::{Value, json};

use super::record::Record;
use crate::{
    kubernetes::{Caches, key_of, write},
    operator::ray_cluster::services,
    ray::cluster::ParsedCluster,
};

/// As long as KubeRay's random suffix, so that the same names fit.
const SUFFIX_LENGTH: u32 = 5;

/// The same for as long as the RayCluster is missing from `taken`, so that creating it twice is harmless.
pub fn cluster_name(service: &RayService, record: &Record, taken: &[String]) -> String {
    let name = |attempt: u32| {
        let seed = digest(&json!([service.uid(), record.applied_spec, record.rotations, attempt]));
        let number = u128::from_str_radix(&seed, 16).unwrap_or_default();
        let digit = |place| char::from_digit((number / 36u128.pow(place) % 36) as u32, 36);
        format!(
            "{}-{}",
            service.name_any(),
            (0..SUFFIX_LENGTH).filter_map(digit).collect::<String>()
        )
    };
    (0..).map(name).find(|name| !taken.contains(name)).unwrap_or_default()
}

pub fn serve_service_key(service: &RayService) -> ObjectKey {
    let chosen = service.spec.serve_service.as_ref().and_then(Embedded::name);
    let name = chosen.map_or_else(|| format!("{}-serve-svc", service.name_any()), str::to_owned);
    ObjectKey {
        name,
        ..key_of(service)
    }
}

/// The serve Service that the spec names, or else the one that it named before.
pub fn serve_service(caches: &Caches, service: &RayService) -> Option<Arc<Service>> {
    let key = serve_service_key(service);
    let mut owned = caches.services.owned_by(service);
    owned.retain(|owned| is_serve_service(owned));
    owned.into_iter().max_by_key(|owned| key_of(&**owned) == key)
}

/// Two RayClusters cannot share a name, so such a Service belongs to the RayService, and follows the active one.
fn named_head_service(service: &RayService) -> Option<&Embedded<Service>> {
    let template = service.spec.ray_cluster_config.head_group_spec.head_service.as_ref();
    template.filter(|template| template.name().is_some())
}

pub fn is_head_service(service: &Service) -> bool {
    service
        .labels()
        .get(labels::NODE_TYPE)
        .is_some_and(|it| it == labels::HEAD)
}

pub fn is_serve_service(service: &Service) -> bool {
    [labels::SERVE, labels::ORIGIN_KIND]
        .iter()
        .all(|label| service.labels().contains_key(*label))
}

fn origin_labels(service: &RayService, mut labels: Value) -> Value {
    labels[labels::ORIGIN_KIND] = "RayService".into();
    labels[labels::ORIGIN_NAME] = service.name_any().into();
    labels
}

pub fn cluster(service: &RayService, name: &str, record: &Record, config: &ServeConfig) -> Value {
    let mut annotations = record.annotations(Some(config));
    annotations.as_object_mut().into_iter().for_each(|own| {
        own.retain(|_, value| !value.is_null());
        own.extend(
            annotations::inherited(service.annotations())
                .into_iter()
                .map(|(name, value)| (name, value.into())),
        );
    });
    let labels = origin_labels(service, json!(service.labels()));
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    let mut spec = service.spec.ray_cluster_config.clone();
    spec.head_group_spec.head_service.take_if(|it| it.name().is_some());
    if let Some(share) = &record.worker_share {
        share.apply_to_new(&mut spec);
    }
    write::child::<RayCluster>(service, metadata, json!({"spec": spec}))
}

/// The serve Service as it would be if `cluster` were the active RayCluster.
pub fn serve_service_for(service: &RayService, cluster: &RayCluster) -> Option<Service> {
    let [_, serve] = stable_services(service, &ParsedCluster::of(cluster).ok()?);
    serde_json::from_value(serve).ok()
}

/// The Services whose names outlast any one RayCluster. The serve Service is last: writing it is the switch.
pub fn stable_services(service: &RayService, active: &ParsedCluster<'_>) -> [Value; 2] {
    let name = service.name_any();
    let head_labels = json!({labels::IDENTIFIER: format!("{name}-head"), labels::NODE_TYPE: labels::HEAD});
    let serve_labels = json!({labels::SERVE: format!("{name}-serve")});
    let selector = json!({labels::CLUSTER: active.name, labels::SERVE: "true"});
    let serve = services::serve_builder(active, service.spec.serve_service.as_ref(), selector);
    let named = named_head_service(service);
    let head = services::head_builder(
        active,
        named.or(active.cluster.spec.head_group_spec.head_service.as_ref()),
    );
    let head_name = (named.and_then(Embedded::name)).map_or_else(|| format!("{name}-head-svc"), str::to_owned);
    [
        head.finish(service, &head_name, origin_labels(service, head_labels)),
        serve.finish(
            service,
            &serve_service_key(service).name,
            origin_labels(service, serve_labels),
        ),
    ]
}
