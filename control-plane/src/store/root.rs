//! The record of the fleet itself: its id, its epoch and its CA.

use anyhow::{Context, Result, ensure};
use rayfleet_planner::Time;
use rayfleet_startup::files;
use serde::{Deserialize, Serialize};

use super::{
    Snapshot,
    records::{FORMAT, Record},
};
use crate::{
    access::{Authority, Seal},
    clock,
};

/// The fleet itself, and the format of the whole store. Its id is empty.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Root {
    format: u32,
    pub id: String,
    pub epoch: u64,
    pub epoch_began: Time,
    pub authority: AuthorityRecord,
    pub outgoing: Option<OutgoingAuthority>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AuthorityRecord {
    /// In PEM.
    pub certificate: String,
    pub key: StoredKey,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StoredKey {
    /// In PEM.
    Plain(String),
    /// That under ChaCha20-Poly1305, after its nonce, in hex.
    Sealed(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OutgoingAuthority {
    pub authority: AuthorityRecord,
    pub until: Time,
}

impl Record for Root {
    const PREFIX: &str = Self::KEY;
}

impl Root {
    pub const KEY: &str = "fleet";

    pub fn found(authority: AuthorityRecord) -> Self {
        Self {
            format: FORMAT,
            id: hex::encode(rand::random::<[u8; 16]>()),
            epoch: 1,
            epoch_began: clock::now(),
            authority,
            outgoing: None,
        }
    }

    pub fn decode(json: &[u8]) -> Result<Self> {
        files::decode_versioned(json, FORMAT).context("the store's record of the fleet cannot be used")
    }

    /// Nothing if the store is empty.
    pub fn of(stored: &Snapshot) -> Result<Option<Self>> {
        let json = stored.entries.get(Self::KEY);
        ensure!(json.is_some() || *stored == Snapshot::default(), "the store has been written to, but holds no fleet");
        json.map(|json| Self::decode(json)).transpose()
    }

    pub fn open_authority(&self, seal: &Seal) -> Result<Authority> {
        Authority::load(&self.authority, self.outgoing.as_ref().map(|outgoing| &outgoing.authority), seal)
    }

    /// Seals the keys that were stored before there was a key file.
    pub fn seal(&mut self, seal: &Seal) -> Result<()> {
        for record in self.outgoing.iter_mut().map(|it| &mut it.authority).chain([&mut self.authority]) {
            if let StoredKey::Plain(pem) = &record.key {
                record.key = seal.close(pem)?;
            }
        }
        Ok(())
    }

    /// The time makes it higher than that of an earlier restore too, even before any peer has been heard.
    pub fn start_epoch_above(&mut self, heard: u64) {
        self.epoch_began = clock::now();
        self.epoch = (self.epoch.max(heard) + 1).max(self.epoch_began.0 / 1000);
    }
}
