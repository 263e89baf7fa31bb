//! What is free in each member, less what has been promised to copies whose pods have no node yet.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use rayfleet_resources::{
    names::ObjectKey,
    ray::{GroupRequirements, Requirements},
    scheduling::{self, Amounts, Node},
};

use crate::Obstacle;

/// What an agent reports of its cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// By name, with those that its node autoscaler would add. With none, its room is unknown and is taken on trust.
    pub nodes: BTreeMap<String, Node>,
    /// How many pods of each group of each copy have a node, and so are no longer in `free`.
    pub bound: BTreeMap<ObjectKey, BTreeMap<String, u64>>,
}

#[derive(Clone, Default)]
pub struct Rooms(BTreeMap<Arc<str>, Arc<Room>>);

#[derive(Clone, Default)]
struct Room {
    inventory: Option<Arc<Inventory>>,
    promises: BTreeMap<ObjectKey, Arc<Requirements>>,
    /// What each node has left once the promises are kept.
    left: OnceLock<Vec<Amounts>>,
}

/// Pods that need nodes.
type Wanted<'a> = Vec<(&'a GroupRequirements, u64)>;

impl Rooms {
    fn change(&mut self, member: &str) -> &mut Room {
        let room = Arc::make_mut(self.0.entry(member.into()).or_default());
        room.left.take();
        room
    }

    pub fn change_inventory(&mut self, member: &str, change: impl FnOnce(&mut Inventory)) {
        change(Arc::make_mut(self.change(member).inventory.get_or_insert_default()));
    }

    pub fn forget(&mut self, member: &str) {
        self.0.remove(member);
    }

    /// Returns whether anything changed.
    pub(crate) fn promise(&mut self, member: &str, key: &ObjectKey, needs: Option<Arc<Requirements>>) -> bool {
        let before = self.0.get(member).and_then(|room| room.promises.get(key));
        let has_changed = before.map(Arc::as_ptr) != needs.as_ref().map(Arc::as_ptr) && before != needs.as_ref();
        match needs {
            Some(needs) if has_changed => drop(self.change(member).promises.insert(key.clone(), needs)),
            None if has_changed => drop(self.change(member).promises.remove(key)),
            _ => {}
        }
        has_changed
    }

    pub(crate) fn copies_in(&self, member: &str) -> usize {
        self.0.get(member).map_or(0, |room| room.promises.len())
    }

    /// What is left in all of a member's nodes together. Nothing if that is not known.
    pub fn free_in(&self, member: &str) -> Option<Amounts> {
        let room = self.0.get(member)?;
        let left = room.left(room.inventory.as_ref().filter(|inventory| !inventory.nodes.is_empty())?);
        let mut total = Amounts::new();
        left.iter().for_each(|free| scheduling::combine(&mut total, free, u64::saturating_add));
        Some(total)
    }

    fn bound(&self, member: &str, key: &ObjectKey, group: &str) -> u64 {
        let inventory = self.0.get(member).and_then(|room| room.inventory.as_ref());
        inventory.and_then(|inventory| inventory.bound.get(key)?.get(group).copied()).unwrap_or(0)
    }

    pub(crate) fn pods_of(&self, member: &str, key: &ObjectKey) -> u64 {
        let inventory = self.0.get(member).and_then(|room| room.inventory.as_ref());
        inventory
            .and_then(|it| it.bound.get(key))
            .into_iter()
            .flatten()
            .fold(0, |sum, (_, pods)| sum.saturating_add(*pods))
    }

    /// What a copy's pods take of their nodes.
    pub fn held_by(&self, member: &str, key: &ObjectKey) -> Amounts {
        let mut total = Amounts::new();
        for group in self.0.get(member).and_then(|room| room.promises.get(key)).iter().flat_map(|needs| &needs.groups) {
            let pods = self.bound(member, key, &group.name);
            let all = group.requests.iter().map(|(name, amount)| (name.clone(), amount.saturating_mul(pods)));
            scheduling::combine(&mut total, &all.collect(), u64::saturating_add);
        }
        total
    }

    /// Pods that it has there already, as a RayService that is to be adopted does, need no more room.
    pub(crate) fn obstacle(&self, member: &str, key: &ObjectKey, needs: &Requirements) -> Option<Obstacle> {
        let missing = |group: &GroupRequirements| group.pods.saturating_sub(self.bound(member, key, &group.name));
        self.lack(member, needs.groups.iter().map(|group| (group, missing(group))).collect())
    }

    /// With as many pods as the autoscaler has given the copy in `model`, up to `limit` in each group.
    pub(crate) fn grown(&self, needs: &Requirements, model: &str, key: &ObjectKey, limit: u64) -> Requirements {
        let mut grown = needs.clone();
        for group in grown.groups.iter_mut().filter(|_| needs.is_autoscaled) {
            group.pods = group.pods.max(self.bound(model, key, &group.name).min(limit));
        }
        grown
    }

