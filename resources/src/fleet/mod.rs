//! `FleetService`: one RayService spec, and how to run it across members.

mod period;
mod selector;
mod spec;
mod validate;

use std::collections::BTreeMap;

pub use period::Period;
pub use selector::{Expression, Operator, Selector};
pub use spec::*;

use crate::names::ObjectKey;

pub const API_VERSION: &str = "rayfleet.dev/v1";
pub const KIND: &str = "FleetService";

#[derive(Clone, Debug, PartialEq)]
pub struct FleetService {
    pub key: ObjectKey,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub spec: FleetServiceSpec,
}

impl FleetServiceSpec {
    /// Every host that the service answers to, `NAME.NAMESPACE` first.
    pub fn hosts(&self, key: &ObjectKey) -> Vec<String> {
        let own = format!("{}.{}", key.name, key.namespace);
        let others = self.traffic.hosts.iter().filter(|host| **host != own).cloned();
        [own.clone()].into_iter().chain(others).collect()
    }
}
