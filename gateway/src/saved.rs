//! What the gateway keeps on disk, so that it can restart while the control plane is down.

use std::{fs::File, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use rayfleet_proto::{Route, StreamRoutesResponse};
use rayfleet_startup::{files, join::IdentityStore};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

const FORMAT: u32 = 1;
const IDENTITY: &str = "identity.json";
const ROUTES: &str = "routes.json";

pub struct DataDir(PathBuf);

/// A line with a whole table, and then one for each change. It starts anew when the changes outgrow the table.
pub struct SavedRoutes {
    path: PathBuf,
    /// For changes, in bytes. There is none unless the file is known to be whole.
    room: usize,
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    format: u32,
    table: T,
}

fn line(table: &StreamRoutesResponse) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Line { format: FORMAT, table })?;
    line.push(b'\n');
    Ok(line)
}

impl DataDir {
    pub fn open(path: PathBuf) -> Result<Self> {
        files::create_private_dir(&path)?;
        Ok(Self(path))
    }

    pub fn routes(&self) -> SavedRoutes {
        SavedRoutes { path: self.0.join(ROUTES), room: 0 }
    }
}

impl SavedRoutes {
    /// To be applied in order.
    pub fn load(&self) -> Result<Vec<StreamRoutesResponse>> {
        let Some(contents) = files::read_if_present(&self.path)? else { return Ok(Vec::new()) };
        let (mut lines, mut updates) = (contents.split_inclusive(|byte| *byte == b'\n').peekable(), Vec::new());
        while let Some(line) = lines.next() {
            match files::decode_versioned::<Line<_>>(line, FORMAT) {
                Ok(line) => updates.push(line.table),
                // A crash has cut it short, so it was never acknowledged.
                Err(_) if !updates.is_empty() && lines.peek().is_none() => {}
                Err(error) => return Err(error).with_context(|| format!("reading {}", self.path.display())),
            }
        }
        Ok(updates)
    }

    /// Returns once it is on disk. `all` gives the table that results from it.
    pub async fn add(&mut self, update: &StreamRoutesResponse, all: impl FnOnce() -> Vec<Route>) -> Result<()> {
        let (path, room) = (self.path.clone(), std::mem::take(&mut self.room));
        let change = (!update.complete).then(|| line(update)).transpose()?.filter(|change| change.len() <= room);
        let save = if let Some(change) = change {
            spawn_blocking(move || {
                let append = || {
                    File::options()
                        .append(true)
                        .open(&path)
                        .and_then(|mut file| file.write_all(&change).and(file.sync_data()))
                };
                append().with_context(|| format!("writing {}", path.display())).map(|()| room - change.len())
            })
        } else {
            let table = StreamRoutesResponse {
                fence: update.fence.clone(),
                complete: true,
                routes: all(),
                ..Default::default()
            };
            spawn_blocking(move || {
                line(&table).and_then(|whole| files::write_private(&path, &whole).map(|()| whole.len()))
            })
        };
        self.room = save.await??;
        Ok(())
    }
}

impl IdentityStore for DataDir {
    fn describe(&self) -> String {
        self.0.join(IDENTITY).display().to_string()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        files::read_if_present(&self.0.join(IDENTITY))
    }

    async fn save(&self, contents: Vec<u8>) -> Result<()> {
        files::write_private(&self.0.join(IDENTITY), &contents)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rayfleet_proto::ServiceRef;

    use super::*;

    #[tokio::test]
    async fn changes_are_appended_until_they_outgrow_the_table_and_a_torn_one_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let mut saved = DataDir::open(folder.path().into()).unwrap().routes();
        let all = || vec![Route::default(); 3];
        let change = StreamRoutesResponse { removed: vec![ServiceRef::new("ml", "chat")], ..Default::default() };
        let mut lengths = Vec::new();
        for _ in 0..20 {
            saved.add(&change, all).await.unwrap();
            lengths.push(saved.load().unwrap().len());
        }
        assert!(lengths.starts_with(&[1, 2, 3]) && lengths[1..].contains(&1), "{lengths:?}");

        saved.add(&StreamRoutesResponse { complete: true, ..Default::default() }, all).await.unwrap();
        saved.add(&change, all).await.unwrap();
        let (whole, updates) = (fs::read(&saved.path).unwrap(), saved.load().unwrap());
        assert_eq!((&updates[0].routes, &updates[1]), (&all(), &change));
        fs::write(&saved.path, &whole[..whole.len() - 5]).unwrap();
        assert_eq!(saved.load().unwrap(), updates[..1]);
        fs::write(&saved.path, &whole[5..]).unwrap();
        assert!(saved.load().is_err());
    }
}
