//! Reads the files and folders that `-f` names.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rayfleet_proto::Manifest;
use rayfleet_resources::manifest::{self, Input, MAX_INPUT_BYTES, Source};

use crate::commands::Files;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

impl Files {
    pub fn read(&self) -> Result<Vec<Manifest>> {
        let mut paths = Vec::new();
        for path in &self.paths {
            if path == "-" || !path.is_dir() {
                paths.push(path.clone());
                continue;
            }
            let inside = files_in(path, self.recursive).with_context(|| path.display().to_string())?;
            ensure!(
                !inside.is_empty(),
                "{}: it has no .yaml, .yml or .json file; -R looks into its folders too",
                path.display()
            );
            paths.extend(inside);
        }
        let mut manifests = Vec::new();
        let mut bytes = 0;
        for path in paths {
            let name = if path == *"-" {
                "standard input".to_owned()
            } else {
                path.display().to_string()
            };
            let text = read_text(&path).with_context(|| name.clone())?;
            bytes += text.len();
            ensure!(
                bytes <= MAX_INPUT_BYTES,
                "{name}: with this, the input is larger than {MAX_INPUT_BYTES} bytes"
            );
            manifests.push(Manifest { name, text });
        }
        Ok(manifests)
    }
}

pub fn sources(manifests: &[Manifest]) -> Vec<Source<'_>> {
    let sources = manifests.iter().map(|Manifest { name, text }| Source { name, text });
    sources.collect()
}

pub fn parse(manifests: &[Manifest], namespace: &str) -> Result<Input> {
    Ok(manifest::read(&sources(manifests), namespace)?)
}

/// The manifest files in a folder, sorted by path. Hidden entries are skipped, and links to folders are not followed.
fn files_in(folder: &Path, is_recursive: bool) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let is_folder = entry.file_type()?.is_dir();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let is_manifest = path
            .extension()
            .is_some_and(|own| EXTENSIONS.iter().any(|it| own.eq_ignore_ascii_case(it)));
        if is_folder && is_recursive {
            paths.extend(files_in(&path, true)?);
        } else if !is_folder && is_manifest {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MAX_INPUT_BYTES,
        "it is larger than {MAX_INPUT_BYTES} bytes"
    );
    // Windows PowerShell's `>` writes UTF-16, which kubectl takes too.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, remainder) = bytes.as_chunks();
        if !remainder.is_empty() {
            return None;
        }
        String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    text.context("it is not UTF-8 text; save it as UTF-8")
}
