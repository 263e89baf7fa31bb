//! Joining the fleet, and the identity that an agent or a gateway keeps afterwards.

use anyhow::{Context, Result};
use rayfleet_proto::{Fence, JoinRequest, JoinResponse, join_api_client::JoinApiClient};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::{connect, files, reconnect::Reconnect, rotation::SpareKeys, tls::Credentials, token::JoinToken};

const FORMAT: u32 = 1;

/// What a caller may do. A certificate holds the role in its subject's organization.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Admin,
    Editor,
    Viewer,
    /// Calls services through a gateway, and has no rights in the control plane.
    Client,
    Member,
    Gateway,
}

impl std::str::FromStr for Role {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        [
            Self::Admin,
            Self::Editor,
            Self::Viewer,
            Self::Client,
            Self::Member,
            Self::Gateway,
        ]
        .into_iter()
        .find(|role| role.as_str() == text)
        .ok_or(())
    }
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Editor => "editor",
            Self::Viewer => "viewer",
            Self::Client => "client",
            Self::Member => "member",
            Self::Gateway => "gateway",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub name: String,
    pub fleet_id: String,
    pub credentials: Credentials,
    #[serde(default, skip_serializing_if = "SpareKeys::is_empty")]
    pub spare_keys: SpareKeys,
}

impl Identity {
    /// The initial fence, which accepts any message from this fleet.
    pub fn initial_fence(&self) -> Fence {
        Fence {
            fleet_id: self.fleet_id.clone(),
            ..Fence::default()
        }
    }
}

/// Where a program keeps its identity between runs.
pub trait IdentityStore {
    /// Names the store in error messages.
    fn describe(&self) -> String;
    fn load(&self) -> impl Future<Output = Result<Option<Vec<u8>>>>;
    fn save(&self, contents: Vec<u8>) -> impl Future<Output = Result<()>>;
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    #[serde(flatten)]
    stage: Stage,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Stage {
    /// The key is saved before it is sent, because a member's token works only for the first key that uses it.
    Joining {
        key: String,
    },
    Joined(Identity),
}

async fn load_stage(store: &impl IdentityStore) -> Result<Option<Stage>> {
    let load = async {
        store
            .load()
            .await?
            .map(|json| files::decode_versioned::<Stored>(&json, FORMAT))
            .transpose()
    };
    Ok(load
        .await
        .with_context(|| format!("the identity in {}", store.describe()))?
        .map(|stored| stored.stage))
}

async fn save_stage(store: &impl IdentityStore, stage: Stage) -> Result<()> {
    let saved = store.save(serde_json::to_vec(&Stored { format: FORMAT, stage })?).await;
    saved.with_context(|| format!("the identity in {}", store.describe()))
}

pub async fn save(store: &impl IdentityStore, identity: Identity) -> Result<()> {
    save_stage(store, Stage::Joined(identity)).await
}

/// `None` if the store holds no completed join.
pub async fn load(store: &impl IdentityStore) -> Result<Option<Identity>> {
    Ok(match load_stage(store).await? {
        Some(Stage::Joined(identity)) => Some(identity),
        _ => None,
    })
}

/// Parses a saved identity. `None` if the JSON cannot be read, or the join was not completed.
pub fn decode(json: &[u8]) -> Option<Identity> {
    let Stage::Joined(identity) = files::decode_versioned::<Stored>(json, FORMAT).ok()?.stage else {
        return None;
    };
    Some(identity)
}

pub fn signing_request(key: &KeyPair) -> Result<String> {
    Ok(CertificateParams::default().serialize_request(key)?.pem()?)
}

/// Returns the stored identity, or else joins with `token` and stores a new one. `None` if there is neither. Joining
/// retries while the control plane cannot be reached, and fails if it refuses the token.
pub async fn load_or_join(
    store: &impl IdentityStore,
    token: Option<&str>,
    role: Role,
    cluster_id: &str,
) -> Result<Option<Identity>> {
    let context = || format!("the identity in {}", store.describe());
    let saved_key = match load_stage(store).await? {
        Some(Stage::Joined(identity)) => return Ok(Some(identity)),
        Some(Stage::Joining { key }) => Some(KeyPair::from_pem(&key).with_context(context)?),
        None => None,
    };
    let Some(token) = token else { return Ok(None) };
    let token: JoinToken = token.parse()?;
    let key = saved_key.map_or_else(KeyPair::generate, Ok)?;
    save_stage(
        store,
        Stage::Joining {
            key: key.serialize_pem(),
        },
    )
    .await?;
    let JoinResponse {
        name,
        certificate,
        authority,
        fleet_id,
    } = join(&token, &key, role, cluster_id).await?;
    let credentials = Credentials {
        addresses: token.addresses,
        authority,
        certificate,
        key: key.serialize_pem(),
    };
    let identity = Identity {
        name,
        fleet_id,
        credentials,
        spare_keys: SpareKeys::default(),
    };
    save(store, identity.clone()).await?;
    tracing::info!(name = identity.name, "joined the fleet");
    Ok(Some(identity))
}

async fn join(token: &JoinToken, key: &KeyPair, role: Role, cluster_id: &str) -> Result<JoinResponse> {
    let request = JoinRequest {
        secret: token.secret.clone(),
        certificate_request: signing_request(key)?,
        cluster_id: cluster_id.to_owned(),
        role: role.as_str().to_owned(),
    };
    let mut reconnect = Reconnect::default();
    loop {
        let error = match connect::pinned(&token.addresses, &token.authority_pin).await {
            Err(error) => error,
            Ok(channel) => match JoinApiClient::new(channel).join(request.clone()).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) if matches!(status.code(), Code::Unauthenticated | Code::InvalidArgument) => {
                    return Err(status).context("the control plane refused the join token");
                }
                Err(status) => status.into(),
            },
        };
        reconnect.wait_before_retry(&error).await;
    }
}
