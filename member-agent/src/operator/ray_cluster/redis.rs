//! GCS fault tolerance: what pods need to keep Ray's state in Redis, and the Job that erases it.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use kube::{Resource, ResourceExt};
use rayfleet_resources::{
    names,
    ray::{
        RayCluster,
        annotations::{self, FAULT_TOLERANCE},
        labels,
        pod::{Container, EnvVar},
    },
};
use serde_json::{Value, json};

use super::pod::bash;
use crate::{
    kubernetes::Caches,
    ray::cluster::{Group, ParsedCluster},
};

const ADDRESS: &str = "RAY_REDIS_ADDRESS";
const NAMESPACE: &str = "RAY_external_storage_namespace";
/// An annotation of the cleanup Job, in place of an owner: a foreground deletion would remove an owned Job unfinished.
pub const CLEANS_UP_AFTER: &str = "rayfleet.dev/cleans-up-after";

/// Older versions of Ray take no user name, and have no use for one.
const ERASE: &str = r#"
import os, sys
from ray._private.gcs_utils import cleanup_redis_storage
from ray._private.services import get_address
env = os.environ
host, port, tls = get_address(env["RAY_REDIS_ADDRESS"].split(",")[0].strip())
login = {"username": env["REDIS_USERNAME"]} if env.get("REDIS_USERNAME") else {}
password = env.get("REDIS_PASSWORD", "".join(sys.argv[1:]))
sys.exit(not cleanup_redis_storage(host, int(port), password, tls, env["RAY_external_storage_namespace"], **login))
"#;

pub fn is_used(cluster: &RayCluster) -> bool {
    cluster.spec.gcs_fault_tolerance_options.is_some() || annotations::is_on(cluster.annotations(), FAULT_TOLERANCE)
}

fn pinned_namespace(cluster: &RayCluster) -> Option<String> {
    let in_template = Group::head(cluster)
        .ray
        .env_var(NAMESPACE)
        .and_then(|variable| variable.value.clone());
    in_template.or_else(|| {
        cluster
            .spec
            .pinned_storage_namespace(cluster.annotations())
            .map(str::to_owned)
    })
}

pub fn storage_namespace(cluster: &RayCluster) -> String {
    pinned_namespace(cluster).or(cluster.uid()).unwrap_or_default()
}

/// The Redis and the namespace in it, for a cluster that might share them with another.
fn pinned_storage(cluster: &RayCluster) -> Option<(String, String)> {
    let namespace = is_used(cluster).then(|| pinned_namespace(cluster))??;
    let address = match &cluster.spec.gcs_fault_tolerance_options {
        Some(options) => options.redis_address.clone(),
        None => json!(Group::head(cluster).ray.env_var(ADDRESS)?).to_string(),
    };
    // A name without a dot is that of a Service in the cluster's own namespace.
    let scope = if address.contains('.') {
        String::new()
    } else {
        cluster.namespace().unwrap_or_default()
    };
    Some((format!("{scope}/{address}"), namespace))
}

/// The other RayClusters that keep their state in the same place.
pub fn sharers(caches: &Caches, cluster: &RayCluster) -> Vec<Arc<RayCluster>> {
    let Some(storage) = pinned_storage(cluster) else {
        return Vec::new();
    };
    let mut all = caches.ray_clusters.all();
    all.retain(|other| other.uid() != cluster.uid() && pinned_storage(other).as_ref() == Some(&storage));
    all
}

