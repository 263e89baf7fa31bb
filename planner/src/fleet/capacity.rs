//! What is free in each member, less what is reserved for copies whose pods have no node yet.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use rayfleet_resources::{
    names::{MemberName, ObjectKey},
    ray::{GroupRequirements, Requirements},
    scheduling::{self, Amounts, Node},
};

use super::packing::{self, PendingPods};
use crate::{Obstacle, reasons::AgentWait};

/// What an agent reports of its cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// By name, with those that a node autoscaler would add. A member without nodes is assumed to fit everything.
    pub nodes: BTreeMap<String, Node>,
    /// How many pods of each group of each copy have a node, and so are no longer in `free`.
    pub bound: BTreeMap<ObjectKey, BTreeMap<String, u64>>,
}

impl Inventory {
    fn bound_pods(&self, key: &ObjectKey, group: &str) -> u64 {
        self.bound
            .get(key)
            .and_then(|groups| groups.get(group))
            .copied()
            .unwrap_or(0)
    }
}

#[derive(Clone, Default)]
pub struct Capacity(BTreeMap<MemberName, Arc<MemberCapacity>>);

#[derive(Clone, Default)]
struct MemberCapacity {
    inventory: Option<Arc<Inventory>>,
    reservations: BTreeMap<ObjectKey, Arc<Requirements>>,
    /// A cache of what each node has left after the reservations.
    unreserved: OnceLock<Vec<Amounts>>,
}

impl MemberCapacity {
    fn unreserved(&self, inventory: &Inventory) -> &[Amounts] {
        self.unreserved.get_or_init(|| {
            let mut pending = Vec::new();
            for (key, requirements) in &self.reservations {
                for group in &requirements.groups {
                    let pods = group.pods.saturating_sub(inventory.bound_pods(key, &group.name));
                    pending.push(PendingPods { group, pods });
                }
            }
            packing::free_after(&inventory.nodes, pending)
        })
    }
}

impl Capacity {
    pub fn update_inventory(&mut self, member: &MemberName, update: impl FnOnce(&mut Inventory)) {
        update(Arc::make_mut(self.member_mut(member).inventory.get_or_insert_default()));
    }

    pub fn remove(&mut self, member: &str) {
        self.0.remove(member);
    }

    /// What is left in all of a member's nodes together. `None` if that is not known.
    pub fn free_in(&self, member: &str) -> Option<Amounts> {
        let capacity = self.0.get(member)?;
        let inventory = capacity
            .inventory
            .as_ref()
            .filter(|inventory| !inventory.nodes.is_empty())?;
        let mut total = Amounts::new();
        for free in capacity.unreserved(inventory) {
            scheduling::combine(&mut total, free, u64::saturating_add);
        }
        Some(total)
    }

    /// What a copy's pods take of their nodes.
    pub fn held_by(&self, member: &str, key: &ObjectKey) -> Amounts {
        let mut total = Amounts::new();
        for group in self
            .reservation(member, key)
            .iter()
            .flat_map(|requirements| &requirements.groups)
        {
            let pods = self.bound_pods(member, key, &group.name);
            let all = group
                .requests
                .iter()
                .map(|(name, amount)| (name.clone(), amount.saturating_mul(pods)));
            scheduling::combine(&mut total, &all.collect(), u64::saturating_add);
        }
        total
    }

    pub(crate) fn reservation(&self, member: &str, key: &ObjectKey) -> Option<&Arc<Requirements>> {
        self.0.get(member)?.reservations.get(key)
    }

    /// `None` releases the reservation.
    pub(crate) fn reserve(&mut self, member: &MemberName, key: &ObjectKey, requirements: Option<Arc<Requirements>>) {
        let reservations = &mut self.member_mut(member).reservations;
        match requirements {
            Some(requirements) => reservations.insert(key.clone(), requirements),
            None => reservations.remove(key),
        };
    }

    /// How many of a copy's pods have a node.
    pub(crate) fn total_bound_pods(&self, member: &str, key: &ObjectKey) -> u64 {
        let groups = self.inventory(member).and_then(|inventory| inventory.bound.get(key));
        groups
            .into_iter()
            .flatten()
            .fold(0, |sum, (_, pods)| sum.saturating_add(*pods))
    }

    /// Why a copy's pods do not fit. Those that already run there, as an adopted RayService's do, need no more.
    pub(crate) fn obstacle(&self, member: &str, key: &ObjectKey, requirements: &Requirements) -> Option<Obstacle> {
        let pending = requirements.groups.iter().map(|group| PendingPods {
            group,
            pods: group.pods.saturating_sub(self.bound_pods(member, key, &group.name)),
        });
        self.obstacle_to(member, pending.collect())
    }

    /// Gives each group of an autoscaled copy as many pods as the copy in `reference` has, up to `limit`.
    pub(crate) fn scaled_like(
        &self,
        requirements: &Requirements,
        reference: &str,
        key: &ObjectKey,
        limit: u64,
    ) -> Requirements {
        let mut scaled = requirements.clone();
        for group in &mut scaled.groups {
            group.pods = group.pods.max(self.bound_pods(reference, key, &group.name).min(limit));
        }
        scaled
    }

    /// Why Ray's autoscaler could not grow an autoscaled copy to the size of the one in `reference`.
    pub(crate) fn obstacle_to_growth(
        &self,
        member: &str,
        reference: &str,
        key: &ObjectKey,
        requirements: &Requirements,
    ) -> Option<Obstacle> {
        let is_reserved = self.reservation(member, key).is_some();
        let growth = |group: &GroupRequirements| {
            let reserved = if is_reserved { group.pods } else { 0 };
            let present = self.bound_pods(member, key, &group.name).max(reserved);
            self.bound_pods(reference, key, &group.name)
                .max(group.pods)
                .saturating_sub(present)
        };
        let pending = requirements.groups.iter().map(|group| PendingPods {
            group,
            pods: growth(group),
        });
        self.obstacle_to(member, pending.collect())
            .filter(|obstacle| !obstacle.is_transient())
    }

    fn obstacle_to(&self, member: &str, pending: Vec<PendingPods<'_>>) -> Option<Obstacle> {
        let Some(
            capacity @ MemberCapacity {
                inventory: Some(inventory),
                ..
            },
        ) = self.0.get(member).map(Arc::as_ref)
        else {
            return Some(Obstacle::waiting(AgentWait::Inventory));
        };
        if inventory.nodes.is_empty() {
            return None;
        }
        let shortage = packing::shortage(&inventory.nodes, capacity.unreserved(inventory), pending)?;
        Some(Obstacle::NoRoom { shortage })
    }

    fn inventory(&self, member: &str) -> Option<&Inventory> {
        self.0.get(member)?.inventory.as_deref()
    }

    fn bound_pods(&self, member: &str, key: &ObjectKey, group: &str) -> u64 {
        self.inventory(member)
            .map_or(0, |inventory| inventory.bound_pods(key, group))
    }

    fn member_mut(&mut self, member: &MemberName) -> &mut MemberCapacity {
        let capacity = Arc::make_mut(self.0.entry(member.clone()).or_default());
        capacity.unreserved.take();
        capacity
    }
}
