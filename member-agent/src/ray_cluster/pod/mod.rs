//! Turns a group's template into a pod that runs Ray.

mod environment;
mod probes;
mod start_command;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::ray::{
    labels,
    pod::{Container, Metadata, Named, PodSpec, Port},
};
use serde_json::{Value, json};

use super::blueprint::{Blueprint, GCS_PORT, Group, METRICS_PORT, head_service_name};
use crate::kubernetes::write;

/// Leaves room for `-worker-` and five random characters in the 63 of a host name.
const LONGEST_NAME_PREFIX: usize = 50;
const OVERWRITE_COMMAND: &str = "ray.io/overwrite-container-cmd";
const SHARED_MEMORY: &str = "shared-mem";

/// What the parts of one pod are built from.
struct Recipe<'a> {
    blueprint: &'a Blueprint<'a>,
    group: &'a Group<'a>,
    /// The head Service's full DNS name.
    head_host: String,
    gcs_port: u16,
}

impl Recipe<'_> {
    fn gcs_address(&self) -> String {
        format!("{}:{}", self.head_host, self.gcs_port)
    }
}

pub fn build(blueprint: &Blueprint<'_>, group: &Group<'_>, index: u32, domain: &str) -> Value {
    let namespace = blueprint.cluster.namespace().unwrap_or_default();
    let recipe = Recipe {
        blueprint,
        group,
        head_host: format!("{}.{namespace}.svc.{domain}", head_service_name(&blueprint.name)),
        gcs_port: blueprint.head.port_param("port", GCS_PORT),
    };
    let mut spec = group.template.spec.clone();
    let mut ray = group.ray.clone();
    let start = start_command::ray_start(&recipe);
    run_ray(&recipe, &mut ray, &start);
    environment::add_to_ray(&recipe, &mut ray, &start);
    probes::add(&recipe, &mut ray);
    add_metrics_port(group, &mut ray);
    add_shared_memory(group, &mut ray, &mut spec);
    spec.containers.insert(0, ray);
    if !group.is_head() {
        spec.init_containers.push(wait_for_gcs(&recipe));
    }
    spec.init_containers.iter_mut().for_each(|container| environment::add_head_address(&recipe, container));
    write::child::<Pod>(blueprint.cluster, json!(metadata(&recipe, index)), json!({"spec": spec}))
}

fn metadata(Recipe { blueprint, group, .. }: &Recipe<'_>, index: u32) -> Metadata {
    let (cluster, node_type) = (&blueprint.name, group.node_type());
    let mut metadata = group.template.metadata.clone();
    let mut prefix = if group.is_head() { cluster.clone() } else { format!("{cluster}-{}", group.name) };
    prefix = prefix.to_lowercase().replace(['_', '.'], "-");
    prefix.truncate(LONGEST_NAME_PREFIX);
    metadata.other.remove("name");
    metadata.other.insert("generateName".into(), format!("{prefix}-{node_type}-").into());

    for (name, value) in [
        (labels::IS_RAY_NODE, "yes"),
        (labels::IDENTIFIER, &format!("{cluster}-{node_type}")),
        (labels::APP_NAME, "kuberay"),
        (labels::CREATED_BY, "kuberay-operator"),
    ] {
        metadata.labels.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    let mut set = |name: &str, value: &str| metadata.labels.insert(name.to_owned(), value.to_owned());
    set(labels::CLUSTER, cluster);
    set(labels::NODE_TYPE, node_type);
    set(labels::GROUP, group.name);
    if !group.is_head() {
        set(labels::REPLICA_INDEX, &index.to_string());
    }
    if blueprint.is_for_serve() {
        // A worker's readiness probe keeps it out of the serve Service; the head is let in by its label.
        set(labels::SERVE, if group.is_head() { "false" } else { "true" });
    }
    metadata
}

fn bash() -> Vec<String> {
    ["/bin/bash", "-c", "--"].map(str::to_owned).into()
}

/// A user's own command runs first, unless it starts Ray itself.
fn run_ray(recipe: &Recipe<'_>, ray: &mut Container, start: &str) {
    let own = [ray.command.as_slice(), &ray.args].concat().join(" ");
    let annotations = [recipe.blueprint.cluster.annotations(), &recipe.group.template.metadata.annotations];
    let is_overwritten = annotations
        .iter()
        .any(|map| map.get(OVERWRITE_COMMAND).is_some_and(|value| value.eq_ignore_ascii_case("true")));
    if !is_overwritten && !own.contains("ray start") {
        let first = if own.trim().is_empty() { String::new() } else { format!("{own} && ") };
        ray.command = bash();
        ray.args = vec![format!("{first}ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; {start}")];
    }
}

fn add_metrics_port(group: &Group<'_>, ray: &mut Container) {
    let container_port = group.port_param("metrics-export-port", METRICS_PORT);
    if ray.ports.iter().all(|port| port.name != "metrics" && port.container_port != container_port) {
        ray.ports.push(Port { name: "metrics".to_owned(), container_port, ..Port::default() });
    }
}

/// Ray's object store lives in `/dev/shm`, of which a container has only 64 MiB by default.
fn add_shared_memory(group: &Group<'_>, ray: &mut Container, spec: &mut PodSpec) {
    let is_mounted =
        ray.volume_mounts.iter().any(|mount| mount.other.get("mountPath").is_some_and(|path| path == "/dev/shm"));
    if is_mounted || group.params.contains_key("plasma-directory") {
        return;
    }
    let mut volume = json!({"medium": "Memory"});
    if let Some(limit) = ray.resources.limit_or_request("memory") {
        volume["sizeLimit"] = json!(limit);
    }
    if spec.volumes.iter().all(|volume| volume.name != SHARED_MEMORY) {
        spec.volumes.push(Named::new(SHARED_MEMORY, "emptyDir", volume));
    }
    ray.volume_mounts.push(Named::new(SHARED_MEMORY, "mountPath", "/dev/shm"));
}

/// Holds a worker back until GCS listens. It needs only bash: `ray health-check` takes seconds of CPU a try.
fn wait_for_gcs(recipe: &Recipe<'_>) -> Container {
    let Recipe { head_host, gcs_port, group, .. } = recipe;
    let script = format!(
        "until timeout 2 bash -c '</dev/tcp/{head_host}/{gcs_port}' 2>/dev/null; do \
         ((tries++ % 60)) || echo 'waiting for GCS at {head_host}:{gcs_port}'; sleep 0.5; done"
    );
    let inherited = ["image", "imagePullPolicy", "securityContext"];
    let mut other = group.ray.other.clone();
    other.retain(|field, _| inherited.contains(&field.as_str()));
    let allowance = json!({"cpu": "50m", "memory": "64Mi"});
    other.insert("resources".into(), json!({"requests": allowance, "limits": allowance}));
    Container { name: "wait-gcs-ready".to_owned(), command: bash(), args: vec![script], other, ..Container::default() }
}
