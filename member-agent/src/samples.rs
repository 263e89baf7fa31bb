//! Objects for the unit tests.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use rayfleet_resources::{
    ray::{RayCluster, RayService},
    yaml,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kubernetes::pods;

pub const SPEC: &str = "
rayVersion: 2.61.0
headGroupSpec:
  template: {spec: {containers: [{name: head, image: ray}]}}
workerGroupSpecs:
  - groupName: cpu
    replicas: 2
    template: {spec: {containers: [{name: worker, image: ray}]}}
";

pub const SERVE_CONFIG: &str = "applications: [{name: chat, import_path: 'chat:app'}]";

/// The time so many seconds into a test.
pub fn at(seconds: i64) -> Timestamp {
    Timestamp::constant(1_800_000_000, 0) + SignedDuration::from_secs(seconds)
}

pub fn parse(text: &str) -> Value {
    yaml::documents(text).unwrap().remove(0)
}

/// Sets the field at each dotted path to a YAML value. A number in a path is an index.
pub fn edited(mut value: Value, edits: &[(&str, &str)]) -> Value {
    for (path, new) in edits {
        let place = path
            .split('.')
            .fold(&mut value, |parent, step| match step.parse::<usize>() {
                Ok(index) => &mut parent[index],
                Err(_) => &mut parent[step],
            });
        *place = parse(new);
    }
    value
}

pub fn object<K: DeserializeOwned>(name: &str, spec: Value) -> K {
    let metadata = json!({"namespace": "ml", "name": name, "uid": format!("uid-of-{name}"), "generation": 1});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

pub fn cluster(edits: &[(&str, &str)]) -> RayCluster {
    object("chat", edited(parse(SPEC), edits))
}

pub fn service(edits: &[(&str, &str)]) -> RayService {
    object(
        "chat",
        edited(
            json!({"serveConfigV2": SERVE_CONFIG, "rayClusterConfig": parse(SPEC)}),
            edits,
        ),
    )
}

/// A pod as the cache holds it, made at second 0. Its name is `GROUP-INDEX`, or `head`.
pub fn pod(name: &str, state: &str) -> Arc<Pod> {
    let (group, index) = name.split_once('-').unwrap_or(("headgroup", ""));
    let waiting = |reason| json!({"waiting": {"reason": reason, "message": "no such image"}});
    let (phase, container) = match state {
        "ready" | "unready" | "evicted" => ("Running", json!({"running": {"startedAt": at(0)}})),
        "crashing" => ("Running", waiting("CrashLoopBackOff")),
        "unpullable" => ("Pending", waiting("ErrImagePull")),
        "pulling" => ("Pending", waiting("ContainerCreating")),
        "dead" => ("Failed", json!({"terminated": {"exitCode": 1, "reason": "Error"}})),
        "unschedulable" => ("Pending", json!({})),
        _ => panic!("{state}"),
    };
    let is = |holds: bool| if holds { "True" } else { "False" };
    let is_scheduled = state != "unschedulable";
    let node_type = if name == "head" { "head" } else { "worker" };
    let pod = json!({
        "metadata": {
            "name": name,
            "uid": name,
            "creationTimestamp": at(0),
            "labels": {"ray.io/node-type": node_type, "ray.io/group": group, "ray.io/worker-group-replica-index": index},
        },
        "spec": {"containers": [{"name": "ray"}]},
        "status": {
            "phase": phase,
            "conditions": [
                {"type": "Ready", "status": is(state == "ready"), "lastTransitionTime": at(0)},
                {
                    "type": "PodScheduled",
                    "status": is(is_scheduled),
                    "reason": (!is_scheduled).then_some("Unschedulable"),
                    "message": (!is_scheduled).then_some("0/3 nodes have a GPU."),
                },
                {"type": "DisruptionTarget", "status": is(state == "evicted")},
            ],
            "containerStatuses": [{"name": "ray", "ready": state == "ready", "state": container}],
        },
    });
    Arc::new(pods::trim(serde_json::from_value(pod).unwrap()))
}

/// From `NAME STATE, ...`.
pub fn pods(list: &str) -> Vec<Arc<Pod>> {
    list.split(", ")
        .filter_map(|entry| entry.split_once(' '))
        .map(|(name, state)| pod(name, state))
        .collect()
}
