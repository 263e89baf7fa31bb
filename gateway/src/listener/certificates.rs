//! The listener's TLS certificates: chosen by SNI, and reloaded when their files change.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use rayfleet_startup::tls;
use rustls::{
    ServerConfig,
    client::verify_server_name,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

/// Polling also follows the symbolic links by which Kubernetes swaps a mounted Secret.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

#[derive(Debug)]
struct Resolver(RwLock<Vec<Arc<CertifiedKey>>>);

/// The contents of one folder's two files.
#[derive(PartialEq)]
struct PemFiles {
    folder: PathBuf,
    chain: Vec<u8>,
    key: Vec<u8>,
}

/// An acceptor that serves the certificates in `folder`, and reloads them for as long as it exists.
pub fn acceptor(folder: PathBuf) -> Result<TlsAcceptor> {
    let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let files = read_all(&folder)?;
    let resolver = Arc::new(Resolver(parse_all(&files)?.into()));
    let weak_resolver = Arc::downgrade(&resolver);
    thread::spawn(move || reload_forever(&weak_resolver, &folder, files));
    let mut config = builder.with_no_client_auth().with_cert_resolver(resolver);
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn reload_forever(resolver: &Weak<Resolver>, folder: &Path, mut in_use: Vec<PemFiles>) {
    let mut last_error = None;
    while let Some(resolver) = resolver.upgrade() {
        let cause = reload(&resolver, folder, &mut in_use)
            .err()
            .map(|error| format!("{error:#}"));
        if cause.is_some() && cause != last_error {
            tracing::error!(cause, "keeping the certificates that are in use");
        }
        last_error = cause;
        thread::sleep(RELOAD_INTERVAL);
    }
}

fn reload(resolver: &Resolver, folder: &Path, in_use: &mut Vec<PemFiles>) -> Result<()> {
    let files = read_all(folder)?;
    if files != *in_use {
        let certificates = parse_all(&files)?;
        *resolver.0.write() = certificates;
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

impl ResolvesServerCert for Resolver {
    /// The first certificate that covers the name, or else the first of all.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let all = self.0.read();
        let matching = name.and_then(|name| all.iter().find(|certificate| covers(certificate, &name)));
        matching.or(all.first()).cloned()
    }
}
