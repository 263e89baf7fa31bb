//! What an agent reports of its cluster.

use std::{borrow::Cow, collections::BTreeMap};

use rayfleet_resources::{
    names::ObjectKey,
    ray::{GroupRequirements, Requirements},
    scheduling::{self, Amounts, Node},
};

use super::{Quota, packing::PendingPods};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// By name, with those that a node autoscaler would add. A member without nodes is assumed to fit everything.
    pub nodes: BTreeMap<String, Node>,
    /// How many pods of each group of each copy have a node, and so are no longer in `free`.
    pub bound: BTreeMap<ObjectKey, BTreeMap<String, u64>>,
    /// What each copy's pods take of each node. A list is far smaller than a map of one or two.
    pub held: BTreeMap<ObjectKey, Vec<(String, Amounts)>>,
    /// The devices that each ResourceClaimTemplate asks for.
    pub claim_templates: BTreeMap<ObjectKey, Amounts>,
    /// By namespace.
    pub quotas: BTreeMap<String, Quota>,
}

impl Inventory {
    pub(super) fn bound_pods(&self, key: &ObjectKey, group: &str) -> u64 {
        self.bound
            .get(key)
            .and_then(|groups| groups.get(group))
            .copied()
            .unwrap_or(0)
    }

    /// The group, with the devices of its claims among its requests.
    pub(super) fn with_devices<'a>(&self, key: &ObjectKey, group: &'a GroupRequirements) -> Cow<'a, GroupRequirements> {
        let mut group = Cow::Borrowed(group);
        for name in group.claim_templates.clone() {
            if let Some(devices) = self.claim_templates.get(&ObjectKey::new(&key.namespace, name)) {
                scheduling::combine(&mut group.to_mut().requests, devices, u64::saturating_add);
            }
        }
        group
    }

    /// The pods of a copy that have no node yet.
    pub(super) fn pending_pods<'a>(
        &'a self,
        key: &'a ObjectKey,
        requirements: &'a Requirements,
    ) -> impl Iterator<Item = PendingPods<'a>> {
        requirements.groups.iter().map(|group| PendingPods {
            group: self.with_devices(key, group),
            pods: group.pods.saturating_sub(self.bound_pods(key, &group.name)),
        })
    }

    /// What each node would have free once the copies of `leaving` are gone.
    pub(super) fn free_without(&self, leaving: &[ObjectKey]) -> Vec<Amounts> {
        let mut free: BTreeMap<_, _> = self
            .nodes
            .iter()
            .map(|(name, node)| (name, node.free.clone()))
            .collect();
        for (node, held) in leaving.iter().filter_map(|key| self.held.get(key)).flatten() {
            if let Some(free) = free.get_mut(node) {
                scheduling::combine(free, held, u64::saturating_add);
            }
        }
        free.into_values().collect()
    }
}
