//! The authenticated caller of an mTLS call.

use tonic::{Request, Status};

use crate::{join::Role, tls};

/// The identity in a verified client certificate.
#[derive(Clone, Debug)]
pub struct Caller {
    pub role: Role,
    pub name: String,
    /// The fingerprint of the caller's public key. It distinguishes callers that share a name: a gateway's replicas, or
    /// a member and the cluster that it replaced.
    pub key_id: String,
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        let caller = request
            .peer_certs()
            .and_then(|chain| Self::from_certificate(chain.first()?));
        caller.ok_or_else(|| Status::unauthenticated("this call needs a client certificate"))
    }

    pub fn require(self, role: Role) -> Result<Self, Status> {
        if self.role != role {
            return Err(Status::permission_denied(format!(
                "this call needs a certificate of the role {}",
                role.as_str()
            )));
        }
        Ok(self)
    }

    pub fn from_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let role = certificate.subject().iter_organization().next()?.as_str().ok()?;
        Some(Self {
            role: role.parse().ok()?,
            name: certificate
                .subject()
                .iter_common_name()
                .next()?
                .as_str()
                .ok()?
                .to_owned(),
            key_id: key_id(&certificate.public_key().subject_public_key.data),
        })
    }
}

pub fn key_id(public_key: &[u8]) -> String {
    tls::fingerprint(public_key)
}
