//! What all services share: the members, and the room in them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rayfleet_resources::{names::ObjectKey, namespaces::NamespacePolicy, ray::Requirements};

use crate::{Desired, Outcome, Plan, Rooms, Time};

const TOGETHER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Its heartbeats arrive.
    Live,
    /// It has not had time to connect yet, so its silence means nothing.
    Awaited,
    /// `since` is its last heartbeat.
    Silent { since: Time },
}

#[derive(Clone, Debug)]
pub struct Member {
    pub labels: BTreeMap<String, String>,
    pub presence: Presence,
    /// It gets no new copy.
    pub is_cordoned: bool,
    /// Its copies move away, too.
    pub is_draining: bool,
    pub namespaces: NamespacePolicy,
}

/// Every member of the fleet, by name. A rehearsal works on a clone, which is why names and members are shared.
#[derive(Clone, Debug, Default)]
pub struct Members {
    /// With its load: the copies that it has, and those that wait for its word.
    by_name: BTreeMap<Arc<str>, (Arc<Member>, usize)>,
    by_load: BTreeSet<(usize, Arc<str>)>,
    /// When each silent member was last heard.
    silences: BTreeSet<(Time, Arc<str>)>,
    live: usize,
}

impl Members {
    pub fn insert(&mut self, name: &str, member: Member) {
        let (load, name) = (self.load(name), Arc::<str>::from(name));
        self.remove(&name);
        if let Presence::Silent { since } = member.presence {
            self.silences.insert((since, name.clone()));
        }
        self.live += usize::from(member.presence == Presence::Live);
        self.by_load.insert((load, name.clone()));
        self.by_name.insert(name, (member.into(), load));
    }

    pub fn remove(&mut self, name: &str) {
        let Some((name, (member, load))) = self.by_name.remove_entry(name) else { return };
        if let Presence::Silent { since } = member.presence {
            self.silences.remove(&(since, name.clone()));
        }
        self.live -= usize::from(member.presence == Presence::Live);
        self.by_load.remove(&(load, name));
    }

    pub fn get(&self, name: &str) -> Option<&Member> {
        self.by_name.get(name).map(|(member, _)| &**member)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.by_name.iter().map(|(name, (member, _))| (&**name, &**member))
    }

    pub(crate) fn load(&self, name: &str) -> usize {
        self.by_name.get(name).map_or(0, |(_, load)| *load)
    }

    pub(crate) fn has_live(&self) -> bool {
        self.live > 0
    }

    pub(crate) fn least_busy_first(&self) -> impl Iterator<Item = &str> {
        self.by_load.iter().map(|(_, name)| &**name)
    }

    fn add_load(&mut self, name: &str, more: isize) {
        let Some((_, load)) = self.by_name.get_mut(name) else { return };
        let new = load.saturating_add_signed(more);
        let entry = self.by_load.take(&(std::mem::replace(load, new), name.into()));
        self.by_load.extend(entry.map(|(_, name)| (new, name)));
    }

    /// Over half went silent together, so the control plane may be the one that is cut off. Members that had been
    /// gone for a while before count neither way.
    pub fn mostly_silent(&self) -> bool {
        let Some((latest, _)) = self.silences.last() else { return false };
        let long_gone = self.silences.iter().take_while(|(since, _)| *since + TOGETHER < *latest).count();
        (self.silences.len() - long_gone) * 2 > self.by_name.len() - long_gone
    }
}

#[derive(Clone, Default)]
pub struct Fleet {
    pub members: Members,
    pub rooms: Rooms,
    /// No copy is placed, changed or deleted.
    pub is_frozen: bool,
    /// The member that the control plane is known to live in.
    pub control_plane_in: Option<String>,
    /// The member that every gateway is known to live in.
    pub gateways_in: Option<String>,
    /// The services that wait for a member's word, with that member and their priority.
    pub queue: BTreeMap<ObjectKey, (String, i32)>,
}

impl Fleet {
    /// Keeps room for what was planned, and a place in the queue for what waits. Returns whether anything changed.
    pub fn take_in(&mut self, desired: Desired<'_>, previous: &Plan, outcome: &Outcome) -> bool {
        let place = outcome.awaited.clone().map(|member| (member, desired.spec.placement.priority));
        let before = self.queue.remove(desired.key);
        self.queue.extend(place.clone().map(|place| (desired.key.clone(), place)));
        before.iter().for_each(|(member, _)| self.members.add_load(member, -1));
        place.iter().for_each(|(member, _)| self.members.add_load(member, 1));
        self.reserve(desired, previous, &outcome.plan) | (before != place)
    }

    pub(crate) fn is_awaited_above(&self, member: &str, priority: i32) -> bool {
        self.queue.values().any(|(awaited, theirs)| awaited == member && *theirs > priority)
    }

    /// Keeps room for a service's planned copies, so that it is not promised twice. Returns whether anything changed.
    pub fn reserve(&mut self, desired: Desired<'_>, previous: &Plan, plan: &Plan) -> bool {
        let mut has_changed = false;
        for name in previous.copies.keys().chain(plan.copies.keys()) {
            let copy = plan.copies.get(name).filter(|copy| !copy.removing).zip(self.members.get(name));
            let needs = copy.and_then(|(copy, member)| desired.catalog.needs(copy.revision, &member.labels).ok());
            has_changed |= self.promise(name, desired.key, needs);
        }
        has_changed
    }

    /// Returns whether anything changed.
    pub(crate) fn promise(&mut self, member: &str, key: &ObjectKey, needs: Option<Arc<Requirements>>) -> bool {
        let before = self.rooms.copies_in(member);
        let has_changed = self.rooms.promise(member, key, needs);
        if has_changed {
            self.members.add_load(member, self.rooms.copies_in(member).cmp(&before) as isize);
        }
        has_changed
    }
}
