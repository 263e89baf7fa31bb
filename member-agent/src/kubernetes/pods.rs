//! Questions about a Ray pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodCondition, PodSpec, PodStatus};
use kube::ResourceExt;
use rayfleet_reasons::{Reason, member::RayClusterReason};
use rayfleet_resources::ray::{annotations::FAULT_TOLERANCE, labels};

use super::is_deleting;

const DISRUPTION_TARGET: &str = "DisruptionTarget";

/// KubeRay sets this variable too, and only in Ray's container.
pub const START_COMMAND: &str = "KUBERAY_GEN_RAY_START_CMD";

fn is_ray(container: &Container) -> bool {
    let mut variables = container.env.iter().flatten();
    variables.any(|variable| variable.name == START_COMMAND)
}

/// Keeps what the agent reads, which is a small part of a pod.
pub fn trim(mut pod: Pod) -> Pod {
    let is_head = is_head(&pod);
    pod.annotations_mut()
        .retain(|name, _| name.starts_with("rayfleet.dev/") || name == FAULT_TOLERANCE);
    pod.spec = pod.spec.map(|spec| {
        // A service mesh may have put its proxy first.
        let index = spec.containers.iter().position(is_ray).unwrap_or(0);
        let ray = spec.containers.into_iter().skip(index).take(1).map(|ray| {
            let mut env = if is_head {
                ray.env.unwrap_or_default()
            } else {
                Vec::new()
            };
            env.retain(|variable| variable.name.starts_with("RAY_AUTH_"));
            env.shrink_to_fit();
            Container {
                name: ray.name,
                env: Some(env),
                ports: ray.ports,
                ..Container::default()
            }
        });
        PodSpec {
            containers: ray.collect(),
            restart_policy: spec.restart_policy,
            ..PodSpec::default()
        }
    });
    let containers = |statuses: Option<Vec<ContainerStatus>>| {
        let trimmed = statuses.into_iter().flatten().map(|status| ContainerStatus {
            name: status.name,
            ready: status.ready,
            restart_count: status.restart_count,
            state: status.state,
            ..ContainerStatus::default()
        });
        Some(trimmed.collect())
    };
    pod.status = pod.status.map(|status| {
        let conditions = status.conditions.into_iter().flatten();
        PodStatus {
            conditions: Some(
                conditions
                    .filter(|it| matches!(&*it.type_, "Ready" | "PodScheduled" | DISRUPTION_TARGET))
                    .collect(),
            ),
            container_statuses: containers(status.container_statuses),
            init_container_statuses: containers(status.init_container_statuses),
            phase: status.phase,
            pod_ip: status.pod_ip,
            reason: status.reason,
            message: status.message,
            ..PodStatus::default()
        }
    });
    pod
}

pub fn label<'a>(pod: &'a Pod, name: &str) -> &'a str {
    pod.labels().get(name).map_or("", String::as_str)
}

pub fn is_head(pod: &Pod) -> bool {
    label(pod, labels::NODE_TYPE) == labels::HEAD
}

pub fn is_worker(pod: &Pod) -> bool {
    label(pod, labels::NODE_TYPE) == labels::WORKER
}

/// The head that counts, should there be more than one.
pub fn head(pods: &[std::sync::Arc<Pod>]) -> Option<&Pod> {
    let heads = pods.iter().map(AsRef::as_ref).filter(|pod| is_head(pod));
    heads.min_by_key(|pod| (is_deleting(*pod), !is_ready(pod), created(pod)))
}

pub fn ip(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.pod_ip.as_deref()
}

pub fn created(pod: &Pod) -> Timestamp {
    pod.creation_timestamp().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// The only one that [`trim`] keeps.
pub fn ray_container(pod: &Pod) -> Option<&Container> {
    pod.spec.as_ref()?.containers.first()
}

pub fn port(pod: &Pod, name: &str) -> Option<u16> {
    let port = ray_container(pod)?
        .ports
        .as_ref()?
        .iter()
        .find(|port| port.name.as_deref() == Some(name))?;
    port.container_port.try_into().ok()
}

pub fn phase(pod: &Pod) -> &str {
    pod.status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .unwrap_or("Pending")
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)
}

