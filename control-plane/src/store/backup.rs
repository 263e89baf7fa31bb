//! The backup file: every record as text, in one JSON object with a checksum. It is the same for both stores.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rayfleet_planner::Time;
use rayfleet_startup::{files, tls};
use serde::{Deserialize, Serialize};

use super::{Contents, Generation};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Backup {
    format: u32,
    created: Time,
    revision: Generation,
    /// Of `revision` and `records`, as a compact JSON array.
    sha256: String,
    records: BTreeMap<String, String>,
}

fn checksum(revision: Generation, records: &BTreeMap<String, String>) -> Result<String> {
    Ok(tls::fingerprint(&serde_json::to_vec(&(revision, records))?))
}

pub fn encode(Contents { revision, entries }: Contents, created: Time) -> Result<Vec<u8>> {
    let records = entries
        .into_iter()
        .map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned()))
        .collect();
    let backup = Backup {
        format: FORMAT,
        created,
        revision,
        sha256: checksum(revision, &records)?,
        records,
    };
    Ok(serde_json::to_vec_pretty(&backup)?)
}

pub fn decode(file: &[u8]) -> Result<Contents> {
    let Backup {
        revision,
        sha256,
        records,
        ..
    } = files::decode_versioned(file, FORMAT)?;
    ensure!(
        checksum(revision, &records)? == sha256,
        "it is damaged: its checksum does not match"
    );
    Ok(Contents {
        revision,
        entries: records
            .into_iter()
            .map(|(key, value)| (key, value.into_bytes()))
            .collect(),
    })
}
