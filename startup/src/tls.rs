//! TLS connections between rayfleet's programs.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// The name in every control plane's certificate. Clients check it instead of the address, which may change.
pub const SERVER_NAME: &str = "control-plane.rayfleet";

/// How far certificates are backdated, so that they are valid on a machine whose clock is behind.
pub const CLOCK_SKEW: Duration = Duration::from_secs(3600);
/// The interval between HTTP/2 pings. A dead link is noticed after one interval and one timeout.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
pub const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// The name in the certificate of a member's agent.
pub fn agent_name(member: &str) -> String {
    format!("{member}.member.rayfleet")
}

/// The crypto provider, aws-lc-rs. ring has no post-quantum key exchange, and is so slow at P-384 that a large fleet
/// could not reconnect within its grace period.
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// The SHA-256 of `bytes`, in hex.
pub fn fingerprint(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The control plane's addresses, the CAs to trust, and this program's certificate and key, in PEM.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    pub addresses: Vec<String>,
    pub authority: String,
    /// The certificate and the key are empty for a caller that uses a bearer token.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub certificate: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
}

impl Credentials {
    /// These credentials without the certificate and the key.
    pub fn public(&self) -> Self {
        Self {
            addresses: self.addresses.clone(),
            authority: self.authority.clone(),
            ..Self::default()
        }
    }

    pub fn client_tls(&self, server_name: &str) -> ClientTlsConfig {
        let tls = ClientTlsConfig::new()
            .domain_name(server_name)
            .ca_certificate(Certificate::from_pem(&self.authority));
        if self.key.is_empty() {
            tls
        } else {
            tls.identity(Identity::from_pem(&self.certificate, &self.key))
        }
    }
}

/// A client config for servers outside the fleet. It trusts the CAs in a PEM file, or the system's for `None`.
pub fn external_client_config(authorities: Option<&Path>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = authorities {
        let mut read = || {
            CertificateDer::pem_file_iter(path)?.try_for_each(|authority| anyhow::Ok(roots.add(authority?)?))?;
            ensure!(!roots.is_empty(), "it holds no PEM certificate");
            Ok(())
        };
        read().with_context(|| path.display().to_string())?;
    } else {
        roots = system_roots();
    }
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

pub(crate) fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}
