//! The fleet's certificate authority, or two of them while one replaces the other.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use rayfleet_proto::Position;
use rayfleet_startup::{
    certificates::Certificates,
    join::Role,
    tls::{self, CLOCK_SKEW, Credentials},
};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, UnixTime},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use time::OffsetDateTime;
use tokio_rustls::TlsAcceptor;

use super::Seal;
use crate::store::records::{AuthorityRecord, Root};

pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

struct Signer {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

pub struct Authority {
    newest: Signer,
    outgoing: Option<Signer>,
    /// The certificates of both, in PEM.
    pub bundle: String,
    /// Only a holder of the CA's key can know this. A replica shows it to have the key in its `admin.yaml` trusted.
    pub replica_secret: String,
}

#[derive(Debug)]
struct ServerCertificates {
    fleets: Arc<CertifiedKey>,
    own: Option<Arc<Certificates>>,
}

impl ResolvesServerCert for ServerCertificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = self.own.as_ref().and_then(|own| own.covering(&hello));
        Some(own.unwrap_or_else(|| self.fleets.clone()))
    }
}

fn params(name: &str, hosts: Vec<String>, lifetime: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - CLOCK_SKEW, now + lifetime);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

impl Signer {
    fn new(certificate: &str, key: &str) -> Result<Self> {
        let key = KeyPair::from_pem(key)
            .ok()
            .context("the CA's key is not an ECDSA, Ed25519 or RSA key in PKCS #8 PEM")?;
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).context("the CA's certificate")?;
        let parsed = pem.parse_x509().context("the CA's certificate")?;
        ensure!(parsed.is_ca(), "the certificate is not a CA's");
        ensure!(
            *parsed.public_key().subject_public_key.data == *key.der_bytes(),
            "the key is not that certificate's"
        );
        Ok(Self {
            issuer: Issuer::from_ca_cert_pem(certificate, key)?,
            certificate: pem.contents.into(),
        })
    }

    /// Name constraints, or a subject that repeats a field, would otherwise lock everyone out.
    fn check_issued_certificate(&self) -> Result<()> {
        ensure!(
            x509_parser::parse_x509_certificate(&self.certificate)?
                .1
                .validity()
                .is_valid(),
            "it is not valid now"
        );
        let (names, mut roots) = (
            vec![
                tls::SERVER_NAME.to_owned(),
                tls::agent_name("any"),
                "localhost".into(),
                "127.0.0.1".into(),
            ],
            RootCertStore::empty(),
        );
        roots.add(self.certificate.clone())?;
        let trial = params("trial", names, YEAR)?.signed_by(&KeyPair::generate()?, &self.issuer)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?;
        Ok(verifier
            .verify_client_cert(trial.der(), &[], UnixTime::now())
            .map(drop)?)
    }
}

impl AuthorityRecord {
    pub fn generate(seal: &Seal) -> Result<Self> {
        let key = KeyPair::generate()?;
        // Each has a name of its own, since some clients look no further to tell two apart.
        let mut params = params(
            &format!("rayfleet CA {:08x}", rand::random::<u32>()),
            Vec::new(),
            10 * YEAR,
        )?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        Self::supplied(&params.self_signed(&key)?.pem(), &key.serialize_pem(), seal)
    }

    pub fn supplied(certificate: &str, key: &str, seal: &Seal) -> Result<Self> {
        // It is sent to everyone, so it must not bring along a key that was in the same file.
        ensure!(
            certificate.matches("-----BEGIN").count() == 1,
            "the CA's certificate must be exactly one PEM block"
        );
        Signer::new(certificate, key)?
            .check_issued_certificate()
            .context("certificates from this CA would not be accepted")?;
        Ok(Self {
            certificate: format!("{}\n", certificate.trim()),
            key: seal.seal(key)?,
        })
    }
}

impl Root {
    pub fn open_authority(&self, seal: &Seal) -> Result<Authority> {
        Authority::load(
            &self.authority,
            self.outgoing.as_ref().map(|outgoing| &outgoing.authority),
            seal,
        )
    }

    /// Seals the keys that were stored plain, or before there was a key file.
    pub fn seal(&mut self, seal: &Seal) -> Result<()> {
        for record in self
            .outgoing
            .iter_mut()
            .map(|it| &mut it.authority)
            .chain([&mut self.authority])
        {
            if !seal.is_current(&record.key) {
                record.key = seal.seal(&seal.unseal(&record.key)?)?;
            }
        }
        Ok(())
    }
}

