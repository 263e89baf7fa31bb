//! Writes records, on the condition that nobody else has changed them since they were read.

use std::{collections::HashMap, fmt::Display, sync::Arc};

use super::{Error, Revision, Snapshot, Store, Transaction, records::Record};

pub struct Writer {
    store: Arc<dyn Store>,
    revisions: HashMap<String, Revision>,
    latest: Revision,
    failure: Option<String>,
}

/// Writes that are applied together.
#[derive(Default)]
pub struct Changes(Vec<(String, Option<serde_json::Result<Vec<u8>>>)>);

impl Changes {
    pub fn put<R: Record>(&mut self, id: impl Display, record: &R) {
        self.0.push((format!("{}{id}", R::PREFIX), Some(serde_json::to_vec(record))));
    }

    pub fn delete<R: Record>(&mut self, id: impl Display) {
        self.0.push((format!("{}{id}", R::PREFIX), None));
    }
}

impl Writer {
    pub fn new(store: Arc<dyn Store>, read: &Snapshot) -> Self {
        let revisions = read.entries.iter().map(|entry| (entry.key.clone(), entry.revision)).collect();
        Self { store, revisions, latest: read.revision, failure: None }
    }

    pub fn latest_revision(&self) -> Revision {
        self.latest
    }

    /// Set once a write has failed. It may or may not be on disk, so what is in memory can no longer be trusted.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Does not touch the store if there are no changes.
    pub async fn commit(&mut self, changes: Changes) -> Result<(), Error> {
        let mut transaction = Transaction::default();
        let mut written = Vec::new();
        for (key, value) in changes.0 {
            let value = value.transpose().map_err(|error| Error::Failed(format!("encoding {key}: {error}")))?;
            transaction.expected.push((key.clone(), self.revisions.get(&key).copied()));
            written.push((key.clone(), value.is_some()));
            transaction.writes.push((key, value));
        }
        if written.is_empty() {
            return Ok(());
        }
        self.latest =
            self.store.commit(transaction).await.inspect_err(|error| self.failure = Some(error.to_string()))?;
        for (key, exists) in written {
            if exists {
                self.revisions.insert(key, self.latest);
            } else {
                self.revisions.remove(&key);
            }
        }
        Ok(())
    }
}
