//! What is wrong with a pod, in words that stay the same while the kubelet goes round its retries.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;

use super::{elapsed, is_deleting, pods};

/// On a pod that replaces one which died young: how many have, in a row.
pub const EARLY_DEATHS: &str = "rayfleet.dev/early-deaths";
/// Something that has crashed again and again is crash-looping until it is ready, or has run for this long.
const PROBATION: Duration = Duration::from_secs(60);
const CRASHES_IN_A_LOOP: u32 = 2;

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ImagePull,
    /// The kubelet cannot make the container, as when a Secret that it names is missing.
    BadContainer,
    CrashLoop,
    Unschedulable,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub kind: Kind,
    pub message: String,
}

impl Kind {
    pub fn reason(self) -> &'static str {
        match self {
            Self::ImagePull => "ImagePullBackOff",
            Self::BadContainer => "CreateContainerError",
            Self::CrashLoop => "CrashLoopBackOff",
            Self::Unschedulable => "Unschedulable",
        }
    }
}

pub fn early_deaths(pod: &Pod) -> u32 {
    pod.annotations().get(EARLY_DEATHS).and_then(|count| count.parse().ok()).unwrap_or(0)
}

fn of_container(status: &ContainerStatus, now: Timestamp) -> Option<(Kind, String)> {
    let (name, state) = (&status.name, status.state.as_ref().filter(|_| !status.ready)?);
    let waiting = state.waiting.as_ref();
    let detail = waiting.and_then(|waiting| waiting.message.as_deref()).unwrap_or_default();
    let has_just_crashed = state.terminated.is_some()
        || (state.running.as_ref().and_then(|running| running.started_at.as_ref()))
            .is_some_and(|started| elapsed(started.0, now) < PROBATION);
    let crash_loop = || (Kind::CrashLoop, format!("its container {name} keeps crashing"));
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull") => {
            // A back-off's message is the failure's, with a lead-in.
            let cause = detail.rsplit("ErrImagePull: ").next().unwrap_or(detail);
            Some((Kind::ImagePull, format!("its container {name} cannot pull its image: {cause}")))
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => {
            Some((Kind::BadContainer, format!("its container {name} cannot be made: {detail}")))
        }
        Some("CrashLoopBackOff" | "RunContainerError") => Some(crash_loop()),
        _ => (status.restart_count.unsigned_abs() >= CRASHES_IN_A_LOOP && has_just_crashed).then(crash_loop),
    }
}

pub fn of(pod: &Pod, now: Timestamp) -> Option<Trouble> {
    if is_deleting(pod) || pods::is_ready(pod) {
        return None;
    }
    // Under `restartPolicy: Never` the loop is one of pods, not of containers.
    let deaths = early_deaths(pod).saturating_add(pods::is_dead(pod).into());
    let keeps_dying = deaths >= CRASHES_IN_A_LOOP && elapsed(pods::created(pod), now) < PROBATION;
    let unscheduled = pods::condition(pod, "PodScheduled").filter(|it| it.reason.as_deref() == Some("Unschedulable"));
    let (kind, what) = (pods::container_statuses(pod).find_map(|status| of_container(status, now)))
        .or_else(|| {
            let cause = unscheduled?.message.as_deref().unwrap_or_default();
            Some((Kind::Unschedulable, format!("it cannot be scheduled: {cause}")))
        })
        .or_else(|| {
            let cause = pod.status.as_ref().and_then(|status| status.message.as_deref());
            let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            keeps_dying.then(|| (Kind::CrashLoop, format!("the pods of its group keep dying{cause}")))
        })?;
    Some(Trouble { kind, message: format!("{}: pod {}: {what}", kind.reason(), pod.name_any()) })
}

/// The head's, since the others may follow from it, or else the worst.
pub fn worst(all: &[Arc<Pod>], now: Timestamp) -> Option<Trouble> {
    let troubles = all.iter().filter_map(|pod| Some((!pods::is_head(pod), of(pod, now)?)));
    troubles.min_by_key(|(is_worker, trouble)| (*is_worker, trouble.kind)).map(|(_, trouble)| trouble)
}
