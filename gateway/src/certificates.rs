//! The certificates that clients are shown: chosen by the name that they ask for, and read again when they change.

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

/// Polling also follows the links by which Kubernetes swaps a mounted Secret.
const PERIOD: Duration = Duration::from_secs(2);
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

#[derive(Debug)]
struct Certificates(RwLock<Vec<Arc<CertifiedKey>>>);

/// A folder, with its certificate chain and its key.
type Files = Vec<(PathBuf, Vec<u8>, Vec<u8>)>;

pub fn follow(folder: PathBuf) -> Result<TlsAcceptor> {
    let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let (provider, files) = (tls::provider(), read(&folder)?);
    let certificates = Arc::new(Certificates(parse(&files, &provider)?.into()));
    let followed = Arc::downgrade(&certificates);
    thread::spawn(move || keep_fresh(&followed, &folder, files, &provider));
    let mut config = builder.with_no_client_auth().with_cert_resolver(certificates);
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn keep_fresh(certificates: &Weak<Certificates>, folder: &Path, mut in_use: Files, provider: &CryptoProvider) {
    let mut complaint = None;
    while let Some(certificates) = certificates.upgrade() {
        let outcome = read(folder).and_then(|files| {
            if files != in_use {
                (*certificates.0.write(), in_use) = (parse(&files, provider)?, files);
                tracing::info!(count = in_use.len(), "the certificates have changed");
            }
            Ok(())
        });
        let cause = outcome.err().map(|error| format!("{error:#}"));
        if cause.is_some() && cause != complaint {
            tracing::error!(cause, "keeping the certificates that are in use");
        }
        complaint = cause;
        thread::sleep(PERIOD);
    }
}

fn read(folder: &Path) -> Result<Files> {
    let entries = fs::read_dir(folder).with_context(|| format!("reading {}", folder.display()))?;
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut folders: Vec<_> = visible.map(|entry| entry.path()).chain([folder.to_owned()]).collect();
    folders.retain(|folder| folder.join(CERTIFICATE).exists());
    folders.sort();
    ensure!(!folders.is_empty(), "there is no {CERTIFICATE} in {}, or in a folder in it", folder.display());
    let contents = |path: PathBuf| fs::read(&path).with_context(|| format!("reading {}", path.display()));
    folders.into_iter().map(|it| Ok((it.clone(), contents(it.join(CERTIFICATE))?, contents(it.join(KEY))?))).collect()
}

fn parse(files: &Files, provider: &CryptoProvider) -> Result<Vec<Arc<CertifiedKey>>> {
    let pair = |chain, key| {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().context(CERTIFICATE)?;
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok().with_context(|| format!("{KEY} holds no PEM key"))?;
        anyhow::Ok(Arc::new(CertifiedKey::from_der(chain, key, provider)?))
    };
    files.iter().map(|(folder, chain, key)| pair(chain, key).with_context(|| folder.display().to_string())).collect()
}

impl ResolvesServerCert for Certificates {
    /// The first that covers the name, or else the first of all.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let covers = |pair: &&Arc<CertifiedKey>| {
            let parsed = pair.end_entity_cert().and_then(ParsedCertificate::try_from).ok();
            parsed.zip(name.as_ref()).is_some_and(|(parsed, name)| verify_server_name(&parsed, name).is_ok())
        };
        let all = self.0.read();
        all.iter().find(covers).or(all.first()).cloned()
    }
}
