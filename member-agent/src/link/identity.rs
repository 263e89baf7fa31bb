//! Who this agent is: its cluster, and the Secret in its own namespace that holds its key and certificate.

use anyhow::{Context, Result};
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

    /// What the leader saves, now and after each renewal.
    pub fn follow(self) -> impl Stream<Item = Identity> {
        let config = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let secrets = watcher(self.0, config).default_backoff().applied_objects();
        secrets.filter_map(async |secret| join::decode(&secret.ok()?.data?.get(KEY)?.0))
    }
}

/// That namespace is made with the cluster, and cannot be deleted.
pub async fn of_cluster(client: &Client) -> Result<String> {
    let namespace = Api::<Namespace>::all(client.clone()).get_metadata("kube-system").await.map_err(plain);
    namespace.context("reading the namespace kube-system")?.metadata.uid.context("kube-system has no UID")
}

fn plain(error: kube::Error) -> anyhow::Error {
    anyhow::Error::msg(explain(&error.into()))
}

impl IdentityStore for IdentitySecret {
    fn describe(&self) -> String {
        format!("the Secret {}/{NAME}", self.0.namespace().unwrap_or_default())
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.0.get_opt(NAME).await.map_err(plain)?.and_then(|secret| Some(secret.data?.remove(KEY)?.0)))
    }

    async fn save(&self, contents: Vec<u8>) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME}, "data": {KEY: ByteString(contents)}});
        self.0.patch(NAME, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(secret)).await.map_err(plain)?;
        Ok(())
    }
}
