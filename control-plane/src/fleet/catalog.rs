//! The revisions of one service, and what each comes to in a member.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use rayfleet_planner::{self as planner, Time};
use rayfleet_resources::ray::{Needs, annotations::Annotations};

use crate::store::records::{RevisionRecord, ServiceRecord};

/// Three revisions' worth of a different override for each of 64 members.
const MAX_REMEMBERED: usize = 200;

/// A revision, and the overrides that apply.
type VariantKey = (u32, Vec<usize>);

pub struct Catalog {
    revisions: BTreeMap<u32, Arc<RevisionRecord>>,
    annotations: Annotations,
    remembered: Mutex<HashMap<VariantKey, Result<Arc<Needs>, String>>>,
}

impl Catalog {
    pub fn new(revisions: BTreeMap<u32, RevisionRecord>, annotations: &Annotations) -> Self {
        let revisions = revisions.into_iter().map(|(number, revision)| (number, Arc::new(revision))).collect();
        Self { revisions, annotations: annotations.clone(), remembered: Mutex::default() }
    }

    /// With the revision that `record` holds.
    pub fn with(&self, record: &ServiceRecord, now: Time) -> Self {
        let mut revisions = self.revisions.clone();
        let new = || Arc::new(RevisionRecord { contents: record.spec.revision(), created: now });
        revisions.entry(record.revision).or_insert_with(new);
        Self { revisions, annotations: record.annotations.clone(), remembered: Mutex::default() }
    }

    pub fn revisions(&self) -> &BTreeMap<u32, Arc<RevisionRecord>> {
        &self.revisions
    }

    pub fn remove(&mut self, number: u32) {
        self.revisions.remove(&number);
    }

    /// As JSON, after the overrides.
    pub fn ray_service(&self, number: u32, labels: &BTreeMap<String, String>) -> Option<String> {
        let revision = &self.revisions.get(&number)?.contents;
        match revision.overrides_for(labels) {
            none if none.is_empty() => Some(revision.ray_service.to_string()),
            overrides => Some(revision.variant(&overrides, &self.annotations).ok()?.ray_service.to_string()),
        }
    }
}

impl planner::Catalog for Catalog {
    fn needs(&self, number: u32, labels: &BTreeMap<String, String>) -> Result<Arc<Needs>, String> {
        let revision = &self.revisions.get(&number).ok_or_else(|| format!("revision {number} is not kept"))?.contents;
        let mut remembered = self.remembered.lock();
        if remembered.len() > MAX_REMEMBERED {
            remembered.clear();
        }
        let work_out = |(_, overrides): &VariantKey| {
            let variant = revision.variant(overrides, &self.annotations);
            variant.map(|variant| Arc::new(variant.needs)).map_err(|problems| problems.to_string())
        };
        remembered.entry((number, revision.overrides_for(labels))).or_insert_with_key(work_out).clone()
    }
}