impl Authority {
    pub fn load(newest: &AuthorityRecord, outgoing: Option<&AuthorityRecord>, seal: &Seal) -> Result<Self> {
        let signer = |record: &AuthorityRecord| Signer::new(&record.certificate, &seal.unseal(&record.key)?);
        Ok(Self {
            newest: signer(newest)?,
            outgoing: outgoing.map(signer).transpose()?,
            bundle: outgoing
                .into_iter()
                .chain([newest])
                .map(|record| record.certificate.as_str())
                .collect(),
            replica_secret: tls::fingerprint(format!("replica {}", seal.unseal(&newest.key)?).as_bytes()),
        })
    }

    /// The fingerprint that tokens carry.
    pub fn pin(&self) -> String {
        tls::fingerprint(&self.newest.certificate)
    }

    /// A message authentication code that only a holder of the CA's key can make.
    pub fn proof_of(&self, position: Position) -> String {
        hex::encode(hmac::sign(&self.position_key(), position.to_string().as_bytes()))
    }

    pub fn is_proof_of(&self, position: Position, proof: &str) -> bool {
        let proof = hex::decode(proof).unwrap_or_default();
        hmac::verify(&self.position_key(), position.to_string().as_bytes(), &proof).is_ok()
    }

    fn position_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.replica_secret.as_bytes())
    }

    /// The credentials with which the control plane probes copies through their members' ingresses, as a gateway would.
    pub fn prober_credentials(&self) -> Result<Credentials> {
        let key = KeyPair::generate()?;
        Ok(Credentials {
            addresses: Vec::new(),
            authority: self.bundle.clone(),
            certificate: self.issue(Role::Gateway, tls::SERVER_NAME, tls::SERVER_NAME, &key, 10 * YEAR)?,
            key: key.serialize_pem(),
        })
    }

    /// `id` stays the same when the holder's key changes.
    pub fn issue(
        &self,
        role: Role,
        name: &str,
        id: &str,
        key: &impl PublicKeyData,
        lifetime: Duration,
    ) -> Result<String> {
        // Gateways call a member's agent too.
        let is_server = role == Role::Member;
        let mut params = params(
            name,
            is_server.then(|| tls::agent_name(name)).into_iter().collect(),
            lifetime,
        )?;
        params.distinguished_name.push(DnType::OrganizationName, role.as_str());
        params.distinguished_name.push(DnType::OrganizationalUnitName, id);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
            .extended_key_usages
            .extend(is_server.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        Ok(params.signed_by(key, &self.newest.issuer)?.pem())
    }

    /// The acceptor's key never leaves this process. `hosts` are for clients that check the address.
    /// A client that asks for a name which one of `own` covers gets that certificate instead.
    pub fn acceptor(&self, hosts: &[String], own: Option<Arc<Certificates>>) -> Result<TlsAcceptor> {
        let key = KeyPair::generate()?;
        let fixed = [tls::SERVER_NAME, "localhost", "127.0.0.1"].map(str::to_owned);
        let mut params = params(tls::SERVER_NAME, [&fixed, hosts].concat(), 10 * YEAR)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The outgoing CA's comes first, since everyone trusts that. A client with only a pin finds its own in the rest.
        let (mut chain, mut roots) = (Vec::new(), RootCertStore::empty());
        for signer in self.outgoing.iter().chain([&self.newest]) {
            chain.extend([
                params.signed_by(&key, &signer.issuer)?.into(),
                signer.certificate.clone(),
            ]);
            roots.add(signer.certificate.clone())?;
        }
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).allow_unauthenticated();
        let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let mut config = builder
            .with_client_cert_verifier(clients.build()?)
            .with_cert_resolver(Arc::new(ServerCertificates {
                fleets: CertifiedKey::from_der(chain, key.into(), &tls::provider())?.into(),
                own,
            }));
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

#[cfg(test)]
mod tests {
    use rustls::{HandshakeKind, NamedGroup};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_link_agrees_on_a_post_quantum_key_at_the_first_try() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let seal = Seal::open(None, folder.path())?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let authority = Authority::load(&AuthorityRecord::generate(&seal)?, None, &seal)?;
        let (addresses, bundle) = (vec![listener.local_addr()?.to_string()], authority.bundle.clone());
        let credentials = Credentials {
            addresses,
            authority: bundle,
            ..Credentials::default()
        };
        let accept = async {
            Ok(authority
                .acceptor(&[], None)?
                .accept(listener.accept().await?.0)
                .await?)
        };
        let (stream, _channel) = tokio::try_join!(accept, credentials.connect())?;
        let (_, session) = stream.get_ref();
        assert_eq!(
            session.negotiated_key_exchange_group().map(|it| it.name()),
            Some(NamedGroup::X25519MLKEM768)
        );
        assert_eq!(
            session.handshake_kind(),
            Some(HandshakeKind::Full),
            "the client has guessed another group"
        );
        Ok(())
    }
}
