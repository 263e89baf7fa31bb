//! Durable state. The interface is the part of etcd's model that the control plane needs: one revision counter
//! for the whole store, and transactions that apply only if what they depend on has not changed.

mod embedded;
pub mod records;
mod writer;

use async_trait::async_trait;
pub use embedded::EmbeddedStore;
pub use writer::{Changes, Writer};

/// Rises by one with each transaction.
pub type Revision = u64;

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// The transaction that last wrote it.
    pub revision: Revision,
}

/// Entries in key order, as they were at one revision.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub revision: Revision,
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Transaction {
    /// The revision that each key must still have; nothing for a key that must be absent.
    pub expected: Vec<(String, Option<Revision>)>,
    /// Nothing deletes the key.
    pub writes: Vec<(String, Option<Vec<u8>>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} was changed by another writer")]
    Conflict(String),
    #[error("the store failed: {0}")]
    Failed(String),
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn list(&self, prefix: &str) -> Result<Snapshot, Error>;

    /// Applies every write or none, and returns only once they would survive a crash.
    async fn commit(&self, transaction: Transaction) -> Result<Revision, Error>;
}
