//! Turns a group's template into a pod that runs Ray.

mod environment;
mod probes;
mod start_command;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::{
    digest, names,
    ray::{
        annotations::{self, FAULT_TOLERANCE, OVERWRITE_COMMAND, STORAGE_NAMESPACE},
        labels,
        pod::{Container, Metadata, Named, PodSpec, Port},
    },
};
use serde_json::{Value, json};

use super::{auth, autoscaler, redis, scale::Creation, tls};
use crate::{
    kubernetes::{pod_failure::EARLY_DEATHS, write},
    ray::cluster::{APP_LABELS, GCS_PORT, Group, METRICS_PORT, ParsedCluster, head_service_name},
};

/// An annotation of each pod: the digest of the parts of the spec that it was made from.
pub const TEMPLATE_ANNOTATION: &str = "rayfleet.dev/template";
/// Leaves room for `-worker-` and five random characters in the 63 of a host name.
const LONGEST_NAME_PREFIX: usize = 50;
const WAIT_FOR_GCS: &str = "wait-gcs-ready";

/// The place of one pod in its cluster.
pub struct PodSlot<'a> {
    pub creation: &'a Creation<'a>,
    /// Tells a multi-host replica from the one that it replaces.
    pub replica_suffix: &'a str,
    pub host: usize,
    /// The running head that a worker will join.
    pub head: Option<&'a Pod>,
}

/// What the parts of one pod are built from.
struct PodContext<'a> {
    parsed: &'a ParsedCluster<'a>,
    group: &'a Group<'a>,
    head: Option<&'a Pod>,
    /// The head Service's full DNS name.
    head_host: String,
    gcs_port: u16,
}

impl PodContext<'_> {
    fn gcs_address(&self) -> String {
        format!("{}:{}", self.head_host, self.gcs_port)
    }
}

pub fn template_digest(parsed: &ParsedCluster<'_>, group: &Group<'_>) -> String {
    let spec = &parsed.cluster.spec;
    let of_head = group
        .is_head()
        .then(|| json!([spec.autoscaler_options, spec.gcs_fault_tolerance_options]));
    let mut parts = vec![json!(group.node), json!(spec.auth_options), json!(of_head)];
    parts.extend(spec.uses_tls().then(|| json!("tls")));
    digest(&parts.into())
}

pub fn build(parsed: &ParsedCluster<'_>, slot: &PodSlot<'_>, domain: &str) -> Value {
    let cluster = parsed.cluster;
    let group = slot.creation.group;
    let namespace = cluster.namespace().unwrap_or_default();
    let context = PodContext {
        parsed,
        group,
        head: slot.head,
        head_host: format!("{}.{namespace}.svc.{domain}", head_service_name(cluster)),
        gcs_port: parsed.head.port_param("port", GCS_PORT),
    };
    let mut spec = group.template.spec.clone();
    let mut ray = group.ray.clone();
    let start = start_command::ray_start(&context);
    run_ray(&context, &mut ray, &start);
    environment::add_to_ray(&context, &mut ray, &start);
    probes::add(&context, &mut ray);
    add_metrics_port(group, &mut ray);
    add_shared_memory(group, &mut ray, &mut spec);
    auth::add_kubernetes_token(parsed, &mut ray, &mut spec);
    if group.is_head() {
        autoscaler::add_to_head(parsed, &mut ray, &mut spec);
    } else if spec.init_containers.iter().all(|own| own.name != WAIT_FOR_GCS) {
        spec.init_containers.push(wait_for_gcs(&context));
    }
    if autoscaler::forbids_restarts(parsed) {
        spec.other.insert("restartPolicy".into(), "Never".into());
    }
    spec.containers.insert(0, ray);
    tls::add_to_pod(parsed, group, &context.head_host, &mut spec);
    spec.init_containers
        .iter_mut()
        .for_each(|container| environment::add_head_address(&context, container));
    write::child::<Pod>(cluster, json!(metadata(&context, slot)), json!({"spec": spec}))
}

