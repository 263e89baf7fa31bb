//! Puts the new programs in the old ones' place, where the lab's servers and pods find them at their next start.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use rayfleet_lab::{Lab, until};

pub struct Programs {
    installed: PathBuf,
    new: PathBuf,
    replaced: PathBuf,
}

impl Programs {
    /// Copies the new ones at once, so that a build does not change them under the run.
    pub fn prepare(lab: &Lab) -> Result<Self> {
        let programs = Self {
            installed: lab.state_folder("programs")?,
            new: lab.state_folder("new-programs")?,
            replaced: lab.state_folder("replaced-programs")?,
        };
        for old in fs::read_dir(&programs.installed)? {
            let old = old?;
            let new = env::current_exe()?.with_file_name(old.file_name());
            ensure!(
                fs::read(&new)? != fs::read(old.path())?,
                "{} is the old program too",
                new.display()
            );
            fs::copy(new, programs.new.join(old.file_name()))?;
        }
        Ok(programs)
    }

    pub fn install(&self, name: &str) -> Result<()> {
        fs::rename(self.installed.join(name), self.replaced.join(name))?;
        Ok(fs::rename(self.new.join(name), self.installed.join(name))?)
    }

    pub async fn until_only_new_ones_run(&self, name: &str, count: usize) -> Result<()> {
        until(&format!("every {name} is the new one"), 120, async || {
            let old = processes_of(&self.replaced.join(name))?;
            let new = processes_of(&self.installed.join(name))?;
            ensure!(old == 0 && new == count, "{old} old and {new} new ones run");
            Ok(())
        })
        .await
    }
}

/// The lab's `/proc` has the processes of its pods too, and no others.
fn processes_of(program: &Path) -> Result<usize> {
    let program = fs::metadata(program)?;
    let running = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|process| fs::metadata(process.path().join("exe")).ok());
    Ok(running
        .filter(|file| file.dev() == program.dev() && file.ino() == program.ino())
        .count())
}
