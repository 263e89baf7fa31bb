//! The files in `--data-dir`.

use std::path::PathBuf;

use anyhow::Result;
use rayfleet_startup::{files, join::IdentityStore};

use super::saved_routes::SavedRoutes;

const IDENTITY: &str = "identity.json";
const ROUTES: &str = "routes.json";

pub struct DataDir(PathBuf);

impl DataDir {
    pub fn open(path: PathBuf) -> Result<Self> {
        files::create_private_dir(&path)?;
        Ok(Self(path))
    }

    pub fn routes(&self) -> SavedRoutes {
        SavedRoutes::new(self.0.join(ROUTES))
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
