//! `JoinApi`.

use rayfleet_proto::{JoinRequest, JoinResponse, join_api_server::JoinApi};
use rcgen::{CertificateSigningRequestParams, PublicKeyData};
use tonic::{Request, Response, Status};

use super::{Answer, Api};
use crate::authority;

#[tonic::async_trait]
impl JoinApi for Api {
    async fn join(&self, request: Request<JoinRequest>) -> Answer<JoinResponse> {
        let JoinRequest { secret, certificate_request, role } = request.into_inner();
        let role = role.parse().map_err(|()| Status::invalid_argument("role: must be member or gateway"))?;
        // This checks the request's signature, which proves that the caller holds the key.
        let key = CertificateSigningRequestParams::from_pem(&certificate_request)
            .map_err(|error| Status::invalid_argument(format!("certificate_request: {error}")))?
            .public_key;
        let key_id = authority::key_id(key.der_bytes());
        let name = self.fleet.call(move |fleet| Box::pin(fleet.join(secret, role, key_id))).await?;
        let certificate =
            self.authority.issue_client(role, &name, &key).map_err(|error| Status::internal(error.to_string()))?;
        let (authority, fleet_id) = (self.authority.certificate.clone(), self.fleet.fence(0).fleet_id);
        Ok(Response::new(JoinResponse { name, certificate, authority, fleet_id }))
    }
}
