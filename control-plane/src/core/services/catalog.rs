//! The revisions of one service, and what each comes to in a member.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use rayfleet_planner::{self as planner, Time};
use rayfleet_resources::{
    fleet::JsonText,
    names::RevisionNumber,
    ray::{Requirements, annotations::Annotations},
};
use serde_json::json;

use crate::store::records::{RevisionRecord, ServiceRecord};

/// Three revisions' worth of a different override for each of 64 members.
const MAX_CACHED_VARIANTS: usize = 200;
const RESTARTED_IN: &str = "rayfleet.dev/restarted-in";

/// A revision, and the indices of the overrides that apply.
type VariantKey = (RevisionNumber, Vec<usize>);

/// A revision after its overrides.
#[derive(Clone)]
struct Variant {
    ray_service: JsonText,
    requirements: Arc<Requirements>,
}

/// A revision that the store has.
#[derive(Clone)]
struct Kept {
    number: RevisionNumber,
    created: Time,
    /// `None` unless the revision is in use. Only the store has the others.
    record: Option<Arc<RevisionRecord>>,
}

#[derive(Default)]
pub struct Catalog {
    /// Oldest first.
    revisions: Vec<Kept>,
    annotations: Annotations,
    /// A list, since most services have one variant.
    cache: Mutex<Vec<(VariantKey, Result<Variant, String>)>>,
}

impl Clone for Catalog {
    fn clone(&self) -> Self {
        let cache = Mutex::new(self.cache.lock().clone());
        Self {
            revisions: self.revisions.clone(),
            annotations: self.annotations.clone(),
            cache,
        }
    }
}

impl Catalog {
    /// Takes in the revision and the annotations that `record` holds.
    pub fn add(&mut self, record: &ServiceRecord, now: Time) {
        if self.get(record.revision).is_none() {
            self.insert(record.revision, record.revision_record(now));
        }
        if self.annotations != record.annotations {
            self.annotations = record.annotations.clone();
            self.cache.get_mut().clear();
        }
    }

    /// Like [`Self::add`], if the store has that revision. The record and its revision then share one text.
    pub(super) fn load_newest(&mut self, record: &mut ServiceRecord) {
        if let Some(newest) = self.get(record.revision)
            && newest.contents.ray_service == record.spec.ray_service
        {
            record.spec.ray_service = newest.contents.ray_service.clone();
        }
        if let Some(created) = self.created(record.revision) {
            self.add(record, created);
        }
    }

    pub(super) fn insert(&mut self, number: RevisionNumber, record: RevisionRecord) {
        self.remove_where(|other| other == number);
        let kept = Kept {
            number,
            created: record.created,
            record: Some(record.into()),
        };
        let index = self.revisions.partition_point(|other| other.number < number);
        self.revisions.insert(index, kept);
    }

    fn find(&self, number: RevisionNumber) -> Option<&Kept> {
        self.revisions.iter().find(|kept| kept.number == number)
    }

    /// `None` unless the revision is in use.
    pub fn get(&self, number: RevisionNumber) -> Option<&Arc<RevisionRecord>> {
        self.find(number)?.record.as_ref()
    }

    /// `None` unless the store has the revision.
    pub fn created(&self, number: RevisionNumber) -> Option<Time> {
        Some(self.find(number)?.created)
    }

    /// The revisions that the store has, oldest first, and when each was made.
    pub fn history(&self) -> impl DoubleEndedIterator<Item = (RevisionNumber, Time)> {
        self.revisions.iter().map(|kept| (kept.number, kept.created))
    }

    /// The revisions that are in memory.
    pub fn loaded(&self) -> impl Iterator<Item = RevisionNumber> {
        let loaded = self.revisions.iter().filter(|kept| kept.record.is_some());
        loaded.map(|kept| kept.number)
    }

    /// Returns the numbers of the revisions that were removed.
    pub fn remove_where(&mut self, is_obsolete: impl Fn(RevisionNumber) -> bool) -> Vec<RevisionNumber> {
        self.cache.get_mut().retain(|((number, _), _)| !is_obsolete(*number));
        let removed = self.revisions.extract_if(.., |kept| is_obsolete(kept.number));
        removed.map(|kept| kept.number).collect()
    }

    /// Leaves the other revisions to the store.
    pub fn retain_loaded(&mut self, is_in_use: impl Fn(RevisionNumber) -> bool) {
        self.cache.get_mut().retain(|((number, _), _)| is_in_use(*number));
        for kept in self.revisions.iter_mut().filter(|kept| !is_in_use(kept.number)) {
            kept.record = None;
        }
    }

    /// The RayService spec that a member with these labels gets.
    pub fn ray_service(&self, number: RevisionNumber, labels: &BTreeMap<String, String>) -> Option<JsonText> {
        let record = self.get(number)?;
        if record.restarted_in.is_none() && record.contents.overrides_for(labels).is_empty() {
            return Some(record.contents.ray_service.clone());
        }
        self.variant(number, labels).ok().map(|variant| variant.ray_service)
    }

    fn variant(&self, number: RevisionNumber, labels: &BTreeMap<String, String>) -> Result<Variant, String> {
        let record = self.get(number);
        let record = record.ok_or_else(|| format!("revision {number} is not in use"))?;
        let revision = &record.contents;
        let key = (number, revision.overrides_for(labels));
        if let Some((_, cached)) = self.cache.lock().iter().find(|(other, _)| *other == key) {
            return cached.clone();
        }
        // The lock is not held meanwhile, so a query that shares this catalog cannot hold up the planning.
        let variant = match revision.variant(&key.1, &self.annotations) {
            Ok(variant) => Ok(Variant {
                ray_service: match record.restarted_in {
                    Some(number) => with_restart(&variant.ray_service, number),
                    None => variant.ray_service,
                },
                requirements: Arc::new(variant.requirements),
            }),
            Err(problems) => Err(problems.to_string()),
        };
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED_VARIANTS {
            cache.clear();
        }
        cache.reserve_exact(1);
        cache.push((key, variant.clone()));
        variant
    }
}

/// Any change of the head's template makes a member start a new RayCluster.
fn with_restart(ray_service: &JsonText, restarted_in: RevisionNumber) -> JsonText {
    let mut spec = ray_service.tree();
    let template = json!({"metadata": {"annotations": {RESTARTED_IN: restarted_in.to_string()}}});
    json_patch::merge(
        &mut spec,
        &json!({"rayClusterConfig": {"headGroupSpec": {"template": template}}}),
    );
    spec.into()
}

impl planner::Catalog for Catalog {
    fn requirements(
        &self,
        number: RevisionNumber,
        labels: &BTreeMap<String, String>,
    ) -> Result<Arc<Requirements>, String> {
        self.variant(number, labels).map(|variant| variant.requirements)
    }

    fn may_have_dependencies(&self, number: RevisionNumber) -> bool {
        self.get(number)
            .is_some_and(|revision| !revision.contents.overrides.is_empty())
            || self
                .requirements(number, &BTreeMap::new())
                .is_ok_and(|needed| !needed.dependencies.is_empty())
    }
}
