//! Writes records, on the condition that nobody else has written since they were read.

use std::{
    fmt::Display,
    sync::{Arc, LazyLock},
    time::Instant,
};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::{Error, Revision, Store, Writes, records::Record};

pub static COMMIT_SECONDS: LazyLock<Histogram> = LazyLock::new(|| Histogram::new(exponential_buckets(0.001, 2.5, 10)));

pub struct Writer {
    store: Arc<dyn Store>,
    latest: Revision,
    failure: Option<Error>,
}

/// Writes that are applied together. Of two for one record, the later wins.
#[derive(Default)]
pub struct Changes(Vec<(String, Option<serde_json::Result<Vec<u8>>>)>);

impl Changes {
    pub fn put<R: Record>(&mut self, id: impl Display, record: &R) {
        self.0.push((format!("{}{id}", R::PREFIX), Some(serde_json::to_vec(record))));
    }

    pub fn delete<R: Record>(&mut self, id: impl Display) {
        self.0.push((format!("{}{id}", R::PREFIX), None));
    }

    pub fn encode(self) -> Result<Writes, Error> {
        let encode = |(key, value): (String, Option<serde_json::Result<_>>)| match value.transpose() {
            Ok(value) => Ok((key, value)),
            Err(error) => Err(Error::Failed(format!("encoding {key}: {error}"))),
        };
        self.0.into_iter().map(encode).collect()
    }
}

impl Writer {
    pub fn new(store: Arc<dyn Store>, latest: Revision) -> Self {
        Self { store, latest, failure: None }
    }

    pub fn latest_revision(&self) -> Revision {
        self.latest
    }

    /// Set once a write has failed. It may or may not be on disk, so what is in memory can no longer be trusted.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Does not touch the store if there are no changes.
    pub async fn commit(&mut self, changes: Changes) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if !changes.0.is_empty() {
            let started = Instant::now();
            let commit = async { self.store.commit(self.latest, changes.encode()?).await }.await;
            COMMIT_SECONDS.observe(started.elapsed().as_secs_f64());
            commit.inspect_err(|error| self.failure = Some(error.clone()))?;
            self.latest += 1;
        }
        Ok(())
    }
}
