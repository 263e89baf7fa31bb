//! What a term starts from: the store's records, decoded one by one as they are read or written. A follower keeps this
//! up to date, so that it can lead without reading the store first.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::{Catalog as _, Plan};
use rayfleet_resources::names::{ObjectKey, RevisionNumber};

use super::{
    services::{StoredService, revision_key},
    usage::StoreUsage,
};
use crate::store::{
    Contents, Writes,
    records::{Record, RevisionRecord, ServiceRecord},
};

#[derive(Default)]
pub struct StoredFleet {
    /// The store's generation, and the records that are not a service's. Those are decoded later.
    pub contents: Contents,
    pub(super) services: BTreeMap<ObjectKey, StoredService>,
    pub(super) usage: StoreUsage,
    /// The services that have changed since [`Self::take_preparations`].
    pub(super) changed: BTreeSet<ObjectKey>,
}

impl From<Contents> for StoredFleet {
    fn from(Contents { revision, entries }: Contents) -> Self {
        let mut stored = Self::default();
        stored.contents.revision = revision;
        for (key, value) in entries {
            stored.set(key, Some(value));
        }
        stored
    }
}

fn service_key(id: &str) -> Option<ObjectKey> {
    let (namespace, name) = id.split_once('/')?;
    Some(ObjectKey::new(namespace, name))
}

fn revision_of(id: &str) -> Option<(ObjectKey, RevisionNumber)> {
    let (service, number) = id.rsplit_once('/')?;
    Some((service_key(service)?, RevisionNumber(number.parse().ok()?)))
}

impl StoredFleet {
    /// `None` deletes the record. Records should come in the order of their keys, within a scan or a transaction: a
    /// service's plan then says which of its revisions to keep in memory.
    pub fn set(&mut self, key: String, json: Option<Vec<u8>>) {
        self.usage.set(&key, json.as_ref().map(Vec::len));
        if let Some(service) = key.strip_prefix(Plan::PREFIX).and_then(service_key) {
            let plan = json.map(|json| Plan::from_json(&key, &json));
            self.change(service, |service| service.set_plan(plan));
        } else if let Some((service, number)) = key.strip_prefix(RevisionRecord::PREFIX).and_then(revision_of) {
            let revision = json.and_then(|json| {
                let revision = RevisionRecord::from_json(&key, &json);
                revision
                    .inspect_err(|cause| tracing::error!(cause, "ignoring a record"))
                    .ok()
            });
            self.change(service, |service| service.set_revision(number, revision));
        } else if let Some(service) = key.strip_prefix(ServiceRecord::PREFIX).and_then(service_key) {
            let record = json.map(|json| ServiceRecord::from_json(&key, &json));
            self.change(service, |service| service.set_record(record));
        } else if let Some(json) = json {
            self.contents.entries.insert(key, json);
        } else {
            self.contents.entries.remove(&key);
        }
    }

    pub fn set_all(&mut self, writes: Writes) {
        for (key, json) in writes {
            self.set(key, json);
        }
    }

    fn change(&mut self, key: ObjectKey, change: impl FnOnce(&mut StoredService)) {
        let service = self.services.entry(key.clone()).or_default();
        change(service);
        if service.is_empty() {
            self.services.remove(&key);
        } else {
            self.changed.insert(key);
        }
    }

    /// The keys of the revisions that are in use, and were passed over because their plans could not be read yet.
    pub fn missing_revisions(&self) -> Vec<String> {
        let mut keys = Vec::new();
        for (key, service) in &self.services {
            keys.extend(service.missing_revisions().map(|number| revision_key(key, number)));
        }
        keys
    }

    /// For each service that has changed, the work that its first plan would otherwise do: finding what it requires.
    pub fn take_preparations(&mut self) -> Vec<impl Fn() + Sync> {
        let changed = std::mem::take(&mut self.changed);
        let catalogs = changed.iter().filter_map(|key| Some(&self.services.get(key)?.catalog));
        let preparations = catalogs.map(|catalog| {
            move || {
                for number in catalog.loaded() {
                    catalog.may_have_dependencies(number);
                }
            }
        });
        preparations.collect()
    }
}
