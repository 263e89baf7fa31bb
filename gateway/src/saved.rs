//! What the gateway keeps on disk, so that it can restart while the control plane is down.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rayfleet_proto::StreamRoutesResponse;
use rayfleet_startup::{files, join::IdentityStore};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const IDENTITY: &str = "identity.json";
const ROUTES: &str = "routes.json";

pub struct DataDir(PathBuf);

#[derive(Serialize, Deserialize)]
struct SavedRoutes {
    format: u32,
    table: StreamRoutesResponse,
}

impl DataDir {
    pub fn open(path: PathBuf) -> Result<Self> {
        files::create_private_dir(&path)?;
        Ok(Self(path))
    }

    pub fn load_routes(&self) -> Result<Option<StreamRoutesResponse>> {
        let path = self.0.join(ROUTES);
        let saved = files::read_if_present(&path)?.map(|json| files::decode_versioned::<SavedRoutes>(&json, FORMAT));
        Ok(saved.transpose().with_context(|| format!("reading {}", path.display()))?.map(|saved| saved.table))
    }

    pub async fn save_routes(&self, table: StreamRoutesResponse) -> Result<()> {
        let path = self.0.join(ROUTES);
        let save = move || files::write_private(&path, &serde_json::to_vec(&SavedRoutes { format: FORMAT, table })?);
        tokio::task::spawn_blocking(save).await?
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
