//! What is wrong with a pod, in words that stay the same while the kubelet goes round its retries.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use rayfleet_reasons::{Reason, member::PodFailureReason};
use rayfleet_resources::ray::labels;

use super::{elapsed, is_deleting, pods};

/// An annotation of a pod that replaces one which died early: how many have done so in a row.
pub const EARLY_DEATHS: &str = "rayfleet.dev/early-deaths";
/// A container that has crashed repeatedly is crash-looping until it is ready, or has run for this long.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// A sidecar with no probe is ready as soon as it starts, so its readiness counts only once it has lasted this long.
const SIDECAR_STABLE_AFTER: Duration = Duration::from_secs(10);
const CRASHES_IN_A_LOOP: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct PodFailure {
    pub reason: PodFailureReason,
    pub message: String,
}

pub fn early_deaths(pod: &Pod) -> u32 {
    pod.annotations()
        .get(EARLY_DEATHS)
        .and_then(|count| count.parse().ok())
        .unwrap_or(0)
}

/// A worker of a RayService is ready only while it runs a Serve proxy, which one that holds a model's shards never does.
pub fn has_working_ray(pod: &Pod, now: Timestamp) -> bool {
    let awaits_proxy = pods::is_worker(pod) && pods::label(pod, labels::SERVE) == "true";
    let is_stable = pods::ray_running_since(pod).is_some_and(|since| elapsed(since, now) >= STABLE_AFTER);
    pods::ray_status(pod).is_some_and(|ray| ray.ready) || (awaits_proxy && is_stable)
}

fn of_container(status: &ContainerStatus, is_ray: bool, now: Timestamp) -> Option<(PodFailureReason, String)> {
    if is_ray && status.ready {
        return None;
    }
    let name = &status.name;
    let state = status.state.as_ref()?;
    let waiting = state.waiting.as_ref();
    let detail = waiting
        .and_then(|waiting| waiting.message.as_deref())
        .unwrap_or_default();
    let stable_after = if status.ready {
        SIDECAR_STABLE_AFTER
    } else {
        STABLE_AFTER
    };
    // An init container that has done its work is both terminated and ready.
    let has_just_crashed = (state.terminated.is_some() && !status.ready)
        || (state.running.as_ref().and_then(|running| running.started_at.as_ref()))
            .is_some_and(|started| elapsed(started.0, now) < stable_after);
    let crash_loop = || {
        (
            PodFailureReason::CrashLoopBackOff,
            format!("its container {name} keeps crashing"),
        )
    };
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull") => {
            // A back-off's message is the failure's, with a lead-in.
            let cause = detail.rsplit("ErrImagePull: ").next().unwrap_or(detail);
            Some((
                PodFailureReason::ImagePullBackOff,
                format!("its container {name} cannot pull its image: {cause}"),
            ))
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => Some((
            PodFailureReason::CreateContainerError,
            format!("its container {name} cannot be made: {detail}"),
        )),
        Some("CrashLoopBackOff" | "RunContainerError") => Some(crash_loop()),
        _ => (status.restart_count.unsigned_abs() >= CRASHES_IN_A_LOOP && has_just_crashed).then(crash_loop),
    }
}

pub fn of(pod: &Pod, now: Timestamp) -> Option<PodFailure> {
    if is_deleting(pod) {
        return None;
    }
    // Under `restartPolicy: Never` the loop is one of pods, not of containers.
    let deaths = early_deaths(pod).saturating_add(pods::is_dead(pod).into());
    let keeps_dying =
        deaths >= CRASHES_IN_A_LOOP && !pods::is_ready(pod) && elapsed(pods::created(pod), now) < STABLE_AFTER;
    // Kueue holds a pod at a gate until its queue has room.
    let unscheduled = pods::condition(pod, "PodScheduled")
        .filter(|it| matches!(it.reason.as_deref(), Some("Unschedulable" | "SchedulingGated")));
    let is_ray = |status: &ContainerStatus| pods::ray_container(pod).is_some_and(|ray| ray.name == status.name);
    let (reason, what) = (pods::container_statuses(pod).find_map(|status| of_container(status, is_ray(status), now)))
        .or_else(|| {
            let cause = unscheduled?.message.as_deref().unwrap_or_default();
            Some((
                PodFailureReason::Unschedulable,
                format!("it cannot be scheduled: {cause}"),
            ))
        })
        .or_else(|| {
            let cause = pod.status.as_ref().and_then(|status| status.message.as_deref());
            let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            keeps_dying.then(|| {
                (
                    PodFailureReason::CrashLoopBackOff,
                    format!("the pods of its group keep dying{cause}"),
                )
            })
        })?;
    Some(PodFailure {
        reason,
        message: format!("{}: pod {}: {what}", reason.name(), pod.name_any()),
    })
}

/// The head's, since the others may follow from it, or else the worst.
pub fn worst(all: &[Arc<Pod>], now: Timestamp) -> Option<PodFailure> {
    let failures = all.iter().filter_map(|pod| Some((!pods::is_head(pod), of(pod, now)?)));
    failures
        .min_by_key(|(is_worker, failure)| (*is_worker, failure.reason))
        .map(|(_, failure)| failure)
}

/// Why one of the pods cannot be scheduled. `None` if there is no such pod.
pub fn unschedulable(all: &[Arc<Pod>], now: Timestamp) -> Option<String> {
    let mut failures = all.iter().filter_map(|pod| of(pod, now));
    Some(
        failures
            .find(|failure| failure.reason == PodFailureReason::Unschedulable)?
            .message,
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::samples::{at, pod};

    /// The failure of a pod whose Ray is ready, after many crashes of its own.
    fn beside_ray(restarts: i32, is_ready: bool, state: &Value, now: Timestamp) -> Option<PodFailureReason> {
        let mut pod = Pod::clone(&pod("cpu-0", "ready"));
        let other = json!({"name": "other", "restartCount": restarts, "ready": is_ready, "state": state});
        let statuses = pod.status.as_mut().unwrap().container_statuses.as_mut().unwrap();
        statuses[0].restart_count = 5;
        statuses.push(serde_json::from_value(other).unwrap());
        of(&pod, now).map(|failure| failure.reason)
    }

    #[test]
    fn a_sidecar_stays_in_its_crash_loop_through_the_moments_in_which_it_is_ready() {
        let running = json!({"running": {"startedAt": at(0)}});
        let ended = json!({"terminated": {"exitCode": 0}});
        for (restarts, is_ready, state, second, is_looping) in [
            (1, true, &running, 1, false),
            (1, false, &json!({"waiting": {"reason": "CrashLoopBackOff"}}), 1, true),
            (2, true, &running, 1, true),
            (2, false, &ended, 1, true),
            (2, true, &running, 11, false),
            (2, false, &running, 11, true),
            (2, true, &ended, 1, false),
        ] {
            let found = beside_ray(restarts, is_ready, state, at(second));
            assert_eq!(
                found,
                is_looping.then_some(PodFailureReason::CrashLoopBackOff),
                "{restarts} {is_ready} {state} at {second}"
            );
        }
    }
}
