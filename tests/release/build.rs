//! One version's four programs.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::process::Command;

pub struct Build {
    programs: PathBuf,
    home: TempDir,
}

impl Build {
    /// The programs in `$RAYFLEET_PROGRAMS`, or else those that were built with this test.
    pub fn today() -> Result<Self> {
        if let Some(folder) = env::var_os("RAYFLEET_PROGRAMS") {
            return Self::in_folder(folder.into());
        }
        let test = env::current_exe()?;
        let folder = test.ancestors().find(|folder| folder.join("rayfleet").is_file());
        Self::in_folder(
            folder
                .context("rayfleet is not built: run this through ./dev check")?
                .to_owned(),
        )
    }

    pub fn in_folder(programs: PathBuf) -> Result<Self> {
        Ok(Self {
            programs,
            home: TempDir::new()?,
        })
    }

    /// The programs' home and working folder, which starts empty.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// A program with its arguments, split at spaces. It sees none of the user's settings.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.programs.join(words.next().unwrap_or_default()));
        command
            .args(words)
            .env_clear()
            .env("HOME", self.home())
            .current_dir(self.home());
        command
    }
}
