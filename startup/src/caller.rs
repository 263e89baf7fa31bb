//! The authenticated caller of an mTLS call.

use crate::{join::Role, tls};

/// The identity in a verified client certificate.
#[derive(Clone, Debug)]
pub struct Caller {
    pub role: Role,
    pub name: String,
    /// The fingerprint of the key that the caller joined with. It distinguishes callers that share a name: a gateway's
    /// replicas, or a member and the cluster that it replaced.
    pub id: String,
    /// The fingerprint of the caller's present key.
    pub key_id: String,
}

impl Caller {
    pub fn from_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let role = certificate.subject().iter_organization().next()?.as_str().ok()?;
        let key_id = key_id(&certificate.public_key().subject_public_key.data);
        let id = match certificate.subject().iter_organizational_unit().next() {
            Some(unit) => unit.as_str().ok()?.to_owned(),
            None => key_id.clone(),
        };
        Some(Self {
            role: role.parse().ok()?,
            name: certificate
                .subject()
                .iter_common_name()
                .next()?
                .as_str()
                .ok()?
                .to_owned(),
            id,
            key_id,
        })
    }
}

pub fn key_id(public_key: &[u8]) -> String {
    tls::fingerprint(public_key)
}
