//! Which fleet this cluster is in, and which of its objects and namespaces are that fleet's.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, ensure};
use kube::ResourceExt;
use rayfleet_resources::{fleet::CompanionKind, names::ObjectKey, namespaces::NamespacePolicy, ray::RayService};

use crate::kubernetes::{Caches, FLEET_LABEL};

pub fn belongs_to(object: &impl ResourceExt, fleet_id: &str) -> bool {
    object.labels().get(FLEET_LABEL).is_some_and(|fleet| fleet == fleet_id)
}

pub struct Membership {
    pub caches: Arc<Caches>,
    pub fleet_id: String,
    /// The member's name.
    pub name: String,
    pub namespaces: NamespacePolicy,
    pub accepted_kinds: BTreeSet<CompanionKind>,
}

impl Membership {
    pub fn is_ours(&self, object: &impl ResourceExt) -> bool {
        belongs_to(object, &self.fleet_id)
    }

    pub fn copy(&self, key: &ObjectKey) -> Option<Arc<RayService>> {
        self.caches
            .ray_services
            .get(key)
            .filter(|service| self.is_ours(&**service))
    }

    pub fn copies(&self) -> impl Iterator<Item = Arc<RayService>> {
        self.caches
            .ray_services
            .all()
            .into_iter()
            .filter(|service| self.is_ours(&**service))
    }

    pub fn require_namespace(&self, namespace: &str) -> Result<()> {
        ensure!(
            self.namespaces.allows(namespace),
            "this member does not let the fleet use the namespace {namespace}"
        );
        Ok(())
    }
}
