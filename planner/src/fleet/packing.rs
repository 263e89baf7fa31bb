//! Fits pods onto one member's nodes. Each slice of `Amounts` here has what is free on each node, in their order.

use std::{cmp::Reverse, collections::BTreeMap};

use rayfleet_resources::{
    ray::GroupRequirements,
    scheduling::{self, Amounts, Node},
};

use crate::reasons::Shortage;

type Nodes = BTreeMap<String, Node>;

/// Pods of one group that need nodes.
pub(super) struct PendingPods<'a> {
    pub group: &'a GroupRequirements,
    pub pods: u64,
}

/// What each node has left once the pending pods have their share.
pub(super) fn free_after(nodes: &Nodes, pending: Vec<PendingPods<'_>>) -> Vec<Amounts> {
    let mut free: Vec<_> = nodes.values().map(|node| node.free.clone()).collect();
    for PendingPods { group, pods } in largest_first(pending) {
        let unplaced = pack(nodes, &mut free, group, pods);
        if unplaced > 0 {
            subtract_across_nodes(nodes, &mut free, group, unplaced);
        }
    }
    free
}

/// Why the pending pods do not fit. `None` if they do.
pub(super) fn shortage(nodes: &Nodes, free: &[Amounts], pending: Vec<PendingPods<'_>>) -> Option<Shortage> {
    let mut free = free.to_vec();
    for PendingPods { group, pods } in largest_first(pending) {
        let unplaced = pack(nodes, &mut free, group, pods);
        if unplaced == 0 {
            continue;
        }
        if !nodes
            .values()
            .any(|node| group.constraints.admit(node, &group.requests))
        {
            return Some(Shortage::NoMatchingNode {
                group: group.name.clone(),
            });
        }
        let requests = scheduling::describe(&group.requests);
        return Some(Shortage::TooFewFit {
            group: group.name.clone(),
            fitting: pods - unplaced,
            pods,
            requests,
        });
    }
    None
}

/// Extended resources, such as `nvidia.com/gpu`, have a slash in their name.
fn is_accelerator(resource: &str) -> bool {
    resource.contains('/')
}

/// Sorts by accelerators, then by CPU, then by memory.
fn largest_first(mut pending: Vec<PendingPods<'_>>) -> Vec<PendingPods<'_>> {
    pending.retain(|pending| pending.pods > 0);
    pending.sort_by_key(|pending| {
        let requests = &pending.group.requests;
        let accelerators = requests
            .iter()
            .filter(|(name, _)| is_accelerator(name))
            .map(|(_, amount)| amount)
            .max();
        Reverse((accelerators, requests.get("cpu"), requests.get("memory")))
    });
    pending
}

/// Lower is better, and the first field that differs decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NodeRank {
    /// A node's accelerators are of no use once other pods have taken its CPU.
    strands_accelerators: bool,
    pods_that_fit: u64,
}

/// Puts whole pods on the nodes that they fill best, and returns how many found no node.
fn pack(nodes: &Nodes, free: &mut [Amounts], group: &GroupRequirements, mut pods: u64) -> u64 {
    let mut candidates = Vec::new();
    for (node, free) in nodes.values().zip(free) {
        let fitting = group
            .requests
            .iter()
            .map(|(name, amount)| free.get(name).unwrap_or(&0) / amount.max(&1));
        let pods_that_fit = fitting.min().unwrap_or(u64::MAX);
        if pods_that_fit > 0 && group.constraints.admit(node, &group.requests) {
            let strands_accelerators = free
                .iter()
                .any(|(name, amount)| is_accelerator(name) && *amount > 0 && !group.requests.contains_key(name));
            candidates.push((
                NodeRank {
                    strands_accelerators,
                    pods_that_fit,
                },
                free,
            ));
        }
    }
    candidates.sort_by_key(|(rank, _)| *rank);
    for (rank, free) in candidates {
        let taken = rank.pods_that_fit.min(pods);
        pods -= taken;
        for (name, amount) in &group.requests {
            if let Some(free) = free.get_mut(name) {
                *free -= amount * taken;
            }
        }
    }
    pods
}

/// Kubernetes may find nodes for reserved pods that this packing does not, so their share is not free either.
fn subtract_across_nodes(nodes: &Nodes, free: &mut [Amounts], group: &GroupRequirements, pods: u64) {
    for (name, amount) in &group.requests {
        let mut remaining = amount.saturating_mul(pods);
        for (node, free) in nodes.values().zip(free.iter_mut()) {
            if group.constraints.admit(node, &group.requests)
                && let Some(free) = free.get_mut(name)
            {
                let taken = remaining.min(*free);
                *free -= taken;
                remaining -= taken;
            }
        }
    }
}
