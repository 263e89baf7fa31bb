//! The revisions of one service, and what each comes to in a member.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use rayfleet_planner::{self as planner, Time};
use rayfleet_resources::{
    fleet::JsonText,
    names::RevisionNumber,
    ray::{Requirements, annotations::Annotations},
};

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

pub struct Catalog {
    revisions: BTreeMap<RevisionNumber, Arc<RevisionRecord>>,
    annotations: Annotations,
    cache: Mutex<HashMap<VariantKey, Result<Variant, String>>>,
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
    pub fn new(revisions: BTreeMap<RevisionNumber, RevisionRecord>, annotations: &Annotations) -> Self {
        let revisions = revisions
            .into_iter()
            .map(|(number, revision)| (number, Arc::new(revision)))
            .collect();
        Self {
            revisions,
            annotations: annotations.clone(),
            cache: Mutex::default(),
        }
    }

    /// Takes in the revision and the annotations that `record` holds.
    pub fn add(&mut self, record: &ServiceRecord, now: Time) {
        let new = || Arc::new(record.revision_record(now));
        self.revisions.entry(record.revision).or_insert_with(new);
        if self.annotations != record.annotations {
            self.annotations = record.annotations.clone();
            self.cache.get_mut().clear();
        }
    }

    pub fn revisions(&self) -> &BTreeMap<RevisionNumber, Arc<RevisionRecord>> {
        &self.revisions
    }

    /// Returns the numbers of the revisions that were removed.
    pub fn remove_where(&mut self, is_obsolete: impl Fn(RevisionNumber) -> bool) -> Vec<RevisionNumber> {
        self.revisions
            .extract_if(.., |number, _| is_obsolete(*number))
            .map(|(number, _)| number)
            .collect()
    }

    pub fn retain_variants(&mut self, is_in_use: impl Fn(RevisionNumber) -> bool) {
        self.cache.get_mut().retain(|(number, _), _| is_in_use(*number));
    }

    /// The RayService spec that a member with these labels gets.
    pub fn ray_service(&self, number: RevisionNumber, labels: &BTreeMap<String, String>) -> Option<JsonText> {
        let record = self.revisions.get(&number)?;
        if record.restarted_in.is_none() && record.contents.overrides_for(labels).is_empty() {
            return Some(record.contents.ray_service.clone());
        }
        self.variant(number, labels).ok().map(|variant| variant.ray_service)
    }

    fn variant(&self, number: RevisionNumber, labels: &BTreeMap<String, String>) -> Result<Variant, String> {
        let record = self.revisions.get(&number);
        let record = record.ok_or_else(|| format!("revision {number} is not kept"))?;
        let revision = &record.contents;
        let key = (number, revision.overrides_for(labels));
        if let Some(cached) = self.cache.lock().get(&key) {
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
        cache.insert(key, variant.clone());
        variant
    }
}

/// Any change of the head's template makes a member start a new RayCluster.
fn with_restart(ray_service: &JsonText, restarted_in: RevisionNumber) -> JsonText {
    let mut spec = ray_service.tree();
    let annotations = &mut spec["rayClusterConfig"]["headGroupSpec"]["template"]["metadata"]["annotations"];
    annotations[RESTARTED_IN] = restarted_in.to_string().into();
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
        self.revisions
            .get(&number)
            .is_some_and(|revision| !revision.contents.overrides.is_empty())
            || self
                .requirements(number, &BTreeMap::new())
                .is_ok_and(|needed| !needed.dependencies.is_empty())
    }
}
