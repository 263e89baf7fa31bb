//! Holds today's programs to every release in `tests/fixtures`. The tests run the built programs on loopback, and need
//! no lab. `docs/compatibility.md` says what is promised.

mod answers;
mod build;
mod fake_agent;
mod flags;
mod formats;
mod loopback;
mod scenario;
mod schemas;

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use rayfleet_lab::{
    releases::{self, Facts, write_facts},
    repository,
};

use crate::build::Build;

fn ensure_every_release_kept(file: &str, today: &Facts) -> Result<()> {
    releases::all()?
        .iter()
        .try_for_each(|release| release.ensure_kept(file, today))
}

#[tokio::test]
async fn commands_flags_defaults_and_variables_are_kept() -> Result<()> {
    ensure_every_release_kept("flags.txt", &flags::of(&Build::today()?).await?)
}

#[test]
fn chart_values_and_their_defaults_are_kept() -> Result<()> {
    ensure_every_release_kept("chart-values.txt", &schemas::chart_values(repository())?)
}

#[test]
fn manifest_fields_are_kept() -> Result<()> {
    ensure_every_release_kept("manifest-fields.txt", &schemas::manifest_fields(repository())?)
}

fn documented_reasons(page: &str) -> Facts {
    page.lines()
        .filter_map(|row| Some(row.strip_prefix("| `")?.split_once("` |")?.0.to_owned()))
        .collect()
}

#[test]
fn reasons_are_kept() -> Result<()> {
    let page = fs::read_to_string(repository().join("docs/reasons.md")).context("reading docs/reasons.md")?;
    ensure_every_release_kept("reasons.txt", &documented_reasons(&page))
}

#[tokio::test]
#[ignore = "./dev write-fixtures runs it"]
async fn write_fixtures() -> Result<()> {
    let folder_in = |variable| {
        env::var_os(variable)
            .map(PathBuf::from)
            .context("run ./dev write-fixtures")
    };
    let source = folder_in("RELEASE_SOURCE")?;
    let fixtures = folder_in("RELEASE_FIXTURES")?;
    let build = Build::in_folder(source.join("bin"))?;
    write_facts(&fixtures.join("flags.txt"), &flags::of(&build).await?)?;
    write_facts(&fixtures.join("chart-values.txt"), &schemas::chart_values(&source)?)?;
    write_facts(
        &fixtures.join("manifest-fields.txt"),
        &schemas::manifest_fields(&source)?,
    )?;
    // Release 0.1.0 has no such page. Its list was read from its source.
    if let Ok(page) = fs::read_to_string(source.join("docs/reasons.md")) {
        write_facts(&fixtures.join("reasons.txt"), &documented_reasons(&page))?;
    }
    scenario::write(&build, &fixtures.join("fleet")).await?;
    formats::record(&source.join("bin"), &fixtures).await
}
