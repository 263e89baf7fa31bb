//! What the user asked for.

use std::{collections::BTreeMap, sync::Arc};

use rayfleet_resources::{
    fleet::FleetServiceSpec,
    names::{ObjectKey, RevisionNumber},
    ray::Requirements,
};

/// A service's revisions, as its members would run them.
pub trait Catalog {
    /// Fails if the overrides for a member with these labels make the revision invalid.
    fn requirements(
        &self,
        revision: RevisionNumber,
        labels: &BTreeMap<String, String>,
    ) -> Result<Arc<Requirements>, String>;

    /// Whether the revision may have dependencies in some member. If not, no members are searched for to check them.
    fn may_have_dependencies(&self, _revision: RevisionNumber) -> bool {
        true
    }
}

/// What the user asked of one service.
#[derive(Clone, Copy)]
pub struct Desired<'a> {
    pub key: &'a ObjectKey,
    pub spec: &'a FleetServiceSpec,
    /// The newest revision.
    pub revision: RevisionNumber,
    pub deleting: bool,
    /// The rollout goes no further.
    pub paused: bool,
    pub catalog: &'a dyn Catalog,
}
