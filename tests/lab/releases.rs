//! What past releases have left in `tests/fixtures`. `docs/compatibility.md` lists the files.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::repository;

/// Facts that users rely on, such as "this flag has that default". A file holds one on each line.
pub type Facts = BTreeSet<String>;

pub struct Release {
    pub version: String,
    pub folder: PathBuf,
}

pub fn all() -> Result<Vec<Release>> {
    let mut releases = Vec::new();
    for entry in fs::read_dir(repository().join("tests/fixtures"))? {
        let entry = entry?;
        releases.push(Release {
            version: entry.file_name().display().to_string(),
            folder: entry.path(),
        });
    }
    ensure!(!releases.is_empty(), "tests/fixtures holds no release");
    Ok(releases)
}

impl Release {
    pub fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.folder.join(file)).with_context(|| format!("reading {file} of {}", self.version))
    }

    /// Fails if `today` lacks a fact that the file lists. It may have more.
    pub fn ensure_kept(&self, file: &str, today: &Facts) -> Result<()> {
        let text = self.read(file)?;
        let released: Vec<_> = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();
        ensure!(!released.is_empty(), "{file} of {} lists nothing", self.version);
        let lost: Vec<_> = released.into_iter().filter(|fact| !today.contains(*fact)).collect();
        ensure!(
            lost.is_empty(),
            "release {} has these in {file}, and they are gone:\n{}",
            self.version,
            lost.join("\n")
        );
        Ok(())
    }
}

pub fn write_facts(path: &Path, facts: &Facts) -> Result<()> {
    Ok(fs::write(
        path,
        facts.iter().map(|fact| format!("{fact}\n")).collect::<String>(),
    )?)
}

/// The type of each metric in a scrape, the name of each series, and each of its labels.
pub fn metric_names(scrape: &str) -> Facts {
    let mut facts = Facts::new();
    for line in scrape.lines() {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            facts.insert(format!("{name} is a {kind}"));
        } else if line.starts_with("rayfleet_") {
            let mut parts = line.split(['{', '}', ' ']);
            let series = parts.next().unwrap_or_default();
            let labels = parts
                .next()
                .unwrap_or_default()
                .split(',')
                .filter_map(|label| label.split_once('='));
            facts.extend(labels.map(|(label, _)| format!("{series} has the label {label}")));
            facts.insert(series.to_owned());
        }
    }
    facts
}
