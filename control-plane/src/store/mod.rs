//! Durable state: values by key, and one counter. Only the leader writes, so it needs no finer conditions.

pub mod backup;
mod embedded;
pub mod etcd;
pub mod records;
mod root;
mod writer;

use std::collections::BTreeMap;

use async_trait::async_trait;
pub use embedded::EmbeddedStore;
pub use writer::{COMMIT_SECONDS, Changes, Writer};

/// Rises by one with each transaction.
pub type Revision = u64;

/// `None` deletes the key.
pub type Writes = BTreeMap<String, Option<Vec<u8>>>;

/// Everything, as it was at one revision.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    pub revision: Revision,
    pub entries: BTreeMap<String, Vec<u8>>,
}

/// It may pass, unlike an error in what is stored.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("this replica no longer leads")]
    Deposed,
    #[error("the store failed: {0}")]
    Failed(String),
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn read(&self) -> Result<Snapshot, Error>;

    /// Applies every write or none, if the store is still at the revision `after`. Returns once they would survive
    /// a crash. After an error they may have been applied all the same.
    async fn commit(&self, after: Revision, writes: Writes) -> Result<(), Error>;
}
