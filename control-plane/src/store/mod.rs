//! Durable state: values by key, and one counter, the generation. Only the leader writes, so it needs no finer conditions.

pub mod backup;
mod embedded;

pub mod etcd;
mod migration;
pub mod records;
mod root;
mod writer;

use std::collections::BTreeMap;

use async_trait::async_trait;
pub use embedded::EmbeddedStore;
pub use migration::migrate;
pub use writer::{COMMIT_SECONDS, Transaction, Writer};

/// Rises by one with each transaction.
pub type Generation = u64;

/// `None` deletes the key.
pub type Writes = BTreeMap<String, Option<Vec<u8>>>;

/// Everything, as it was at one generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub revision: Generation,
    pub entries: BTreeMap<String, Vec<u8>>,
}

/// A failure that may pass, unlike an error in what is stored.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("this replica no longer leads")]
    Deposed,
    #[error("the store failed: {0}")]
    Failed(String),
}

impl Contents {
    /// Makes the same change as a commit of `writes` makes in the store.
    pub fn apply(&mut self, writes: &Writes) {
        self.revision += 1;
        for (key, value) in writes {
            match value {
                Some(value) => self.entries.insert(key.clone(), value.clone()),
                None => self.entries.remove(key),
            };
        }
    }
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn read(&self) -> Result<Contents, Error>;

    /// Applies every write or none, if the store is still at the generation `after`. Returns once they would survive
    /// a crash. After an error they may have been applied all the same.
    async fn commit(&self, after: Generation, writes: Writes) -> Result<(), Error>;
}
