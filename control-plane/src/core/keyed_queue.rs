//! A priority queue that holds each service at most once.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_resources::names::ObjectKey;

/// The service with the lowest `P` comes out first.
pub struct KeyedQueue<P> {
    order: BTreeSet<(P, ObjectKey)>,
    places: BTreeMap<ObjectKey, P>,
}

impl<P> Default for KeyedQueue<P> {
    fn default() -> Self {
        Self {
            order: BTreeSet::new(),
            places: BTreeMap::new(),
        }
    }
}

impl<P: Ord + Copy> KeyedQueue<P> {
    /// Adds or moves a service. `None` removes it.
    pub fn set(&mut self, key: &ObjectKey, place: Option<P>) {
        if let Some((key, old)) = self.places.remove_entry(key) {
            self.order.remove(&(old, key));
        }
        if let Some(place) = place {
            self.places.insert(key.clone(), place);
            self.order.insert((place, key.clone()));
        }
    }

    pub fn pop(&mut self) -> Option<ObjectKey> {
        let (_, key) = self.order.pop_first()?;
        self.places.remove(&key);
        Some(key)
    }

    /// Takes out the services at the front for as long as `is_due` holds of them.
    pub fn pop_due(&mut self, is_due: impl Fn(P) -> bool) -> Vec<ObjectKey> {
        let mut due = Vec::new();
        while self.first().is_some_and(&is_due) {
            due.extend(self.pop());
        }
        due
    }

    pub fn first(&self) -> Option<P> {
        self.order.first().map(|(place, _)| *place)
    }

    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.places.contains_key(key)
    }
}
