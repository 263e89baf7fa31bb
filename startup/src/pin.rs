//! Verifies a control plane's certificate, given only the fingerprint of its CA.

use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::tls::{fingerprint, provider};

/// Trusts the one certificate of the server's chain that matches the pin, then verifies as usual.
#[derive(Debug)]
pub struct PinnedAuthority {
    pin: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl PinnedAuthority {
    pub fn new(pin: &str) -> Self {
        Self {
            pin: pin.to_owned(),
            algorithms: provider().signature_verification_algorithms,
        }
    }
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
        // During a CA rotation, the chain has one certificate from each CA for the same server key.
        let key = ParsedCertificate::try_from(leaf)?.subject_public_key_info();
        let is_valid = |candidate: ParsedCertificate<'_>| {
            candidate.subject_public_key_info() == key
                && verify_server_cert_signed_by_trust_anchor(&candidate, &roots, &[], now, self.algorithms.all).is_ok()
                && verify_server_name(&candidate, name).is_ok()
        };
        if ![leaf]
            .into_iter()
            .chain(chain)
            .filter_map(|it| it.try_into().ok())
            .any(is_valid)
        {
            return Err(CertificateError::BadSignature.into());
        }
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
