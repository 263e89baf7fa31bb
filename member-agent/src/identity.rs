//! Who this agent is: its cluster, and the Secret in its own namespace that holds its key, its certificate
//! and what it knows of the gateways.

use anyhow::{Context, Result};
use backon::{ExponentialBuilder, Retryable};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Namespace, Secret},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use rayfleet_link::{Trust, keep_revocations};
use rayfleet_proto::GatewayDirectory;
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{
    files,
    join::{self, Identity, IdentityStore},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::kubernetes::{
    Cache, Scope,
    write::{FIELD_MANAGER, explain},
};

const NAME: &str = "rayfleet-agent-identity";
const KEY: &str = "identity.json";
const GATEWAYS_KEY: &str = "gateways.json";
const GATEWAYS_FORMAT: u32 = 1;

pub struct IdentitySecret(Api<Secret>);

impl IdentitySecret {
    pub fn new(client: &Client) -> Self {
        Self(Api::default_namespaced(client.clone()))
    }

    /// Writes nothing if the Secret has this directory already.
    pub async fn save_gateways(&self, mut gateways: GatewayDirectory) -> Result<()> {
        let saved = saved_gateways(&with_retries(|| self.0.get(NAME)).await?);
        keep_revocations(&mut gateways.revoked, &saved.revoked);
        if saved == gateways {
            return Ok(());
        }
        let contents = serde_json::to_vec(&StoredGateways {
            format: GATEWAYS_FORMAT,
            gateways,
        })?;
        let patch = Patch::Merge(json!({"data": {GATEWAYS_KEY: ByteString(contents)}}));
        let params = PatchParams::default();
        with_retries(|| self.0.patch(NAME, &params, &patch)).await.map(drop)
    }
}

#[derive(Serialize, Deserialize)]
struct StoredGateways {
    format: u32,
    gateways: GatewayDirectory,
}

fn saved_gateways(secret: &Secret) -> GatewayDirectory {
    let json = secret.data.as_ref().and_then(|data| data.get(GATEWAYS_KEY));
    let stored = json.and_then(|json| files::decode_versioned::<StoredGateways>(&json.0, GATEWAYS_FORMAT).ok());
    stored.map(|stored| stored.gateways).unwrap_or_default()
}

/// What it takes to let the fleet's gateways in, and nobody else.
#[derive(Clone, Serialize, Deserialize)]
pub struct Admission {
    pub identity: Identity,
    pub gateways: GatewayDirectory,
}

impl Admission {
    /// Calls `on_change` with what the leader has saved, now and after each change. Returns once the Secret has been
    /// looked for.
    pub async fn follow(client: &Client, on_change: impl Fn(Self) + Send + Sync + 'static) {
        let key = ObjectKey::new(client.default_namespace(), NAME);
        let scope = Scope([key.namespace.clone()].into());
        let config = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let secrets = Cache::<Secret>::within(&scope, client, config, Some).await;
        let current = secrets.clone();
        secrets.listen(move |_| {
            if let Some(admission) = current.get(&key).and_then(|secret| Self::of(&secret)) {
                on_change(admission);
            }
        });
    }

    fn of(secret: &Secret) -> Option<Self> {
        Some(Self {
            identity: join::decode(&secret.data.as_ref()?.get(KEY)?.0)?,
            gateways: saved_gateways(secret),
        })
    }

    pub fn apply_to(&self, trust: &Trust) {
        trust.set_revoked(&self.gateways.revoked);
        if let Err(error) = trust.set_credentials(&self.identity.credentials) {
            tracing::error!(%error, "cannot use the certificate in the Secret {NAME}");
        }
    }
}

/// The UID of a namespace that lasts as long as the cluster.
pub async fn of_cluster(client: &Client, name: &str) -> Result<String> {
    let namespaces = Api::<Namespace>::all(client.clone());
    let namespace = with_retries(|| namespaces.get_metadata(name)).await;
    namespace
        .with_context(|| format!("reading the namespace {name}, which --cluster-id-namespace names"))?
        .metadata
        .uid
        .context("the namespace has no UID")
}

/// The agent would end at a failure here, and take its Ray operator with it. Only a refusal is worth that at once.
async fn with_retries<T, F: Future<Output = kube::Result<T>>>(request: impl FnMut() -> F) -> Result<T> {
    let is_transient =
        |error: &_| !matches!(error, kube::Error::Api(status) if status.code < 500 && status.code != 429);
    let outcome = request
        .retry(ExponentialBuilder::new().with_max_times(5))
        .when(is_transient)
        .await;
    outcome.map_err(|error| anyhow::Error::msg(explain(&error.into())))
}

impl IdentityStore for IdentitySecret {
    fn describe(&self) -> String {
        format!("the Secret {}/{NAME}", self.0.namespace().unwrap_or_default())
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(with_retries(|| self.0.get_opt(NAME))
            .await?
            .and_then(|secret| Some(secret.data?.remove(KEY)?.0)))
    }

    async fn save(&self, contents: Vec<u8>) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME}, "data": {KEY: ByteString(contents)}});
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let patch = Patch::Apply(secret);
        with_retries(|| self.0.patch(NAME, &params, &patch)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use kube::core::Status;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_struggling_api_server_is_asked_again_and_a_refusing_one_is_not() {
        for (codes, is_answered) in [(vec![503, 429], true), (vec![403], false), (vec![500; 6], false)] {
            let mut failures = codes.into_iter().map(|code| {
                kube::Error::Api(
                    Status {
                        code,
                        ..Status::default()
                    }
                    .into(),
                )
            });
            assert_eq!(
                with_retries(|| ready(failures.next().map_or(Ok(()), Err)))
                    .await
                    .is_ok(),
                is_answered
            );
        }
    }
}
