//! The store as one redb file.

use std::{
    fs::{self, File, OpenOptions},
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, backends::InMemoryBackend};

use super::{Contents, Error, Generation, Store, Writes, records::Root};

const ENTRIES: TableDefinition<&str, &[u8]> = TableDefinition::new("entries");
const COUNTERS: TableDefinition<&str, Generation> = TableDefinition::new("counters");
const REVISION: &str = "revision";
/// The control plane reads the store only as a whole, and seldom, so a large cache would be wasted.
const CACHE_BYTES: usize = 4 << 20;

pub struct EmbeddedStore {
    path: PathBuf,
    /// Opened on first use, and again after an error, since redb takes no write after one.
    database: Arc<Mutex<Option<Database>>>,
    _lock: File,
}

fn open_private(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

/// A new store is made under another name, so that a full disk cannot leave half of one.
fn open_database(path: &Path) -> Result<Database, redb::Error> {
    if fs::metadata(path)?.len() == 0 {
        let draft = path.with_extension("new");
        open_private(&draft)?.set_len(0)?;
        drop(Database::create(&draft)?);
        fs::rename(&draft, path)?;
        File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()?;
    }
    Ok(Database::builder().set_cache_size(CACHE_BYTES).create(path)?)
}

fn read(database: &Database, is_wanted: fn(&str) -> bool) -> Result<Contents, redb::Error> {
    let read = database.begin_read()?;
    if read.list_tables()?.next().is_none() {
        return Ok(Contents::default());
    }
    let revision = read
        .open_table(COUNTERS)?
        .get(REVISION)?
        .map_or(0, |counter| counter.value());
    let mut snapshot = Contents {
        revision,
        ..Contents::default()
    };
    for row in read.open_table(ENTRIES)?.iter()? {
        let (key, value) = row?;
        snapshot
            .entries
            .extend(is_wanted(key.value()).then(|| (key.value().to_owned(), value.value().to_vec())));
    }
    Ok(snapshot)
}

impl EmbeddedStore {
    /// Opening the file changes it, so a copy in memory is verified first, and its root shown to `accept`.
    pub fn open(path: &Path, accept: impl FnOnce(&Contents) -> Result<()>) -> Result<Self> {
        let open = || {
            let lock = open_private(&path.with_extension("lock"))?;
            lock.try_lock()
                .map_err(|_| anyhow!("another control plane is using it"))?;
            let (mut file, copy, mut part) = (open_private(path)?, InMemoryBackend::new(), vec![0; 1 << 20]);
            copy.set_len(file.metadata()?.len())?;
            let mut offset = 0;
            while let length @ 1.. = file.read(&mut part)? {
                copy.write(offset, &part[..length])?;
                offset += length as u64;
            }
            let mut builder = Database::builder();
            let copy = builder
                .set_cache_size(CACHE_BYTES)
                .set_check_integrity_on_open(true)
                .create_with_backend(copy);
            let verified = copy
                .map_err(redb::Error::from)
                .and_then(|copy| read(&copy, |key| key == Root::KEY));
            accept(&verified.context("it is damaged: move it away, and restore a backup")?)?;
            anyhow::Ok(Self {
                path: path.to_owned(),
                database: Arc::default(),
                _lock: lock,
            })
        };
        open().with_context(|| format!("cannot use the store {}, which is left as it is", path.display()))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (path, database) = (self.path.clone(), self.database.clone());
        let finished = tokio::task::spawn_blocking(move || {
            let mut kept = database.lock();
            let attempt = || {
                let database = kept.take().map_or_else(|| open_database(&path), Ok)?;
                work(&database).inspect(|_| *kept = Some(database))
            };
            attempt().map_err(|error: redb::Error| format!("{}: {error}", path.display()))
        });
        finished
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
            .map_err(Error::Failed)
    }
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn read(&self) -> Result<Contents, Error> {
        self.run(|database| read(database, |_| true)).await
    }

    async fn commit(&self, after: Generation, writes: Writes) -> Result<(), Error> {
        self.run(move |database| {
            let mut write = database.begin_write()?;
            // Otherwise damage to the newest commit would pass for a crash, and be rolled back without a word.
            write.set_two_phase_commit(true);
            {
                let (mut counters, mut entries) = (write.open_table(COUNTERS)?, write.open_table(ENTRIES)?);
                if counters
                    .insert(REVISION, after + 1)?
                    .map_or(0, |counter| counter.value())
                    != after
                {
                    return Ok(Err(Error::Deposed));
                }
                for (key, value) in &writes {
                    match value {
                        Some(value) => entries.insert(key.as_str(), value.as_slice())?,
                        None => entries.remove(key.as_str())?,
                    };
                }
            }
            // redb's default durability syncs the file before this returns.
            write.commit()?;
            Ok(Ok(()))
        })
        .await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writes(writes: &[(&str, Option<&str>)]) -> Writes {
        writes
            .iter()
            .map(|(key, value)| ((*key).into(), value.map(Into::into)))
            .collect()
    }

    #[tokio::test]
    async fn a_stale_transaction_is_refused_and_the_others_outlive_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let open = || EmbeddedStore::open(&folder.path().join("store"), |_| Ok(()));
        let store = open().unwrap();
        assert!(format!("{:#}", open().err().unwrap()).contains("another control plane"));
        store
            .commit(0, writes(&[("a", Some("x")), ("b", Some("y"))]))
            .await
            .unwrap();
        assert!(matches!(
            store.commit(0, writes(&[("b", None)])).await,
            Err(Error::Deposed)
        ));
        store.commit(1, writes(&[("a", None)])).await.unwrap();
        drop(store);
        assert_eq!(
            open().unwrap().read().await.unwrap(),
            Contents {
                revision: 2,
                entries: [("b".into(), "y".into())].into()
            }
        );
    }

    #[tokio::test]
    async fn a_file_that_is_damaged_or_not_accepted_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store");
        EmbeddedStore::open(&path, |_| Ok(()))
            .unwrap()
            .commit(0, writes(&[("a", Some("precious"))]))
            .await
            .unwrap();
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.windows(8).position(|bytes| bytes == b"precious").unwrap()] ^= 1;
        let (halved, foreign) = (whole[..whole.len() / 2].to_vec(), b"not a store\n".repeat(1000));
        for (contents, cause) in [
            (flipped, "damaged"),
            (halved, "damaged"),
            (foreign, "damaged"),
            (whole, "too new"),
        ] {
            fs::write(&path, &contents).unwrap();
            let error = format!(
                "{:#}",
                EmbeddedStore::open(&path, |_| Err(anyhow!("too new"))).err().unwrap()
            );
            assert!(error.contains(cause) && fs::read(&path).unwrap() == contents, "{error}");
        }
    }
}
