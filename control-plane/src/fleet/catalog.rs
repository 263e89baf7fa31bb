//! The revisions of one service, and what each comes to in a member.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use rayfleet_planner::{self as planner, Time};
use rayfleet_resources::{
    fleet::JsonText,
    ray::{Requirements, annotations::Annotations},
};

use crate::store::records::{RevisionRecord, ServiceRecord};

/// Three revisions' worth of a different override for each of 64 members.
const MAX_REMEMBERED: usize = 200;

/// A revision, and the overrides that apply.
type VariantKey = (u32, Vec<usize>);

type Worked = (JsonText, Arc<Requirements>);

pub struct Catalog {
    revisions: BTreeMap<u32, Arc<RevisionRecord>>,
    annotations: Annotations,
    remembered: Mutex<HashMap<VariantKey, Result<Worked, String>>>,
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
        let remembered =
            if self.annotations == record.annotations { self.remembered.lock().clone() } else { HashMap::new() };
        Self { revisions, annotations: record.annotations.clone(), remembered: remembered.into() }
    }

    pub fn revisions(&self) -> &BTreeMap<u32, Arc<RevisionRecord>> {
        &self.revisions
    }

    pub fn remove(&mut self, number: u32) {
        self.revisions.remove(&number);
    }

    /// After the overrides.
    pub fn ray_service(&self, number: u32, labels: &BTreeMap<String, String>) -> Option<JsonText> {
        let revision = &self.revisions.get(&number)?.contents;
        match revision.overrides_for(labels)[..] {
            [] => Some(revision.ray_service.clone()),
            _ => self.variant(number, labels).ok().map(|(ray_service, _)| ray_service),
        }
    }

    pub fn forget_variants(&mut self, is_in_use: impl Fn(u32) -> bool) {
        self.remembered.get_mut().retain(|(number, _), _| is_in_use(*number));
    }

    fn variant(&self, number: u32, labels: &BTreeMap<String, String>) -> Result<Worked, String> {
        let revision = &self.revisions.get(&number).ok_or_else(|| format!("revision {number} is not kept"))?.contents;
        let mut remembered = self.remembered.lock();
        if remembered.len() > MAX_REMEMBERED {
            remembered.clear();
        }
        let work_out = |(_, overrides): &VariantKey| {
            let variant = revision.variant(overrides, &self.annotations).map_err(|problems| problems.to_string())?;
            Ok((variant.ray_service, Arc::new(variant.needs)))
        };
        remembered.entry((number, revision.overrides_for(labels))).or_insert_with_key(work_out).clone()
    }
}

impl planner::Catalog for Catalog {
    fn needs(&self, number: u32, labels: &BTreeMap<String, String>) -> Result<Arc<Requirements>, String> {
        self.variant(number, labels).map(|(_, needs)| needs)
    }

    fn may_name_objects(&self, number: u32) -> bool {
        self.revisions.get(&number).is_some_and(|revision| !revision.contents.overrides.is_empty())
            || self.needs(number, &BTreeMap::new()).is_ok_and(|needs| !needs.dependencies.is_empty())
    }
}