pub fn add_environment(cluster: &RayCluster, is_head: bool, ray: &mut Container) {
    if !is_used(cluster) {
        return;
    }
    if !is_head {
        // Ray's own minute is too short for a head to be scheduled and started.
        return ray.add_missing_env([EnvVar::literal("RAY_gcs_rpc_server_reconnect_timeout_s", "600")]);
    }
    ray.add_missing_env([EnvVar::literal(NAMESPACE, storage_namespace(cluster))]);
    if let Some(options) = &cluster.spec.gcs_fault_tolerance_options {
        ray.add_missing_env([EnvVar::literal(ADDRESS, &options.redis_address)]);
        ray.add_missing_env(
            options
                .redis_username
                .iter()
                .map(|name| name.as_variable("REDIS_USERNAME")),
        );
        ray.add_missing_env(
            options
                .redis_password
                .iter()
                .map(|password| password.as_variable("REDIS_PASSWORD")),
        );
    }
}

/// The flags for the head's `ray start`.
pub fn flags(cluster: &RayCluster) -> impl Iterator<Item = (&'static str, String)> {
    let options = cluster.spec.gcs_fault_tolerance_options.as_ref();
    let username = options.and_then(|options| options.redis_username.as_ref());
    let password = options.and_then(|options| options.redis_password.as_ref());
    let username = username.map(|_| ("redis-username", r#""$REDIS_USERNAME""#.to_owned()));
    username
        .into_iter()
        .chain(password.map(|_| ("redis-password", r#""$REDIS_PASSWORD""#.to_owned())))
}

pub fn cleanup_job_name(cluster: &RayCluster) -> String {
    names::fit(&cluster.name_any(), "-redis-cleanup", names::MAX_LABEL)
}

/// The head's pod, cut down to one container that erases the cluster's keys.
pub fn cleanup_job(parsed: &ParsedCluster<'_>) -> Value {
    let cluster = parsed.cluster;
    let head = &parsed.head;
    let mut ray = head.ray.clone();
    add_environment(cluster, true, &mut ray);
    ray.add_missing_env([
        EnvVar::literal("RAY_redis_db_connect_retries", "120"),
        EnvVar::literal("RAY_redis_db_connect_wait_milliseconds", "500"),
    ]);
    let password = head
        .node
        .ray_start_params
        .get("redis-password")
        .map_or("''", String::as_str);
    (ray.command, ray.args) = (bash(), vec![format!("python -c '{ERASE}' {password}")]);
    (ray.ports, ray.resources) = Default::default();
    ray.other
        .retain(|field, _| !field.ends_with("Probe") && field != "lifecycle");
    let allowance = json!({"cpu": "200m", "memory": "256Mi"});
    ray.other
        .insert("resources".into(), json!({"requests": allowance, "limits": allowance}));

    let mut template = head.template.clone();
    (template.spec.containers, template.spec.init_containers) = (vec![ray], Vec::new());
    template.spec.other.insert("restartPolicy".into(), "Never".into());
    let mut job_labels = parsed.labels();
    job_labels[labels::NODE_TYPE] = "redis-cleanup".into();
    let mut pod_labels = template.metadata.labels;
    pod_labels.extend(serde_json::from_value(job_labels.clone()).unwrap_or(std::collections::BTreeMap::new()));
    let mut spec = json!(template.spec);
    make_config_maps_optional(&mut spec);
    json!({
        "apiVersion": Job::api_version(&()),
        "kind": Job::kind(&()),
        "metadata": {
            "namespace": cluster.namespace(),
            "name": cleanup_job_name(cluster),
            "labels": job_labels,
            "annotations": {CLEANS_UP_AFTER: cluster.uid()},
        },
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": 300,
            // One that failed stays for its logs.
            "ttlSecondsAfterFinished": 3600,
            "template": {
                "metadata": {"labels": pod_labels, "annotations": template.metadata.annotations},
                "spec": spec,
            },
        },
    })
}

/// ConfigMaps that came with a RayService are deleted with it, and the Job would wait for them for ever.
fn make_config_maps_optional(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_config_maps_optional),
        Value::Object(fields) => {
            for (name, field) in fields {
                if name.starts_with("configMap") && field.is_object() {
                    field["optional"] = true.into();
                }
                make_config_maps_optional(field);
            }
        }
        _ => {}
    }
}
