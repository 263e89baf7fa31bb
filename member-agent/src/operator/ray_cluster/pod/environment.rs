//! The variables that Ray, and scripts written for KubeRay, expect.

use rayfleet_resources::ray::{
    labels,
    pod::{Container, EnvVar},
};

use super::PodContext;
use crate::{
    kubernetes::pods,
    operator::ray_cluster::{auth, redis},
    ray::{cluster::head_service_name, token},
};

pub fn add_to_ray(context: &PodContext<'_>, ray: &mut Container, start_command: &str) {
    let parsed = context.parsed;
    let is_head = context.group.is_head();
    let address = if is_head {
        format!("127.0.0.1:{}", context.gcs_port)
    } else {
        context.gcs_address()
    };

    redis::add_environment(parsed.cluster, is_head, ray);
    ray.add_missing_env(
        context
            .head
            .map_or_else(|| auth::environment(parsed), token::environment_of),
    );
    ray.add_missing_env([
        EnvVar::from_label("RAY_CLUSTER_NAME", labels::CLUSTER),
        EnvVar::from_field("RAY_CLUSTER_NAMESPACE", "metadata.namespace"),
        EnvVar::from_field("RAY_CLOUD_INSTANCE_ID", "metadata.name"),
        EnvVar::from_label("RAY_NODE_TYPE_NAME", labels::GROUP),
        EnvVar::literal(pods::START_COMMAND, start_command),
        EnvVar::literal("RAY_PORT", context.gcs_port.to_string()),
        EnvVar::literal("RAY_ADDRESS", address),
        EnvVar::literal("RAY_USAGE_STATS_KUBERAY_IN_USE", "1"),
        EnvVar::literal("RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE", "1"),
    ]);
    if parsed.is_for_serve() {
        // Proxies and replicas should not stall on a GCS that has gone.
        let timeouts = [
            ("RAY_timeout_ms_task_wait_for_death_info", "0"),
            ("RAY_gcs_server_request_timeout_seconds", "5"),
            ("RAY_SERVE_KV_TIMEOUT_S", "5"),
        ];
        ray.add_missing_env(timeouts.map(|(name, value)| EnvVar::literal(name, value)));
        // Ray would otherwise stop waiting for its requests after 30 s, however long the pod may take.
        if let Some(seconds) = context.group.template.spec.other.get("terminationGracePeriodSeconds") {
            ray.add_missing_env(
                (seconds.as_u64()).map(|it| EnvVar::literal("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", it.to_string())),
            );
        }
    }
    if is_head {
        let creator = if parsed.is_for_serve() {
            "RayService"
        } else {
            "RayCluster"
        };
        let tags = format!("kuberay_version=rayfleet;kuberay_crd={creator}");
        ray.add_missing_env([EnvVar::literal("RAY_USAGE_STATS_EXTRA_TAGS", tags)]);
    } else {
        add_head_address(context, ray);
    }
}

pub fn add_head_address(context: &PodContext<'_>, container: &mut Container) {
    let service = head_service_name(context.parsed.cluster);
    container.add_missing_env([
        EnvVar::literal("FQ_RAY_IP", &context.head_host),
        EnvVar::literal("RAY_IP", service),
    ]);
}
