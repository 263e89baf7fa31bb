//! Probes for a Ray container whose template has none.

use rayfleet_resources::ray::pod::Container;
use serde_json::json;

use super::PodContext;
use crate::ray::cluster::AGENT_PORT;

pub fn add(PodContext { parsed, group, .. }: &PodContext<'_>, ray: &mut Container) {
    // From 2.53 one route covers the raylet, and on the head GCS too.
    let has_joint_route = parsed.cluster.spec.ray_is_at_least(2, 53) == Some(true);
    let path = if has_joint_route {
        "/api/healthz"
    } else {
        "/api/local_raylet_healthz"
    };
    let node = json!({"path": path, "port": group.port_param("dashboard-agent-listen-port", AGENT_PORT)});

    // Restarting Ray loses its state, so that takes ten minutes of failures.
    let liveness = json!({"httpGet": node, "initialDelaySeconds": 30, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": 120});
    // Asked every second, to notice readiness at once; the long timeout is what tolerates a busy machine.
    let (check, failures) = if parsed.is_for_serve() && !group.is_head() {
        (json!({"path": "/-/healthz", "port": group.serve_port()}), 3)
    } else {
        (node, 10)
    };
    let readiness = json!({"httpGet": check, "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": failures});

    ray.other.entry("livenessProbe").or_insert(liveness);
    ray.other.entry("readinessProbe").or_insert(readiness);
}