    /// For a copy that the autoscaler would have to grow to the size of the one in `model`.
    pub(crate) fn obstacle_to_growth(
        &self,
        member: &str,
        model: &str,
        key: &ObjectKey,
        needs: &Requirements,
    ) -> Option<Obstacle> {
        let is_promised = self.0.get(member).is_some_and(|room| room.promises.contains_key(key));
        let growth = needs.groups.iter().filter(|_| needs.is_autoscaled).map(|group| {
            let has = self.bound(member, key, &group.name).max(if is_promised { group.pods } else { 0 });
            (group, self.bound(model, key, &group.name).max(group.pods).saturating_sub(has))
        });
        self.lack(member, growth.collect()).filter(|obstacle| !obstacle.is_passing())
    }

    fn lack(&self, member: &str, mut wanted: Wanted<'_>) -> Option<Obstacle> {
        let Some((room, inventory)) = self.0.get(member).and_then(|room| Some((room, room.inventory.as_ref()?))) else {
            return Some(Obstacle::RoomUnknown);
        };
        if inventory.nodes.is_empty() {
            return None;
        }
        let mut left = room.left(inventory).clone();
        largest_first(&mut wanted);
        wanted.into_iter().find_map(|(group, pods)| {
            let fitted = pods - pack(inventory, &mut left, group, pods);
            let (name, each) = (&group.name, scheduling::describe(&group.requests));
            let has_node = inventory.nodes.values().any(|node| group.constraints.admit(node, &group.requests));
            (fitted < pods).then(|| match has_node {
                true => Obstacle::NoRoom(format!("{fitted} of the {pods} pods of {name} fit, with {each} each")),
                false => {
                    Obstacle::NoRoom(format!("no node matches the node selector, affinity and tolerations of {name}"))
                }
            })
        })
    }
}

impl Room {
    fn left(&self, inventory: &Inventory) -> &Vec<Amounts> {
        self.left.get_or_init(|| {
            let mut left: Vec<_> = inventory.nodes.values().map(|node| node.free.clone()).collect();
            let mut wanted = Wanted::new();
            for (key, needs) in &self.promises {
                let bound = |group: &GroupRequirements| inventory.bound.get(key)?.get(&group.name).copied();
                wanted.extend(
                    needs.groups.iter().map(|group| (group, group.pods.saturating_sub(bound(group).unwrap_or(0)))),
                );
            }
            largest_first(&mut wanted);
            for (group, pods) in wanted {
                let unfitted = pack(inventory, &mut left, group, pods);
                take_in_pieces(inventory, &mut left, group, unfitted);
            }
            left
        })
    }
}

/// By accelerators, then by the rest.
fn largest_first(wanted: &mut Wanted<'_>) {
    wanted.retain(|(_, pods)| *pods > 0);
    wanted.sort_by_key(|(group, _)| {
        let amount = |name| group.requests.get(name).copied();
        let extended = group.requests.iter().filter(|(name, _)| name.contains('/')).map(|(_, amount)| *amount).max();
        Reverse((extended, amount("cpu"), amount("memory")))
    });
}

/// Puts whole pods on the nodes that they fill best, and returns how many found no place.
fn pack(inventory: &Inventory, left: &mut [Amounts], group: &GroupRequirements, mut pods: u64) -> u64 {
    let mut places = Vec::new();
    for (node, free) in inventory.nodes.values().zip(left) {
        let seats = group.requests.iter().map(|(name, amount)| free.get(name).unwrap_or(&0) / amount.max(&1)).min();
        let seats = seats.unwrap_or(u64::MAX);
        if seats > 0 && group.constraints.admit(node, &group.requests) {
            // A node's accelerators are of no use once other pods have taken its CPU.
            let strands = free
                .iter()
                .any(|(name, amount)| name.contains('/') && *amount > 0 && !group.requests.contains_key(name));
            places.push((strands, seats, free));
        }
    }
    places.sort_by_key(|(strands, seats, _)| (*strands, *seats));
    for (_, seats, free) in places {
        let taken = seats.min(pods);
        pods -= taken;
        for (name, amount) in &group.requests {
            free.entry(name.clone()).and_modify(|free| *free -= amount * taken);
        }
    }
    pods
}

/// Promised pods that this packing has no place for may have one in the scheduler's, so their share is not free.
fn take_in_pieces(inventory: &Inventory, left: &mut [Amounts], group: &GroupRequirements, pods: u64) {
    for (name, amount) in group.requests.iter().filter(|_| pods > 0) {
        let mut owed = amount.saturating_mul(pods);
        let nodes = inventory.nodes.values().zip(left.iter_mut());
        for (_, free) in nodes.filter(|(node, _)| group.constraints.admit(node, &group.requests)) {
            if let Some(free) = free.get_mut(name) {
                let taken = owed.min(*free);
                (*free, owed) = (*free - taken, owed - taken);
            }
        }
    }
}
