//! Keeps the CA's key from whoever can read only the store, or a backup.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
};
use rayfleet_startup::files;

use crate::store::records::StoredKey;

const SHORTEST_FILE: usize = 32;
/// In the data folder.
const GENERATED: &str = "seal.key";

pub struct Seal {
    /// From `--key-file`.
    given: Option<LessSafeKey>,
    /// It is made when it is first needed, so that a folder whose key is lost does not get one that opens nothing.
    generated: PathBuf,
}

fn derive_key(contents: &[u8], path: &Path) -> Result<LessSafeKey> {
    let secret = contents.trim_ascii();
    ensure!(
        secret.len() >= SHORTEST_FILE,
        "the key file {} is too short; try `openssl rand -hex 32`",
        path.display()
    );
    let material = Salt::new(HKDF_SHA256, b"rayfleet seal").extract(secret);
    let key = material
        .expand(&[], &CHACHA20_POLY1305)
        .ok()
        .context("deriving a key")?;
    Ok(LessSafeKey::new(UnboundKey::from(key)))
}

fn seal_with(key: &LessSafeKey, pem: &str) -> Result<StoredKey> {
    let nonce = rand::random::<[u8; NONCE_LEN]>();
    let mut bytes = pem.as_bytes().to_vec();
    key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes)
        .ok()
        .context("sealing")?;
    Ok(StoredKey::Sealed(hex::encode([&nonce[..], &bytes].concat())))
}

/// `None` if another key has sealed it.
fn open_with(key: &LessSafeKey, sealed: &str) -> Option<String> {
    let mut bytes = hex::decode(sealed).ok()?;
    let (nonce, rest) = bytes.split_first_chunk_mut()?;
    let opened = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), rest);
    String::from_utf8(opened.ok()?.to_vec()).ok()
}

pub fn print_generated_key(data_dir: &Path) -> Result<()> {
    let path = data_dir.join(GENERATED);
    let key = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
    Ok(std::io::stdout().write_all(&key)?)
}

impl Seal {
    pub fn open(key_file: Option<&Path>, data_dir: &Path) -> Result<Self> {
        let read = |path: &Path| {
            let contents = fs::read(path).with_context(|| format!("reading --key-file {}", path.display()))?;
            derive_key(&contents, path)
        };
        Ok(Self {
            given: key_file.map(read).transpose()?,
            generated: data_dir.join(GENERATED),
        })
    }

    /// The file with the key, unless the user has supplied one, and so has a copy.
    pub fn generated_file(&self) -> Option<&Path> {
        self.given.is_none().then_some(&self.generated)
    }

    fn generated_key(&self) -> Result<Option<LessSafeKey>> {
        let contents = files::read_if_present(&self.generated)?;
        contents.map(|it| derive_key(&it, &self.generated)).transpose()
    }

    pub fn seal(&self, pem: &str) -> Result<StoredKey> {
        if let Some(key) = &self.given {
            return seal_with(key, pem);
        }
        if let Some(key) = self.generated_key()? {
            return seal_with(&key, pem);
        }
        let secret = format!("{}\n", hex::encode(rand::random::<[u8; 32]>()));
        self.generated.parent().map(files::create_private_dir).transpose()?;
        files::write_private(&self.generated, secret.as_bytes())?;
        tracing::warn!(file = %self.generated.display(), "keep a copy of this new key: no backup can be restored without it");
        seal_with(&derive_key(secret.as_bytes(), &self.generated)?, pem)
    }

    /// Whether [`Self::seal`] would use the same key for it.
    pub fn is_current(&self, stored: &StoredKey) -> bool {
        match stored {
            StoredKey::Plain(_) => false,
            StoredKey::Sealed(sealed) => self.given.as_ref().is_none_or(|key| open_with(key, sealed).is_some()),
        }
    }

    /// The generated key still opens what it sealed before there was a `--key-file`.
    pub fn unseal(&self, stored: &StoredKey) -> Result<String> {
        let sealed = match stored {
            StoredKey::Plain(pem) => return Ok(pem.clone()),
            StoredKey::Sealed(sealed) => sealed,
        };
        let generated = self.generated_key()?;
        let opened = self
            .given
            .iter()
            .chain(&generated)
            .find_map(|key| open_with(key, sealed));
        opened.context(if self.given.is_some() {
            "the CA's key was sealed with another --key-file"
        } else {
            "the CA's key is sealed: pass the --key-file that sealed it, or the seal.key of the old data folder"
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_generated_only_to_seal_and_gives_way_to_a_key_file() {
        let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let sealed = Seal::open(None, old.path()).unwrap().seal("secret").unwrap();
        assert!(matches!(sealed, StoredKey::Sealed(_)));
        assert!(Seal::open(None, new.path()).unwrap().unseal(&sealed).is_err());
        assert!(!new.path().join(GENERATED).exists());
        let carried_over = Seal::open(Some(&old.path().join(GENERATED)), new.path()).unwrap();
        assert_eq!(carried_over.unseal(&sealed).unwrap(), "secret");

        let key_file = new.path().join("key");
        fs::write(&key_file, "k".repeat(SHORTEST_FILE)).unwrap();
        let seal = Seal::open(Some(&key_file), old.path()).unwrap();
        assert_eq!(seal.unseal(&sealed).unwrap(), "secret");
        assert!(!seal.is_current(&sealed) && seal.is_current(&seal.seal("secret").unwrap()));
    }
}
