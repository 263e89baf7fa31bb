//! TLS connections between rayfleet's programs.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, ServerTlsConfig};

/// The name in every control plane's certificate. Clients check it instead of the address, which may change.
pub const SERVER_NAME: &str = "control-plane.rayfleet";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A link whose packets vanish is noticed after one interval and one timeout.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
pub const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// The name in the certificate of a member's agent.
pub fn agent_name(member: &str) -> String {
    format!("{member}.member.rayfleet")
}

#[expect(deprecated, reason = "rustls would rather have a post-quantum provider; kube and tonic use this one")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// SHA-256, in hex.
pub fn fingerprint(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Where the control plane is, and how each side proves itself. Certificates and the key are PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub addresses: Vec<String>,
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    pub async fn connect(&self) -> Result<Channel> {
        connect_to_any(&self.addresses, |endpoint| endpoint.tls_config(self.client_tls(SERVER_NAME))).await
    }

    pub fn client_tls(&self, server_name: &str) -> ClientTlsConfig {
        ClientTlsConfig::new()
            .domain_name(server_name)
            .ca_certificate(Certificate::from_pem(&self.authority))
            .identity(Identity::from_pem(&self.certificate, &self.key))
    }

    /// It lets in only those whom the fleet's CA has signed for.
    pub fn server_tls(&self) -> ServerTlsConfig {
        ServerTlsConfig::new()
            .identity(Identity::from_pem(&self.certificate, &self.key))
            .client_ca_root(Certificate::from_pem(&self.authority))
            .timeout(CONNECT_TIMEOUT)
    }
}

/// Connects without a client certificate, to a control plane whose CA has the given fingerprint.
pub async fn connect_pinned(addresses: &[String], pin: &str) -> Result<Channel> {
    let algorithms = provider().signature_verification_algorithms;
    let verifier = Arc::new(PinnedAuthority { pin: pin.to_owned(), algorithms });
    let tls = ClientTlsConfig::new().domain_name(SERVER_NAME);
    connect_to_any(addresses, |endpoint| endpoint.tls_config_with_verifier(tls.clone(), verifier.clone())).await
}

async fn connect_to_any(
    addresses: &[String],
    secure: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>,
) -> Result<Channel> {
    let mut outcome = Err(anyhow!("no address of the control plane is known"));
    for address in addresses {
        let connect = async {
            let endpoint = Endpoint::from_shared(format!("https://{address}"))?
                .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
                .keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
            let channel = tokio::time::timeout(CONNECT_TIMEOUT, secure(endpoint)?.connect()).await;
            anyhow::Ok(channel.map_err(|_| anyhow!("no answer in {CONNECT_TIMEOUT:?}"))??)
        };
        outcome = connect.await.with_context(|| format!("cannot reach the control plane at {address}"));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Trusts the one certificate of the server's chain that matches the pin, then verifies as usual.
#[derive(Debug)]
struct PinnedAuthority {
    pin: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedAuthority {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let authority = chain.iter().find(|certificate| fingerprint(certificate) == self.pin);
        let mut roots = RootCertStore::empty();
        roots.add(authority.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots, chain, now, self.algorithms.all)?;
        verify_server_name(&leaf, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
