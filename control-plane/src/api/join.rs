//! `JoinApi`.

use rayfleet_proto::{JoinRequest, JoinResponse, RenewRequest, RenewResponse, join_api_server::JoinApi};
use rayfleet_startup::{caller::key_id, join::Role, tls};
use rcgen::{CertificateSigningRequestParams, PublicKeyData};
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply, internal, invalid, peer};
use crate::{core::Command, identity::YEAR};

const MAX_CLUSTER_ID_BYTES: usize = 128;

/// This checks the request's signature, which proves that it was made with that key.
fn key_of(certificate_request: &str) -> Result<rcgen::PublicKey, Status> {
    let parsed = CertificateSigningRequestParams::from_pem(certificate_request);
    Ok(parsed
        .map_err(|error| invalid(format!("certificate_request: {error}")))?
        .public_key)
}

impl Api {
    /// Returns a certificate for a trusted key, and the name of the key's holder.
    fn certify(&self, key: &rcgen::PublicKey) -> Result<(String, String), Status> {
        let holder = self.fleet.published.trust.key(&key_id(key.der_bytes()))?;
        let role = holder.grants[0].role;
        // A person's config may lie unused for months.
        let lifetime = if role == Role::Admin {
            YEAR
        } else {
            self.settings.certificate_lifetime
        };
        Ok((
            self.authority
                .issue(role, &holder.name, key, lifetime)
                .map_err(internal)?,
            holder.name,
        ))
    }

    async fn enroll(&self, request: JoinRequest) -> Result<JoinResponse, Status> {
        let JoinRequest {
            secret,
            certificate_request,
            role,
            cluster_id,
        } = request;
        let key = key_of(&certificate_request)?;
        let token_id = tls::fingerprint(secret.as_bytes());
        let key_id = key_id(key.der_bytes());
        match role.parse() {
            Ok(Role::Admin) if token_id == tls::fingerprint(self.authority.replica_secret.as_bytes()) => {
                self.fleet.command("", Command::TrustReplica { key_id }).await?;
            }
            Ok(Role::Member) if !(1..=MAX_CLUSTER_ID_BYTES).contains(&cluster_id.len()) => {
                return Err(invalid(format!(
                    "cluster_id: must have 1 to {MAX_CLUSTER_ID_BYTES} bytes"
                )));
            }
            Ok(role @ (Role::Member | Role::Gateway)) => {
                self.fleet
                    .command(
                        "",
                        Command::Join {
                            token_id,
                            role,
                            key_id,
                            cluster_id,
                        },
                    )
                    .await?;
            }
            _ => return Err(invalid("role: must be member or gateway")),
        }
        let (certificate, name) = self.certify(&key)?;
        Ok(JoinResponse {
            name,
            certificate,
            authority: self.authority.bundle.clone(),
            fleet_id: self.fleet.published.fence(0).fleet_id,
        })
    }
}

#[tonic::async_trait]
impl JoinApi for Api {
    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let address = peer(&request)?.address;
        self.failed_joins.check(address)?;
        self.enroll(request.into_inner())
            .await
            .map(Response::new)
            .inspect_err(|refusal| match refusal.code() {
                Code::Unauthenticated | Code::InvalidArgument => {
                    self.failed_joins.record(address);
                    self.refused_peers.record(address, "its join token was refused");
                }
                Code::FailedPrecondition => self
                    .refused_peers
                    .record(address, "it is another cluster than its member is bound to"),
                _ => {}
            })
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let address = peer(&request)?.address;
        let mut certificate = String::new();
        if !request.get_ref().certificate_request.is_empty() {
            let certified = self.certify(&key_of(&request.get_ref().certificate_request)?);
            (certificate, _) =
                certified.inspect_err(|_| self.refused_peers.record(address, "its key is not trusted"))?;
        }
        let authority = self.authority.bundle.clone();
        let addresses = self.settings.addresses.clone();
        Ok(Response::new(RenewResponse {
            certificate,
            authority,
            addresses,
        }))
    }
}
