//! An agent or a gateway changes its key at each renewal, so that an old copy of its identity stops working.

use anyhow::{Context, Result};
use rayfleet_proto::{RenewRequest, RenewResponse};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::{
    caller::{Caller, key_id},
    join::{self, Identity},
    renewal::request_renewal,
    tls::Credentials,
};

/// At the default lifetime, these reach back for more than a year and a half.
const MAX_EARLIER_KEYS: usize = 256;

/// The keys of an identity beside the one in use, in PEM.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SpareKeys {
    /// It is saved before the control plane hears of it, so that a crash cannot lose the only key that is trusted.
    pub next: Option<String>,
    /// Newest first. A store that is restored from a backup trusts one of these.
    earlier: Vec<String>,
}

impl SpareKeys {
    pub fn is_empty(&self) -> bool {
        self.next.is_none() && self.earlier.is_empty()
    }
}

fn succession(trusted: &KeyPair, new: &KeyPair) -> Result<String> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, key_id(new.der_bytes()));
    Ok(params.serialize_request(trusted)?.pem()?)
}

impl Identity {
    /// This identity with a new certificate, which is for its next key if it has one.
    pub(crate) async fn renewed(&self, channel: Channel) -> Result<Self> {
        let pem = self.spare_keys.next.as_ref().unwrap_or(&self.credentials.key);
        let key = KeyPair::from_pem(pem)?;
        let (_, certificate) = x509_parser::pem::parse_x509_pem(self.credentials.certificate.as_bytes())?;
        let caller = Caller::from_certificate(&certificate.contents).context("the certificate cannot be read")?;
        let mut request = RenewRequest {
            certificate_request: join::signing_request(&key)?,
            id: caller.id,
            succession: String::new(),
        };
        let mut response = request_renewal(channel.clone(), request.clone()).await?;
        if !response.trusted_key.is_empty() {
            request.succession = succession(&self.key_with_id(&response.trusted_key)?, &key)?;
            response = request_renewal(channel, request).await?;
        }
        let RenewResponse {
            certificate,
            authority,
            addresses,
            ..
        } = response;

        let mut renewed = self.clone();
        renewed.credentials = Credentials {
            addresses,
            authority,
            certificate,
            key: pem.clone(),
        };
        if renewed.spare_keys.next.take().is_some() {
            renewed.spare_keys.earlier.insert(0, self.credentials.key.clone());
            renewed.spare_keys.earlier.truncate(MAX_EARLIER_KEYS);
        }
        Ok(renewed)
    }

    fn key_with_id(&self, id: &str) -> Result<KeyPair> {
        let own = [&self.credentials.key].into_iter().chain(&self.spare_keys.earlier);
        let mut keys = own.filter_map(|pem| KeyPair::from_pem(pem).ok());
        keys.find(|key| key_id(key.der_bytes()) == id).context(
            "the control plane trusts a key that this identity does not have, so someone else has renewed a copy of it. \
             Revoke it, delete the saved identity, and join with a new token",
        )
    }
}
