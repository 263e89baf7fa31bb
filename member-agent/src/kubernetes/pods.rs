//! Questions about a Ray pod.

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec};
use kube::ResourceExt;
use rayfleet_resources::ray::labels;

use super::is_deleting;

/// A pod's spec is most of its size, and only this much of it is read.
pub fn trim(pod: &mut Pod) {
    pod.spec = pod.spec.take().map(|spec| {
        let ray = spec.containers.into_iter().take(1).map(|ray| Container { name: ray.name, ..Container::default() });
        PodSpec { containers: ray.collect(), restart_policy: spec.restart_policy, ..PodSpec::default() }
    });
}

pub fn label<'a>(pod: &'a Pod, name: &str) -> &'a str {
    pod.labels().get(name).map_or("", String::as_str)
}

pub fn is_head(pod: &Pod) -> bool {
    label(pod, labels::NODE_TYPE) == labels::HEAD
}

pub fn ip(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.pod_ip.as_deref()
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn is_running(pod: &Pod) -> bool {
    phase(pod) == "Running" && !is_deleting(pod)
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    is_running(pod) && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten()
}

/// Ray has ended in it, and the kubelet will not start it again.
pub fn is_dead(pod: &Pod) -> bool {
    let ray_has_ended = pod.spec.as_ref().is_some_and(|spec| {
        let is_ray = |status: &&ContainerStatus| spec.containers.first().is_some_and(|ray| ray.name == status.name);
        spec.restart_policy.as_deref() == Some("Never")
            && container_statuses(pod)
                .find(is_ray)
                .and_then(|status| status.state.as_ref()?.terminated.as_ref())
                .is_some()
    });
    matches!(phase(pod), "Failed" | "Succeeded") || ray_has_ended
}

/// The most telling reason, and its message, for a pod that is not ready.
pub fn why_not_ready(pod: &Pod) -> (&str, &str) {
    let of_container = container_statuses(pod).find_map(|status| {
        let state = status.state.as_ref()?;
        let waiting = state.waiting.as_ref().map(|waiting| (&waiting.reason, &waiting.message));
        let failed = state.terminated.as_ref().filter(|ended| ended.exit_code != 0);
        waiting.or(failed.map(|ended| (&ended.reason, &ended.message)))
    });
    let conditions = || pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let unmet = |kind| conditions().find(|condition| condition.type_ == kind && condition.status != "True");
    let of_pod = unmet("PodScheduled").or(unmet("Ready")).map(|condition| (&condition.reason, &condition.message));
    match of_container.or(of_pod) {
        _ if is_deleting(pod) => ("Terminating", ""),
        Some((Some(reason), message)) => (reason, message.as_deref().unwrap_or_default()),
        _ => ("Unknown", ""),
    }
}