pub fn is_running(pod: &Pod) -> bool {
    phase(pod) == "Running" && !is_deleting(pod)
}

pub fn runs_ray(pod: &Pod) -> bool {
    is_running(pod) && ray_status(pod).is_some_and(|ray| ray.state.as_ref().is_some_and(|it| it.running.is_some()))
}

pub fn is_ready(pod: &Pod) -> bool {
    is_running(pod) && condition(pod, "Ready").is_some_and(|condition| condition.status == "True")
}

/// Whether Kubernetes is ending the pod, as in a drain or a preemption. A scale-down does not count.
pub fn is_evicted(pod: &Pod) -> bool {
    condition(pod, DISRUPTION_TARGET).is_some_and(|condition| condition.status == "True")
}

/// Init containers first.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten()
}

pub fn ray_status(pod: &Pod) -> Option<&ContainerStatus> {
    let name = &ray_container(pod)?.name;
    container_statuses(pod).find(|status| status.name == *name)
}

/// `None` while Ray's container does not run.
pub fn ray_running_since(pod: &Pod) -> Option<Timestamp> {
    let running = ray_status(pod)?.state.as_ref()?.running.as_ref()?;
    Some(running.started_at.as_ref()?.0)
}

/// One run of a Ray container: its pod's UID, and how often its container has restarted.
pub type ContainerRun = (Option<String>, i32);

pub fn run(pod: &Pod) -> ContainerRun {
    (pod.uid(), ray_status(pod).map_or(0, |ray| ray.restart_count))
}

/// Whether Ray has ended in the pod, and the kubelet will not start it again.
pub fn is_dead(pod: &Pod) -> bool {
    let ended = ray_status(pod).and_then(|status| status.state.as_ref()?.terminated.as_ref());
    let stays_ended = match pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()) {
        Some("Never") => ended.is_some(),
        Some("OnFailure") => ended.is_some_and(|ended| ended.exit_code == 0),
        _ => false,
    };
    matches!(phase(pod), "Failed" | "Succeeded") || stays_ended
}

/// The most telling reason, and its message, for a pod that is not ready.
pub fn why_not_ready(pod: &Pod) -> (&str, &str) {
    let of_container = container_statuses(pod).find_map(|status| {
        let state = status.state.as_ref()?;
        let waiting = state
            .waiting
            .as_ref()
            .map(|waiting| (&waiting.reason, &waiting.message));
        let failed = state.terminated.as_ref().filter(|ended| ended.exit_code != 0);
        waiting.or(failed.map(|ended| (&ended.reason, &ended.message)))
    });
    let unmet = |kind| condition(pod, kind).filter(|condition| condition.status != "True");
    let of_pod = unmet("PodScheduled")
        .or(unmet("Ready"))
        .map(|condition| (&condition.reason, &condition.message));
    match of_container.or(of_pod) {
        _ if is_deleting(pod) => (RayClusterReason::Terminating.name(), ""),
        Some((Some(reason), message)) => (reason, message.as_deref().unwrap_or_default()),
        _ => (RayClusterReason::Unknown.name(), ""),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ray_is_found_behind_an_injected_container() {
        let env = json!([{"name": START_COMMAND}, {"name": "RAY_AUTH_TOKEN", "value": "a"}]);
        let containers = json!([{"name": "proxy"}, {"name": "ray", "env": env}, {"name": "autoscaler"}]);
        let head = json!({"metadata": {"labels": {labels::NODE_TYPE: "head"}}, "spec": {"containers": containers}});
        let head = trim(serde_json::from_value(head).unwrap());
        assert_eq!(json!(ray_container(&head)), json!({"name": "ray", "env": [env[1]]}));
    }
}
