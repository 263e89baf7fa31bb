//! `AdminApi`.

use bytes::Bytes;
use futures::{StreamExt, stream};
use rayfleet_proto::{admin_api_server::AdminApi, *};
use tonic::{Request, Response};

use super::{Answer, Api, Stream, internal, invalid, open, up_to_a_year};
use crate::{
    access::Grant,
    clock,
    store::{
        backup,
        records::{AuthorityRecord, IdentityRecord},
    },
};

const MAX_NAME_BYTES: usize = 128;
const BACKUP_PART_BYTES: usize = 1 << 20;

#[tonic::async_trait]
impl AdminApi for Api {
    async fn create_api_token(&self, request: Request<CreateApiTokenRequest>) -> Answer<CreateApiTokenResponse> {
        let (caller, CreateApiTokenRequest { name, role, namespaces, ttl }) = open(request)?;
        let role = role.parse().map_err(|()| invalid("role: must be admin, editor or viewer"))?;
        let grant = Grant { role, namespaces };
        let mut problems = grant.problems();
        let is_plain = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic());
        problems.require(
            is_plain,
            "name",
            format_args!("must be 1 to {MAX_NAME_BYTES} ASCII characters, with no space"),
        );
        problems.into_result().map_err(super::validation::of_fields)?;
        let expires = clock::now() + up_to_a_year("ttl", ttl)?;
        let record = IdentityRecord { name, grant, created: clock::now(), expires: Some(expires) };
        let secret = self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.create_api_token(record))).await?;
        Ok(Response::new(CreateApiTokenResponse {
            token: self.reveal(secret),
            expire_time: Some(clock::timestamp(expires)),
        }))
    }

    async fn list_identities(&self, _: Request<ListIdentitiesRequest>) -> Answer<ListIdentitiesResponse> {
        let identities = self.fleet.with(|fleet| Ok(fleet.identities())).await?;
        Ok(Response::new(ListIdentitiesResponse { identities }))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Answer<RevokeResponse> {
        let (caller, RevokeRequest { subject }) = open(request)?;
        let revoked = self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.revoke(subject))).await?;
        Ok(Response::new(RevokeResponse { revoked }))
    }

    async fn reset_member(&self, request: Request<ResetMemberRequest>) -> Answer<ResetMemberResponse> {
        let (caller, ResetMemberRequest { name }) = open(request)?;
        self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.reset_member(name))).await?;
        Ok(Response::new(ResetMemberResponse {}))
    }

    async fn rotate_authority(&self, request: Request<RotateAuthorityRequest>) -> Answer<RotateAuthorityResponse> {
        let (caller, RotateAuthorityRequest { certificate, key, overlap }) = open(request)?;
        let (until, seal) = (clock::now() + up_to_a_year("overlap", overlap)?, &self.settings.seal);
        let authority = match (&*certificate, &*key) {
            ("", "") => AuthorityRecord::generate(seal).map_err(internal)?,
            _ => AuthorityRecord::supplied(&certificate, &key, seal).map_err(invalid)?,
        };
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.rotate_authority(authority, until))).await?;
        Ok(Response::new(RotateAuthorityResponse { overlap_end_time: Some(clock::timestamp(until)) }))
    }

    type BackupStream = Stream<BackupResponse>;

    async fn backup(&self, request: Request<BackupRequest>) -> Answer<Self::BackupStream> {
        tracing::info!(by = open(request)?.0.actor, "taking a backup");
        let (stored, unsealed) = (self.fleet.store.read().await?, !self.settings.seal.is_present());
        let encoded = tokio::task::spawn_blocking(|| backup::encode(stored, clock::now())).await;
        let file = Bytes::from(encoded.map_err(internal)?.map_err(internal)?);
        let parts = stream::iter((0..file.len()).step_by(BACKUP_PART_BYTES)).map(move |start| {
            Ok(BackupResponse { part: file[start..file.len().min(start + BACKUP_PART_BYTES)].to_vec(), unsealed })
        });
        Ok(Response::new(parts.boxed()))
    }

    async fn list_differences(&self, _: Request<ListDifferencesRequest>) -> Answer<ListDifferencesResponse> {
        self.fleet.with(|fleet| Ok(fleet.differences())).await.map(Response::new)
    }
}
