//! The store as one redb file.

use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc};

use anyhow::Context;
use async_trait::async_trait;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Entry, Error, Revision, Snapshot, Store, Transaction};

const ENTRIES: TableDefinition<&str, (Revision, &[u8])> = TableDefinition::new("entries");
const COUNTERS: TableDefinition<&str, Revision> = TableDefinition::new("counters");
const REVISION: &str = "revision";
/// The control plane reads the store only when it starts, so a large cache would be wasted.
const CACHE_BYTES: usize = 4 << 20;

pub struct EmbeddedStore(Arc<Database>);

impl EmbeddedStore {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            // Private, because it holds the CA's key.
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            let database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
            let transaction = database.begin_write()?;
            transaction.open_table(ENTRIES)?;
            transaction.open_table(COUNTERS)?;
            transaction.commit()?;
            anyhow::Ok(Self(Arc::new(database)))
        };
        open().with_context(|| format!("opening the store {}", path.display()))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let database = self.0.clone();
        let finished = tokio::task::spawn_blocking(move || work(&database).map_err(|error| error.to_string())).await;
        finished.unwrap_or_else(|error| Err(error.to_string())).map_err(Error::Failed)
    }
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn list(&self, prefix: &str) -> Result<Snapshot, Error> {
        let prefix = prefix.to_owned();
        self.run(move |database| {
            let read = database.begin_read()?;
            let revision = read.open_table(COUNTERS)?.get(REVISION)?.map_or(0, |counter| counter.value());
            let mut entries = Vec::new();
            for row in read.open_table(ENTRIES)?.range(prefix.as_str()..)? {
                let (key, stored) = row?;
                if !key.value().starts_with(&prefix) {
                    break;
                }
                let (revision, value) = stored.value();
                entries.push(Entry { key: key.value().to_owned(), value: value.to_vec(), revision });
            }
            Ok(Snapshot { revision, entries })
        })
        .await
    }

    async fn commit(&self, transaction: Transaction) -> Result<Revision, Error> {
        self.run(move |database| {
            let write = database.begin_write()?;
            let revision = {
                let mut entries = write.open_table(ENTRIES)?;
                for (key, expected) in transaction.expected {
                    if entries.get(key.as_str())?.map(|stored| stored.value().0) != expected {
                        return Ok(Err(Error::Conflict(key)));
                    }
                }
                let mut counters = write.open_table(COUNTERS)?;
                let revision = counters.get(REVISION)?.map_or(0, |counter| counter.value()) + 1;
                counters.insert(REVISION, revision)?;
                for (key, value) in &transaction.writes {
                    match value {
                        Some(value) => entries.insert(key.as_str(), (revision, value.as_slice()))?,
                        None => entries.remove(key.as_str())?,
                    };
                }
                revision
            };
            // redb's default durability syncs the file before this returns.
            write.commit()?;
            Ok(Ok(revision))
        })
        .await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transaction(expected: &[(&str, Option<Revision>)], writes: &[(&str, Option<&str>)]) -> Transaction {
        Transaction {
            expected: expected.iter().map(|(key, revision)| ((*key).into(), *revision)).collect(),
            writes: writes.iter().map(|(key, value)| ((*key).into(), value.map(Into::into))).collect(),
        }
    }

    #[tokio::test]
    async fn a_transaction_applies_whole_or_not_at_all_and_revisions_outlive_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store");
        let store = EmbeddedStore::open(&path).unwrap();
        let create = transaction(&[("a/1", None)], &[("a/1", Some("x")), ("a/2", Some("y")), ("b/1", Some("z"))]);
        assert_eq!(store.commit(create).await.unwrap(), 1);

        let before = store.list("").await.unwrap();
        for stale in [("a/1", None), ("a/1", Some(7)), ("a/3", Some(1))] {
            let refused = store.commit(transaction(&[stale], &[("a/2", None)])).await;
            assert!(matches!(refused, Err(Error::Conflict(key)) if key == stale.0));
        }
        assert_eq!(store.list("").await.unwrap(), before);

        store.commit(transaction(&[("a/1", Some(1))], &[("a/1", None)])).await.unwrap();
        drop(store);
        let entries = vec![Entry { key: "a/2".into(), value: b"y".into(), revision: 1 }];
        assert_eq!(EmbeddedStore::open(&path).unwrap().list("a/").await.unwrap(), Snapshot { revision: 2, entries });
    }

    #[test]
    fn a_file_that_is_not_a_store_is_refused_and_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let contents = "not a store\n".repeat(1000);
        std::fs::write(file.path(), &contents).unwrap();
        assert!(EmbeddedStore::open(file.path()).is_err());
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), contents);
    }
}
