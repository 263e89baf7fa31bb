//! Where requests should go, and the sinks that put that into force. Like the core, it does no I/O.
//!
//! The [`TrafficPlan`] holds each service's route, with the generation at which it last changed. A sink says when a
//! generation is in force, which is what a drain waits for. The [`Gateways`] are the sinks, also for DNS
//! and the Gateway API, to which a gateway publishes.

mod gateways;
mod routes;

use std::sync::Arc;

pub use gateways::Gateways;
use rayfleet_proto::Route;
use rayfleet_resources::names::ObjectKey;
pub use routes::{default_route, open_ai, planned_route};
use rpds::RedBlackTreeMapSync;

use crate::store::Generation;

/// A value, with the trace context of the decision that made it. A later decision for the same value is no change.
#[derive(Clone)]
pub struct Traced<T> {
    pub value: T,
    pub traceparent: String,
}

impl<T: PartialEq> PartialEq for Traced<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

#[derive(Clone, Default)]
pub struct TrafficPlan(RedBlackTreeMapSync<ObjectKey, (Arc<Traced<Route>>, Generation)>);

impl TrafficPlan {
    /// `None` removes the route. Returns whether anything changed.
    pub fn set(&mut self, key: &ObjectKey, route: Option<Arc<Traced<Route>>>, generation: Generation) -> bool {
        if self.0.get(key).map(|(current, _)| current) == route.as_ref() {
            return false;
        }
        match route {
            Some(route) => self.0.insert_mut(key.clone(), (route, generation)),
            None => drop(self.0.remove_mut(key)),
        }
        true
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&Traced<Route>> {
        self.0.get(key).map(|(route, _)| route.as_ref())
    }

    /// The generation of the latest change of a route that still exists.
    pub fn newest_generation(&self) -> Generation {
        self.0.values().map(|(_, generation)| *generation).max().unwrap_or(0)
    }

    /// A sink that has this generation in force routes the service as planned. `None` if it has no route yet.
    pub fn generation_of(&self, key: &ObjectKey) -> Option<Generation> {
        self.0.get(key).map(|(_, generation)| *generation)
    }
}
