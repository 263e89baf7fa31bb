//! Writes records, on the condition that nobody else has written since they were read.

use std::{
    fmt::Display,
    sync::{Arc, LazyLock},
    time::Instant,
};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::{Error, Generation, Store, Writes, records::Record};

pub static COMMIT_SECONDS: LazyLock<Histogram> = LazyLock::new(|| Histogram::new(exponential_buckets(0.001, 2.5, 10)));

pub struct Writer {
    store: Arc<dyn Store>,
    generation: Generation,
}

/// Writes that are applied together. Of two for one record, the later wins.
#[derive(Default)]
pub struct Transaction(Vec<(String, Option<serde_json::Result<Vec<u8>>>)>);

impl Transaction {
    pub fn put<R: Record>(&mut self, id: impl Display, record: &R) {
        self.0
            .push((format!("{}{id}", R::PREFIX), Some(serde_json::to_vec(record))));
    }

    pub fn delete<R: Record>(&mut self, id: impl Display) {
        self.0.push((format!("{}{id}", R::PREFIX), None));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each key in order, with the size of its value. `None` deletes the key.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, Option<usize>)> {
        let size = |value: &serde_json::Result<Vec<u8>>| value.as_ref().map_or(0, Vec::len);
        self.0
            .iter()
            .map(move |(key, value)| (key.as_str(), value.as_ref().map(size)))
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
    pub fn new(store: Arc<dyn Store>, generation: Generation) -> Self {
        Self { store, generation }
    }

    /// An empty transaction does not touch the store. After an error the writes may or may not be on disk.
    pub async fn commit(&mut self, transaction: Transaction) -> Result<(), Error> {
        if transaction.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let outcome = self.store.commit(self.generation, transaction.encode()?).await;
        COMMIT_SECONDS.observe(started.elapsed().as_secs_f64());
        outcome?;
        self.generation += 1;
        Ok(())
    }
}