fn metadata(PodContext { parsed, group, .. }: &PodContext<'_>, slot: &PodSlot<'_>) -> Metadata {
    let cluster = &parsed.name;
    let node_type = group.node_type();
    let mut metadata = group.template.metadata.clone();
    let mut prefix = if group.is_head() {
        cluster.clone()
    } else {
        format!("{cluster}-{}", group.name)
    };
    prefix = prefix.to_lowercase().replace(['_', '.'], "-");
    prefix.truncate(LONGEST_NAME_PREFIX);
    metadata.other.remove("name");
    metadata
        .other
        .insert("generateName".into(), format!("{prefix}-{node_type}-").into());

    metadata.labels.extend(group.node.labels.clone());
    let identifier = format!("{cluster}-{node_type}");
    for (name, value) in [(labels::IS_RAY_NODE, "yes"), (labels::IDENTIFIER, &identifier)]
        .into_iter()
        .chain(APP_LABELS)
    {
        metadata
            .labels
            .entry(name.to_owned())
            .or_insert_with(|| value.to_owned());
    }
    let mut set = |name: &str, value: &str| metadata.labels.insert(name.to_owned(), value.to_owned());
    set(labels::CLUSTER, cluster);
    set(labels::NODE_TYPE, node_type);
    set(labels::GROUP, group.name);
    if !group.is_head() {
        set(labels::REPLICA_INDEX, &slot.creation.index.to_string());
    }
    if group.hosts() > 1 {
        set(
            labels::REPLICA_NAME,
            &names::fit(group.name, &format!("-{}", slot.replica_suffix), names::MAX_LABEL),
        );
        set(labels::HOST_INDEX, &slot.host.to_string());
    }
    if parsed.is_for_serve() {
        // A worker's readiness probe keeps it out of the serve Service; the head is let in by its label.
        set(labels::SERVE, if group.is_head() { "false" } else { "true" });
    }

    let mut annotate = |name: &str, value: String| metadata.annotations.insert(name.to_owned(), value);
    annotate(TEMPLATE_ANNOTATION, template_digest(parsed, group));
    if slot.creation.early_deaths > 0 {
        annotate(EARLY_DEATHS, slot.creation.early_deaths.to_string());
    }
    let uses_redis = redis::is_used(parsed.cluster);
    if group.is_head() {
        annotate(FAULT_TOLERANCE, uses_redis.to_string());
    }
    if group.is_head() && uses_redis {
        annotate(STORAGE_NAMESPACE, redis::storage_namespace(parsed.cluster));
    }
    metadata
}

pub fn bash() -> Vec<String> {
    ["/bin/bash", "-c", "--"].map(str::to_owned).into()
}

/// A user's own command runs first, unless it starts Ray itself.
fn run_ray(context: &PodContext<'_>, ray: &mut Container, start: &str) {
    let own = [ray.command.as_slice(), &ray.args].concat().join(" ");
    let places = [
        context.parsed.cluster.annotations(),
        &context.group.template.metadata.annotations,
    ];
    let is_overwritten = places.iter().any(|place| annotations::is_on(place, OVERWRITE_COMMAND));
    if !is_overwritten && !own.contains("ray start") {
        let first = if own.trim().is_empty() {
            String::new()
        } else {
            format!("{own} && ")
        };
        ray.command = bash();
        ray.args = vec![format!(
            "{first}ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; {start}"
        )];
    }
}

fn add_metrics_port(group: &Group<'_>, ray: &mut Container) {
    let container_port = group.port_param("metrics-export-port", METRICS_PORT);
    if ray
        .ports
        .iter()
        .all(|port| port.name != "metrics" && port.container_port != container_port)
    {
        ray.ports.push(Port {
            name: "metrics".to_owned(),
            container_port,
            ..Port::default()
        });
    }
}

/// Ray's object store lives in `/dev/shm`, of which a container has only 64 MiB by default.
fn add_shared_memory(group: &Group<'_>, ray: &mut Container, spec: &mut PodSpec) {
    if group.node.ray_start_params.contains_key("plasma-directory") {
        return;
    }
    let mut volume = json!({"medium": "Memory"});
    if let Some(limit) = ray.resources.limit_or_request("memory") {
        volume["sizeLimit"] = json!(limit);
    }
    spec.mount_unless_taken(ray, "/dev/shm", Named::new("shared-mem", "emptyDir", volume));
}

/// Holds a worker back until GCS listens. It needs only bash: `ray health-check` takes seconds of CPU a try.
fn wait_for_gcs(context: &PodContext<'_>) -> Container {
    let PodContext {
        head_host,
        gcs_port,
        group,
        ..
    } = context;
    let script = format!(
        "until timeout 2 bash -c '</dev/tcp/{head_host}/{gcs_port}' 2>/dev/null; do \
         ((tries++ % 60)) || echo 'waiting for GCS at {head_host}:{gcs_port}'; sleep 0.5; done"
    );
    init_container(group, WAIT_FOR_GCS, script)
}

/// A small init container that runs a script in the image of the group's Ray.
pub fn init_container(group: &Group<'_>, name: &str, script: String) -> Container {
    let inherited = ["image", "imagePullPolicy", "securityContext"];
    let mut other = group.ray.other.clone();
    other.retain(|field, _| inherited.contains(&field.as_str()));
    let allowance = json!({"cpu": "50m", "memory": "64Mi"});
    other.insert("resources".into(), json!({"requests": allowance, "limits": allowance}));
    Container {
        name: name.to_owned(),
        command: bash(),
        args: vec![script],
        other,
        ..Container::default()
    }
}
