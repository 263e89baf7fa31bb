//! Notices replicas that Ray wants and cannot place. Ray itself waits for a node without any limit.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::state::ServeState;
use crate::kubernetes::{elapsed, is_deleting, pod_failure, pods};

/// Ray's autoscaler asks for a worker within this time, and a worker that has started registers within it.
const REACTION_TIME: Duration = Duration::from_secs(30);

/// A replica that has no Ray node yet.
#[derive(Clone, Debug, PartialEq)]
pub struct UnplacedReplica {
    deployment: String,
    since: Timestamp,
    /// Its deployment has scaled to zero, and requests are waiting for it.
    is_first: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub message: String,
    /// A deployment that had scaled to zero cannot get any replica.
    pub is_total: bool,
}

impl UnplacedReplica {
    /// The one that matters most: a first replica, or else the oldest.
    pub fn of(state: &ServeState) -> Option<Self> {
        let mut unplaced = Vec::new();
        for (_, application) in state.live_applications() {
            for (name, deployment) in &application.deployments {
                let replicas = deployment.replicas.iter();
                let waiting = replicas.filter(|replica| replica.is_starting() && replica.node_ip.is_none());
                let since = waiting.map(|replica| replica.start_time_s as i64).min();
                if let Some(Ok(since)) = since.map(Timestamp::from_second) {
                    let has_none = deployment.replicas.iter().all(|replica| replica.node_ip.is_none());
                    unplaced.push(Self {
                        deployment: name.clone(),
                        since,
                        is_first: has_none && application.can_answer(),
                    });
                }
            }
        }
        unplaced.into_iter().min_by_key(|it| (!it.is_first, it.since))
    }

    /// `None` while a worker for it may still be on its way.
    pub fn shortage(&self, all: &[Arc<Pod>], unschedulable: Option<&str>, now: Timestamp) -> Option<Shortage> {
        let mut workers = all.iter().filter(|pod| pods::is_worker(pod) && !is_deleting(&***pod));
        if workers.any(|pod| is_on_its_way(pod, now)) {
            return None;
        }
        let cause = match unschedulable {
            Some(cause) => cause,
            None if elapsed(self.since, now) > REACTION_TIME => "no Ray node has room, and none is starting",
            None => return None,
        };
        let which = if self.is_first { "its first" } else { "another" };
        Some(Shortage {
            message: format!("deployment {} cannot get {which} replica: {cause}", self.deployment),
            is_total: self.is_first,
        })
    }
}

fn is_on_its_way(worker: &Pod, now: Timestamp) -> bool {
    let is_new = pods::ray_running_since(worker).is_none_or(|since| elapsed(since, now) < REACTION_TIME);
    is_new && !pods::is_ready(worker) && pod_failure::of(worker, now).is_none()
}
