//! `FleetService`: one RayService spec, and how to run it across members.

mod companion;
mod definition;
mod drill;
mod json_text;
mod open_ai;
mod period;
mod revision;
mod selector;
mod spec;
mod validate;

use std::collections::{BTreeMap, BTreeSet};

pub use companion::{Companion, CompanionId, CompanionKind};
pub(crate) use companion::{EXPOSED, is_exposed_service};
pub use definition::definition;
pub use drill::{DrillSchedule, Window};
pub use json_text::JsonText;
pub use open_ai::{OpenAi, OpenAiApi};
pub use period::Period;
pub use revision::{Override, Revision};
pub use selector::Selector;
pub use spec::*;

use crate::{
    manifest::references,
    names::ObjectKey,
    ray::{
        annotations::{Annotations, NEEDS_KEY},
        healing,
    },
};

pub const API_VERSION: &str = "rayfleet.dev/v1";
pub const KIND: &str = "FleetService";
/// The API returns a spec as a protobuf `Struct`, in which each level takes up to three of the hundred that clients decode.
pub const MAX_SPEC_DEPTH: usize = 30;
/// The annotation that holds the request body of a service that was created through KubeRay's API server routes. Those
/// routes return it when the service is read.
pub const API_SERVER_BODY: &str = "rayfleet.dev/api-server-body";

#[derive(Clone, Debug, PartialEq)]
pub struct FleetService {
    pub key: ObjectKey,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub spec: FleetServiceSpec,
}

impl FleetServiceSpec {
    /// The annotations of a copy: the service's `own`, and the settings that differ from the agent's defaults.
    pub fn copy_annotations(&self, own: &Annotations) -> Annotations {
        let settings = |health: &Health, traffic: &Traffic| {
            [
                (healing::PERIOD, health.period.to_string()),
                (healing::FAILURE_THRESHOLD, health.failure_threshold.to_string()),
                (healing::STARTUP_DEADLINE, health.startup_deadline.to_string()),
                (healing::ROTATE_AFTER, health.rotate_after.to_string()),
                (healing::DRAIN, traffic.drain.to_string()),
            ]
        };
        let defaults = settings(&Health::default(), &Traffic::default());
        let changed = settings(&self.health, &self.traffic)
            .into_iter()
            .filter(|setting| !defaults.contains(setting))
            .chain(
                self.health
                    .probe
                    .as_ref()
                    .map(|probe| (healing::PROBE, probe.to_json())),
            );
        let needs_key = (self.traffic.access == Access::Key).then(|| (NEEDS_KEY, "true".to_owned()));
        let changed = changed.chain(needs_key);
        let own = own.clone().into_iter().filter(|(name, _)| name != API_SERVER_BODY);
        own.chain(changed.map(|(name, value)| (name.to_owned(), value)))
            .collect()
    }

    /// The ConfigMaps that `rayService` or an override's patch refers to.
    pub fn named_config_maps(&self) -> BTreeSet<String> {
        let patches = self.overrides.iter().flat_map(|entry| &entry.patch);
        patches
            .chain([&self.ray_service])
            .flat_map(|text| references::config_maps(&text.tree()))
            .collect()
    }

    /// Every host that the service answers to, `NAME.NAMESPACE` first.
    pub fn hosts(&self, key: &ObjectKey) -> Vec<String> {
        let own = key.host();
        let others = self.traffic.hosts.iter().filter(|host| **host != own).cloned();
        [own.clone()].into_iter().chain(others).collect()
    }
}
