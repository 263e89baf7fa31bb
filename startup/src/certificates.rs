//! The user's own TLS certificates: chosen by SNI, and reloaded when their files change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use rayfleet_proto::well_known::Timestamp;
use rustls::{
    ServerConfig,
    client::verify_server_name,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::tls;

/// Polling also follows the symbolic links by which Kubernetes swaps a mounted Secret.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

#[derive(Debug)]
pub struct Certificates(RwLock<Vec<Arc<CertifiedKey>>>);

/// The contents of one folder's two files.
#[derive(PartialEq)]
struct PemFiles {
    folder: PathBuf,
    chain: Vec<u8>,
    key: Vec<u8>,
}

impl Certificates {
    /// Reads the certificates in `folder`, and reloads them for as long as the result exists.
    pub fn watch(folder: PathBuf) -> Result<Arc<Self>> {
        let files = read_all(&folder)?;
        let certificates = Arc::new(Self(parse_all(&files)?.into()));
        let weak = Arc::downgrade(&certificates);
        thread::spawn(move || reload_forever(&weak, &folder, files));
        Ok(certificates)
    }

    /// The first certificate that covers the name which the client asks for.
    pub fn covering(&self, hello: &ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = ServerName::try_from(hello.server_name()?).ok()?;
        self.0
            .read()
            .iter()
            .find(|certificate| covers(certificate, &name))
            .cloned()
    }
}

/// A server that has only the certificates in `folder`.
pub fn server_config(folder: PathBuf) -> Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let mut config = builder
        .with_no_client_auth()
        .with_cert_resolver(Certificates::watch(folder)?);
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    Ok(Arc::new(config))
}

/// When the first certificate in `pem` expires.
pub fn expiry(pem: &[u8]) -> Option<Timestamp> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem).ok()?;
    let seconds = pem.parse_x509().ok()?.validity().not_after.timestamp();
    Some(Timestamp { seconds, nanos: 0 })
}

/// When each certificate in `folder` expires, by its file.
pub fn expiries(folder: &Path) -> Result<BTreeMap<String, Timestamp>> {
    let of = |files: PemFiles| {
        Some((
            files.folder.join(CERTIFICATE).display().to_string(),
            expiry(&files.chain)?,
        ))
    };
    Ok(read_all(folder)?.into_iter().filter_map(of).collect())
}

fn reload_forever(certificates: &Weak<Certificates>, folder: &Path, mut in_use: Vec<PemFiles>) {
    let mut last_error = None;
    while let Some(certificates) = certificates.upgrade() {
        let cause = reload(&certificates, folder, &mut in_use)
            .err()
            .map(|error| format!("{error:#}"));
        if cause.is_some() && cause != last_error {
            tracing::error!(cause, "keeping the certificates that are in use");
        }
        last_error = cause;
        thread::sleep(RELOAD_INTERVAL);
    }
}

fn reload(certificates: &Certificates, folder: &Path, in_use: &mut Vec<PemFiles>) -> Result<()> {
    let files = read_all(folder)?;
    if files != *in_use {
        let parsed = parse_all(&files)?;
        *certificates.0.write() = parsed;
        *in_use = files;
        tracing::info!(count = in_use.len(), "the certificates have changed");
    }
    Ok(())
}

fn read_all(folder: &Path) -> Result<Vec<PemFiles>> {
    let entries = fs::read_dir(folder).with_context(|| format!("reading {}", folder.display()))?;
    let visible = entries
        .flatten()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut folders: Vec<_> = visible.map(|entry| entry.path()).chain([folder.to_owned()]).collect();
    folders.retain(|folder| folder.join(CERTIFICATE).exists());
    folders.sort();
    ensure!(
        !folders.is_empty(),
        "there is no {CERTIFICATE} in {}, or in a folder in it",
        folder.display()
    );
    folders.into_iter().map(PemFiles::read).collect()
}

fn parse_all(files: &[PemFiles]) -> Result<Vec<Arc<CertifiedKey>>> {
    let provider = tls::provider();
    files
        .iter()
        .map(|pair| pair.parse(&provider).with_context(|| pair.folder.display().to_string()))
        .collect()
}

impl PemFiles {
    fn read(folder: PathBuf) -> Result<Self> {
        let read = |path: PathBuf| fs::read(&path).with_context(|| format!("reading {}", path.display()));
        Ok(Self {
            chain: read(folder.join(CERTIFICATE))?,
            key: read(folder.join(KEY))?,
            folder,
        })
    }

    fn parse(&self, provider: &CryptoProvider) -> Result<Arc<CertifiedKey>> {
        let chain = CertificateDer::pem_slice_iter(&self.chain)
            .collect::<Result<_, _>>()
            .context(CERTIFICATE)?;
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(&self.key)
            .ok()
            .with_context(|| format!("{KEY} holds no PEM key"))?;
        Ok(Arc::new(CertifiedKey::from_der(chain, key, provider)?))
    }
}

fn covers(certificate: &CertifiedKey, name: &ServerName<'_>) -> bool {
    let parsed = certificate.end_entity_cert().and_then(ParsedCertificate::try_from);
    parsed.is_ok_and(|parsed| verify_server_name(&parsed, name).is_ok())
}

impl ResolvesServerCert for Certificates {
    /// The first certificate that covers the name, or else the first of all.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.covering(&hello).or_else(|| self.0.read().first().cloned())
    }
}
