//! Decides whether a certificate is that of one of the fleet's gateways or members.

use std::{collections::HashSet, sync::Arc, time::Duration};

use rayfleet_startup::{caller::Caller, join::Role};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use tokio::sync::watch;

/// The same checks hold whichever side has dialled.
#[derive(Debug)]
pub struct PeerVerifier {
    /// Checks the chain and the signatures. Every certificate of the fleet is a client's.
    pub chain: Arc<dyn ClientCertVerifier>,
    pub role: Role,
    pub revoked: watch::Receiver<HashSet<String>>,
    /// When this program's own certificate was issued.
    pub last_renewal: UnixTime,
}

impl PeerVerifier {
    /// A certificate that has expired since our own last renewal still counts, since the control plane may have been
    /// down all that time. While it is up we renew, so one that is not renewed stops working a little late.
    fn verify(&self, leaf: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
        let (_, parsed) = x509_parser::parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
        let expiry = u64::try_from(parsed.validity().not_after.timestamp()).unwrap_or_default();
        let expiry = UnixTime::since_unix_epoch(Duration::from_secs(expiry));
        let time = now.min(expiry.max(self.last_renewal));
        self.chain.verify_client_cert(leaf, &[], time)?;
        match Caller::from_certificate(leaf) {
            Some(peer) if self.revoked.borrow().contains(&peer.id) => Err(CertificateError::Revoked.into()),
            Some(peer) if peer.role == self.role => Ok(()),
            _ => Err(CertificateError::InvalidPurpose.into()),
        }
    }
}

macro_rules! check_signatures_with_chain {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.chain.verify_tls12_signature(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.chain.verify_tls13_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.chain.supported_verify_schemes()
        }
    };
}

impl ClientCertVerifier for PeerVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, now).map(|()| ClientCertVerified::assertion())
    }

    check_signatures_with_chain!();
}

/// The host name plays no part. Whoever wants one member compares the name in the certificate's subject.
impl ServerCertVerifier for PeerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(leaf, now).map(|()| ServerCertVerified::assertion())
    }

    check_signatures_with_chain!();
}
