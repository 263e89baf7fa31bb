//! Decides which pods to create and which to delete.

use std::{cmp::Reverse, collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::ray::labels;

use super::blueprint::{Blueprint, Group};
use crate::kubernetes::{is_deleting, pods};

/// So that a huge `replicas` is worked off in steps, with status written in between.
const MAX_CREATES_PER_GROUP: usize = 100;

pub enum Change<'a> {
    Create { group: &'a Group<'a>, index: u32 },
    Delete(&'a Pod),
}

impl Change<'_> {
    pub fn failure_reason(&self) -> &'static str {
        match self {
            Self::Create { group, .. } if group.is_head() => "FailedCreateHeadPod",
            Self::Create { .. } => "FailedCreateWorkerPod",
            Self::Delete(pod) if pods::is_head(pod) => "FailedDeleteHeadPod",
            Self::Delete(_) => "FailedDeleteWorkerPod",
        }
    }
}

pub fn changes<'a>(blueprint: &'a Blueprint<'a>, all: &'a [Arc<Pod>]) -> Vec<Change<'a>> {
    let mut unclaimed: Vec<&Pod> = all.iter().map(Arc::as_ref).filter(|pod| !is_deleting(*pod)).collect();
    let mut creations = Vec::new();
    for group in [&blueprint.head].into_iter().chain(&blueprint.workers) {
        let wanted = group.scaling.map_or(1, |scaling| scaling.wanted_replicas() as usize);
        let doomed = group.scaling.map_or(&[][..], |scaling| &scaling.scale_strategy.workers_to_delete);
        let can_stay = |pod: &mut &Pod| {
            pods::label(pod, labels::GROUP) == group.name && !pods::is_dead(pod) && !doomed.contains(&pod.name_any())
        };
        let mut kept: Vec<_> = unclaimed.extract_if(.., can_stay).collect();
        kept.sort_by_key(|pod| {
            (Reverse(pods::is_ready(pod)), Reverse(pods::is_running(pod)), pod.creation_timestamp())
        });
        unclaimed.extend(kept.drain(wanted.min(kept.len())..));

        // The head's Service publishes unready pods too, so a second head must wait until the first is gone.
        if group.is_head() && all.iter().any(|pod| pods::is_head(pod)) {
            continue;
        }
        let taken: HashSet<u32> =
            kept.iter().filter_map(|pod| pods::label(pod, labels::REPLICA_INDEX).parse().ok()).collect();
        let free = (0..).filter(|index| !taken.contains(index));
        creations.extend(
            free.take((wanted - kept.len()).min(MAX_CREATES_PER_GROUP)).map(|index| Change::Create { group, index }),
        );
    }
    unclaimed.into_iter().map(Change::Delete).chain(creations).collect()
}
