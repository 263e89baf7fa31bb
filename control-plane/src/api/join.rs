//! `JoinApi`.

use rayfleet_proto::{JoinRequest, JoinResponse, RenewRequest, RenewResponse, join_api_server::JoinApi};
use rayfleet_startup::{caller::key_id, join::Role, tls};
use rcgen::{CertificateSigningRequestParams, DnType, DnValue, PublicKeyData};
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply, internal, invalid, peer};
use crate::{
    core::{Command, FleetData},
    identity::YEAR,
};

const MAX_CLUSTER_ID_BYTES: usize = 128;

/// This checks the request's signature, which proves that it was made with that key.
fn key_of(certificate_request: &str) -> Result<rcgen::PublicKey, Status> {
    let parsed = CertificateSigningRequestParams::from_pem(certificate_request);
    Ok(parsed
        .map_err(|error| invalid(format!("certificate_request: {error}")))?
        .public_key)
}

fn check_succession(succession: &str, from: &str, to: &str) -> Result<(), Status> {
    let request = CertificateSigningRequestParams::from_pem(succession);
    let request = request.map_err(|error| invalid(format!("succession: {error}")))?;
    let named = request.params.distinguished_name.get(&DnType::CommonName);
    if key_id(request.public_key.der_bytes()) != from || named != Some(&DnValue::from(to)) {
        return Err(Status::unauthenticated(
            "succession: it does not lead from the trusted key to this one",
        ));
    }
    Ok(())
}

impl Api {
    /// Returns a certificate for a trusted key, and the name of the key's holder.
    fn certify(&self, id: &str, key: &rcgen::PublicKey) -> Result<(String, String), Status> {
        let holder = self.fleet.published.trust.key(id, &key_id(key.der_bytes()))?;
        let role = holder.grants[0].role;
        // A person's config may lie unused for months.
        let lifetime = if role == Role::Admin {
            YEAR
        } else {
            self.settings.certificate_lifetime
        };
        Ok((
            self.authority
                .issue(role, &holder.name, id, key, lifetime)
                .map_err(internal)?,
            holder.name,
        ))
    }

    async fn is_join_secret(&self, secret: &str) -> Result<bool, Status> {
        let id = tls::fingerprint(secret.as_bytes());
        if id == tls::fingerprint(self.authority.replica_secret.as_bytes()) {
            return Ok(true);
        }
        let is_known = move |data: &FleetData, _| Ok(data.credentials.join_token(&id).is_some());
        Ok(self.fleet.query(is_known).await?)
    }

    /// The response has either a certificate, or the key that the caller must prove it has had.
    async fn recertify(&self, request: RenewRequest) -> Result<RenewResponse, Status> {
        let mut response = RenewResponse::default();
        if request.certificate_request.is_empty() {
            return Ok(response);
        }
        let key = key_of(&request.certificate_request)?;
        let new_key = key_id(key.der_bytes());
        let id = if request.id.is_empty() {
            new_key.clone()
        } else {
            request.id.clone()
        };
        let trusted_key = self.fleet.published.trust.trusted_key(&id);
        if let Some(trusted_key) = trusted_key.filter(|trusted| *trusted != new_key && !request.id.is_empty()) {
            if request.succession.is_empty() {
                response.trusted_key = trusted_key;
                return Ok(response);
            }
            check_succession(&request.succession, &trusted_key, &new_key)?;
            let replace = Command::ReplaceKey {
                id: id.clone(),
                from: trusted_key,
                to: new_key,
            };
            self.fleet.command("", replace).await?;
        }
        (response.certificate, _) = self.certify(&id, &key)?;
        Ok(response)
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
                self.fleet
                    .command("", Command::TrustReplica { key_id: key_id.clone() })
                    .await?;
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
                            key_id: key_id.clone(),
                            cluster_id,
                        },
                    )
                    .await?;
            }
            _ => return Err(invalid("role: must be member or gateway")),
        }
        let (certificate, name) = self.certify(&key_id, &key)?;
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
        // Callers behind one load balancer share an address, so the limit must never stop a token that is good.
        if let Err(refusal) = self.failed_joins.check(address)
            && !self.is_join_secret(&request.get_ref().secret).await?
        {
            return Err(refusal);
        }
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
        let response = self.recertify(request.into_inner()).await;
        let response = response.inspect_err(|_| self.refused_peers.record(address, "its key is not trusted"))?;
        Ok(Response::new(RenewResponse {
            authority: self.authority.bundle.clone(),
            addresses: self.settings.addresses.clone(),
            ..response
        }))
    }
}
