//! Keeps the CA's key from whoever can read only the store, or a backup.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
};

use crate::store::records::StoredKey;

const SHORTEST_FILE: usize = 32;

/// Without a key file, sealing leaves a key as it is.
pub struct Seal(Option<LessSafeKey>);

impl Seal {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let contents = fs::read(path).with_context(|| format!("reading --key-file {}", path.display()))?;
        let secret = contents.trim_ascii();
        ensure!(
            secret.len() >= SHORTEST_FILE,
            "--key-file {}: too short; try `openssl rand -hex 32`",
            path.display()
        );
        let material = Salt::new(HKDF_SHA256, b"rayfleet seal").extract(secret);
        let key = material
            .expand(&[], &CHACHA20_POLY1305)
            .ok()
            .context("deriving a key")?;
        Ok(Self(Some(LessSafeKey::new(UnboundKey::from(key)))))
    }

    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    pub fn seal(&self, pem: &str) -> Result<StoredKey> {
        let Some(key) = &self.0 else {
            return Ok(StoredKey::Plain(pem.to_owned()));
        };
        let (nonce, mut bytes) = (rand::random::<[u8; NONCE_LEN]>(), pem.as_bytes().to_vec());
        key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes)
            .ok()
            .context("sealing")?;
        Ok(StoredKey::Sealed(hex::encode([&nonce[..], &bytes].concat())))
    }

    pub fn unseal(&self, stored: &StoredKey) -> Result<String> {
        let mut bytes = match stored {
            StoredKey::Plain(pem) => return Ok(pem.clone()),
            StoredKey::Sealed(text) => hex::decode(text)?,
        };
        let key = self
            .0
            .as_ref()
            .context("the CA's key is sealed: pass the --key-file that sealed it")?;
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), rest)
                .ok()
        });
        Ok(String::from_utf8(
            opened
                .context("the CA's key was sealed with another --key-file")?
                .to_vec(),
        )?)
    }
}
