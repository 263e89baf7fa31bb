//! Which services are to be planned, and what the others wait for, so that an event leads only to those it concerns.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use parking_lot::Mutex;
use rayfleet_planner::{Time, Turn};
use rayfleet_resources::names::ObjectKey;
use tokio::sync::Notify;

use super::{gateways::Gateways, rehearsals::Rehearsals};
use crate::store::Revision;

/// The services whose inputs have changed since they were planned.
#[derive(Default)]
pub struct Stale {
    keys: Mutex<BTreeSet<ObjectKey>>,
    pub added: Notify,
}

impl Stale {
    pub fn extend(&self, keys: impl IntoIterator<Item = ObjectKey>) {
        let mut stale = self.keys.lock();
        stale.extend(keys);
        if !stale.is_empty() {
            self.added.notify_one();
        }
    }
}

/// Stale services in their turns. Among equals, those that a caller waits for come first, and then the oldest.
#[derive(Default)]
pub struct Queue {
    line: BTreeSet<(Turn, u64, ObjectKey)>,
    places: BTreeMap<ObjectKey, (Turn, u64)>,
    arrivals: u64,
}

impl Queue {
    /// One that is queued already keeps its place.
    pub fn push(&mut self, key: ObjectKey, turn: Turn) {
        if !self.contains(&key) {
            self.arrivals += 1;
            self.put(key, turn, self.arrivals);
        }
    }

    pub fn push_ahead(&mut self, key: ObjectKey, turn: Turn) {
        self.put(key, turn, 0);
    }

    fn put(&mut self, key: ObjectKey, turn: Turn, arrival: u64) {
        if let Some((turn, arrival)) = self.places.insert(key.clone(), (turn, arrival)) {
            self.line.remove(&(turn, arrival, key.clone()));
        }
        self.line.insert((turn, arrival, key));
    }

    pub fn pop(&mut self) -> Option<ObjectKey> {
        self.line.pop_first().map(|(.., key)| key).inspect(|key| _ = self.places.remove(key))
    }

    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.places.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }
}

#[derive(Default)]
pub struct Agenda {
    pub stale: Arc<Stale>,
    pub queue: Queue,
    pub waiting_for_members: BTreeSet<ObjectKey>,
    /// With the generation that all gateways have yet to acknowledge.
    pub waiting_for_gateways: BTreeSet<(Revision, ObjectKey)>,
    pub timers: BTreeSet<(Time, ObjectKey)>,
    pub rehearsals: Rehearsals,
    /// A change of the members or their room has come since those that wait for one were last queued.
    has_member_news: bool,
}

impl Agenda {
    /// In who they are, or in whether they take copies.
    pub fn note_change_of_members(&mut self) {
        self.note_change_of_room();
        self.rehearsals.note_change_of_members();
    }

    /// In the room that it has.
    pub fn note_change_in(&mut self, member: &str) {
        self.note_change_of_room();
        self.rehearsals.note_change_in(member);
    }

    pub fn note_change_of_room(&mut self) {
        self.has_member_news = true;
        self.stale.added.notify_one();
    }

    pub fn note_acknowledgements(&mut self, gateways: &Gateways) {
        while self.waiting_for_gateways.first().is_some_and(|(generation, _)| gateways.all_acknowledged(*generation)) {
            self.stale.extend(self.waiting_for_gateways.pop_first().map(|(_, key)| key));
        }
    }

    pub fn fire_timers(&mut self, now: Time) {
        while self.timers.first().is_some_and(|(at, _)| *at <= now) {
            self.stale.extend(self.timers.pop_first().map(|(_, key)| key));
        }
    }

    /// `turn` has nothing for a service that is gone.
    pub fn line_up(&mut self, turn: impl Fn(&ObjectKey) -> Option<Turn>) {
        let mut keys = mem::take(&mut *self.stale.keys.lock());
        if mem::take(&mut self.has_member_news) {
            keys.extend(self.waiting_for_members.iter().cloned());
        }
        for key in keys {
            if let Some(turn) = turn(&key) {
                self.queue.push(key, turn);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn a_higher_priority_overtakes_a_backlog_and_a_caller_overtakes_only_its_equals() {
        let (mut queue, key, turn) = (Queue::default(), |name| ObjectKey::new("ml", name), |it| (Reverse(it), false));
        for (name, priority) in [("c", 0), ("b", 0), ("a", 0), ("c", 0), ("urgent", 1)] {
            queue.push(key(name), turn(priority));
        }
        queue.push_ahead(key("a"), turn(0));
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).map(|key| key.name).collect();
        assert_eq!(order, ["urgent", "a", "c", "b"]);
        assert!(!queue.contains(&key("a")));
    }
}
