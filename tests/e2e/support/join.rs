//! Joins a fleet from inside a test, as an agent or a gateway would.

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rayfleet_startup::join::{self, Identity, IdentityStore, Role};

/// Keeps everything that was ever saved, oldest first.
#[derive(Default)]
pub struct MemoryStore(Mutex<Vec<Vec<u8>>>);

impl MemoryStore {
    /// Undoes the last save, as if the program had been killed just before it.
    pub fn forget_last_save(&self) {
        self.0.lock().pop();
    }
}

impl IdentityStore for MemoryStore {
    fn describe(&self) -> String {
        "memory".into()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().last().cloned())
    }

    async fn save(&self, contents: Vec<u8>) -> Result<()> {
        self.0.lock().push(contents);
        Ok(())
    }
}

pub async fn join_with(store: &MemoryStore, token: &str, role: Role, cluster: &str) -> Result<Identity> {
    join::load_or_join(store, Some(token), role, cluster)
        .await?
        .context("no identity")
}
