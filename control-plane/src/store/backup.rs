//! The backup file: every record as text, in one JSON object with a checksum. It is the same for both stores.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rayfleet_planner::Time;
use rayfleet_startup::{files, tls};
use serde::{Deserialize, Serialize};

use super::{Revision, Snapshot};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Backup {
    format: u32,
    created: Time,
    revision: Revision,
    /// Of `revision` and `records`, as a compact JSON array.
    sha256: String,
    records: BTreeMap<String, String>,
}

fn checksum(revision: Revision, records: &BTreeMap<String, String>) -> Result<String> {
    Ok(tls::fingerprint(&serde_json::to_vec(&(revision, records))?))
}

pub fn encode(Snapshot { revision, entries }: Snapshot, created: Time) -> Result<Vec<u8>> {
    let records = entries.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value).into_owned())).collect();
    let backup = Backup { format: FORMAT, created, revision, sha256: checksum(revision, &records)?, records };
    Ok(serde_json::to_vec_pretty(&backup)?)
}

pub fn decode(file: &[u8]) -> Result<Snapshot> {
    let Backup { revision, sha256, records, .. } = files::decode_versioned(file, FORMAT)?;
    ensure!(checksum(revision, &records)? == sha256, "it is damaged: its checksum does not match");
    Ok(Snapshot { revision, entries: records.into_iter().map(|(key, value)| (key, value.into_bytes())).collect() })
}
