//! The route table on disk: a line with a whole table, and then one line for each change.

use std::{
    fs::File,
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rayfleet_proto::{Fence, StreamRoutesResponse};
use rayfleet_startup::files;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::routing::RouteTable;

const FORMAT: u32 = 1;

/// The file is rewritten when the changes in it would outgrow the table.
pub struct SavedRoutes {
    path: PathBuf,
    /// How many more bytes of changes may be appended. It is 0 unless the file is known to be intact.
    appendable_bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    format: u32,
    table: T,
}

fn encode_line(table: &StreamRoutesResponse) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Line { format: FORMAT, table })?;
    line.push(b'\n');
    Ok(line)
}

fn append_and_sync(path: &Path, line: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(line)?;
    file.sync_data()
}

impl SavedRoutes {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            appendable_bytes: 0,
        }
    }

    /// Applies the saved updates to `table`, and advances `fence` to theirs.
    pub fn restore(&self, table: &RouteTable, fence: &mut Fence) -> Result<()> {
        for update in self.load()? {
            if let Err(cause) = fence.advance(update.fence.as_ref()) {
                tracing::warn!(cause, "ignoring the saved route table");
                break;
            }
            table.apply(update);
        }
        Ok(())
    }

    /// The saved updates, oldest first.
    fn load(&self) -> Result<Vec<StreamRoutesResponse>> {
        let Some(contents) = files::read_if_present(&self.path)? else {
            return Ok(Vec::new());
        };
        let mut lines = contents.split_inclusive(|byte| *byte == b'\n').peekable();
        let mut updates = Vec::new();
        while let Some(line) = lines.next() {
            match files::decode_versioned::<Line<_>>(line, FORMAT) {
                Ok(line) => updates.push(line.table),
                // A crash has cut the last change short, so it was never acknowledged.
                Err(_) if !updates.is_empty() && lines.peek().is_none() => {}
                // The control plane sends a whole table anyway. Until then the gateway is not ready.
                Err(error) if error.is::<serde_json::Error>() => {
                    tracing::warn!(file = %self.path.display(), %error, "ignoring a damaged route table");
                    return Ok(Vec::new());
                }
                Err(error) => return Err(error).with_context(|| format!("reading {}", self.path.display())),
            }
        }
        Ok(updates)
    }

    /// Returns once `update` is on disk. `whole` gives the table with that update applied.
    pub async fn save(
        &mut self,
        update: &StreamRoutesResponse,
        whole: impl FnOnce() -> StreamRoutesResponse,
    ) -> Result<()> {
        // If this write fails or is cancelled, the next one rewrites the file.
        let appendable_bytes = mem::take(&mut self.appendable_bytes);
        let path = self.path.clone();
        if !update.complete {
            let line = encode_line(update)?;
            if let Some(left) = appendable_bytes.checked_sub(line.len()) {
                let appended = spawn_blocking(move || append_and_sync(&path, &line)).await?;
                appended.with_context(|| format!("writing {}", self.path.display()))?;
                self.appendable_bytes = left;
                return Ok(());
            }
        }
        let table = StreamRoutesResponse {
            fence: update.fence.clone(),
            ..whole()
        };
        let rewrite = move || {
            let line = encode_line(&table)?;
            files::write_private(&path, &line)?;
            anyhow::Ok(line.len())
        };
        self.appendable_bytes = spawn_blocking(rewrite).await??;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rayfleet_proto::{Route, ServiceRef};

    use super::*;

    #[tokio::test]
    async fn changes_are_appended_until_they_outgrow_the_table_and_a_torn_one_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let mut saved = SavedRoutes::new(folder.path().join("routes.json"));
        let all = || StreamRoutesResponse {
            routes: vec![Route::default(); 3],
            ..Default::default()
        };
        let change = StreamRoutesResponse {
            removed: vec![ServiceRef::new("ml", "chat")],
            ..Default::default()
        };
        let mut lengths = Vec::new();
        for _ in 0..20 {
            saved.save(&change, all).await.unwrap();
            lengths.push(saved.load().unwrap().len());
        }
        assert!(
            lengths.starts_with(&[1, 2, 3]) && lengths[1..].contains(&1),
            "{lengths:?}"
        );

        saved
            .save(
                &StreamRoutesResponse {
                    complete: true,
                    ..Default::default()
                },
                all,
            )
            .await
            .unwrap();
        saved.save(&change, all).await.unwrap();
        let (whole, updates) = (fs::read(&saved.path).unwrap(), saved.load().unwrap());
        assert_eq!((&updates[0], &updates[1]), (&all(), &change));
        fs::write(&saved.path, &whole[..whole.len() - 5]).unwrap();
        assert_eq!(saved.load().unwrap(), updates[..1]);
        fs::write(&saved.path, &whole[5..]).unwrap();
        assert_eq!(saved.load().unwrap(), []);
        fs::write(&saved.path, r#"{"format": 2}"#).unwrap();
        assert!(saved.load().is_err());
    }
}
