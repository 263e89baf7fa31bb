//! The fleet's certificate authority.

use anyhow::{Context, Result};
pub use rayfleet_startup::caller::{Caller, key_id};
use rayfleet_startup::{
    join::Role,
    tls::{self, Credentials},
};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use time::{Duration, OffsetDateTime};
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::store::records::AuthorityRecord;

const LIFETIME: Duration = Duration::days(3650);
/// A certificate must already be valid on a machine whose clock is behind.
const CLOCK_SKEW: Duration = Duration::hours(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
    /// The certificate's fingerprint, for join tokens.
    pub pin: String,
}

fn params(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = OffsetDateTime::now_utc() - CLOCK_SKEW;
    params.not_after = params.not_before + LIFETIME;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

impl Authority {
    pub fn generate() -> Result<AuthorityRecord> {
        let key = KeyPair::generate()?;
        let mut params = params("rayfleet CA", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        Ok(AuthorityRecord { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn load(record: &AuthorityRecord) -> Result<Self> {
        let load = || {
            let (_, pem) = x509_parser::pem::parse_x509_pem(record.certificate.as_bytes())?;
            let issuer = Issuer::from_ca_cert_pem(&record.certificate, KeyPair::from_pem(&record.key)?)?;
            anyhow::Ok(Self { issuer, certificate: record.certificate.clone(), pin: tls::fingerprint(&pem.contents) })
        };
        load().context("reading the CA from the store")
    }

    pub fn issue_client(&self, role: Role, name: &str, key: &impl PublicKeyData) -> Result<String> {
        // Gateways call a member's agent too.
        let is_server = role == Role::Member;
        let mut params = params(name, is_server.then(|| tls::agent_name(name)).into_iter().collect())?;
        params.distinguished_name.push(DnType::OrganizationName, role.as_str());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend(is_server.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    pub fn issue_admin(&self, addresses: Vec<String>) -> Result<Credentials> {
        let key = KeyPair::generate()?;
        let certificate = self.issue_client(Role::Admin, "admin", &key)?;
        Ok(Credentials { addresses, authority: self.certificate.clone(), certificate, key: key.serialize_pem() })
    }

    /// TLS with a key that lives only as long as this process. `hosts` are for clients that check the address.
    pub fn server_tls(&self, hosts: impl Iterator<Item = String>) -> Result<ServerTlsConfig> {
        let key = KeyPair::generate()?;
        let hosts = [tls::SERVER_NAME, "localhost", "127.0.0.1"].map(str::to_owned).into_iter().chain(hosts).collect();
        let mut params = params(tls::SERVER_NAME, hosts)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The CA goes along, because a program that joins has only its pin.
        let chain = params.signed_by(&key, &self.issuer)?.pem() + &self.certificate;
        Ok(ServerTlsConfig::new()
            .identity(Identity::from_pem(chain, key.serialize_pem()))
            .client_ca_root(Certificate::from_pem(&self.certificate))
            .client_auth_optional(true)
            .timeout(std::time::Duration::from_secs(10)))
    }
}
