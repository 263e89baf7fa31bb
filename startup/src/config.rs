//! The CLI's config file, which the control plane writes as `admin.yaml`.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{files, tls::Credentials};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct ConfigFile {
    format: u32,
    #[serde(flatten)]
    credentials: Credentials,
}

pub fn read(path: &Path) -> Result<Credentials> {
    let parse = || {
        // A snippet in the error would show the private key.
        let options = serde_saphyr::options! { with_snippet: false };
        let file: ConfigFile = serde_saphyr::from_str_with_options(&fs::read_to_string(path)?, options)?;
        ensure!(
            file.format == FORMAT,
            "it has format {}, and this release reads format {FORMAT}",
            file.format
        );
        Ok(file.credentials)
    };
    parse().with_context(|| format!("reading the config {}", path.display()))
}

pub fn write(path: &Path, credentials: Credentials) -> Result<()> {
    files::write_private(
        path,
        serde_saphyr::to_string(&ConfigFile {
            format: FORMAT,
            credentials,
        })?
        .as_bytes(),
    )
}
