//! Who this agent is: its cluster, and the Secret in its own namespace that holds its key and certificate.

use anyhow::{Context, Result};
use backon::{ExponentialBuilder, Retryable};
use futures::{Stream, StreamExt};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Namespace, Secret},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use rayfleet_startup::join::{self, Identity, IdentityStore};
use serde_json::json;

use crate::kubernetes::write::{FIELD_MANAGER, explain};

const NAME: &str = "rayfleet-agent-identity";
const KEY: &str = "identity.json";

pub struct IdentitySecret(Api<Secret>);

impl IdentitySecret {
    pub fn new(client: &Client) -> Self {
        Self(Api::default_namespaced(client.clone()))
    }

    /// The identity that the leader has saved, now and after each renewal.
    pub fn follow(self) -> impl Stream<Item = Identity> {
        let config = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let secrets = watcher(self.0, config).default_backoff().applied_objects();
        secrets.filter_map(async |secret| join::decode(&secret.ok()?.data?.get(KEY)?.0))
    }
}

/// The UID of `kube-system`, which is made with the cluster and cannot be deleted.
pub async fn of_cluster(client: &Client) -> Result<String> {
    let namespaces = Api::<Namespace>::all(client.clone());
    let namespace = with_retries(|| namespaces.get_metadata("kube-system")).await;
    namespace
        .context("reading the namespace kube-system")?
        .metadata
        .uid
        .context("kube-system has no UID")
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
