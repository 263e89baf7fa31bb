//! The variables that Ray, and scripts written for KubeRay, expect.

use rayfleet_resources::ray::{
    labels,
    pod::{Container, EnvVar},
};
use serde_json::json;

use super::Recipe;
use crate::ray_cluster::{auth, blueprint::head_service_name};

fn add_missing(container: &mut Container, variables: impl IntoIterator<Item = EnvVar>) {
    for variable in variables {
        if container.env_var(&variable.name).is_none() {
            container.env.push(variable);
        }
    }
}

pub fn add_to_ray(recipe: &Recipe<'_>, ray: &mut Container, start_command: &str) {
    let from_field = |name, path: &str| EnvVar::from_source(name, json!({"fieldRef": {"fieldPath": path}}));
    let from_label = |name, label| from_field(name, &format!("metadata.labels['{label}']"));
    let is_head = recipe.group.is_head();
    let address = if is_head { format!("127.0.0.1:{}", recipe.gcs_port) } else { recipe.gcs_address() };

    add_missing(ray, auth::environment(recipe.blueprint));
    add_missing(
        ray,
        [
            from_label("RAY_CLUSTER_NAME", labels::CLUSTER),
            from_field("RAY_CLUSTER_NAMESPACE", "metadata.namespace"),
            from_field("RAY_CLOUD_INSTANCE_ID", "metadata.name"),
            from_label("RAY_NODE_TYPE_NAME", labels::GROUP),
            EnvVar::literal("KUBERAY_GEN_RAY_START_CMD", start_command),
            EnvVar::literal("RAY_PORT", recipe.gcs_port.to_string()),
            EnvVar::literal("RAY_ADDRESS", address),
            EnvVar::literal("RAY_USAGE_STATS_KUBERAY_IN_USE", "1"),
            EnvVar::literal("RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE", "1"),
        ],
    );
    if recipe.blueprint.is_for_serve() {
        // Proxies and replicas should not stall on a GCS that has gone.
        let timeouts = [
            ("RAY_timeout_ms_task_wait_for_death_info", "0"),
            ("RAY_gcs_server_request_timeout_seconds", "5"),
            ("RAY_SERVE_KV_TIMEOUT_S", "5"),
        ];
        add_missing(ray, timeouts.map(|(name, value)| EnvVar::literal(name, value)));
    }
    if !is_head {
        add_head_address(recipe, ray);
    }
}

pub fn add_head_address(recipe: &Recipe<'_>, container: &mut Container) {
    let service = head_service_name(&recipe.blueprint.name);
    add_missing(container, [EnvVar::literal("FQ_RAY_IP", &recipe.head_host), EnvVar::literal("RAY_IP", service)]);
}
