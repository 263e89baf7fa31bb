//! The Secret, in the agent's own namespace, that holds its key and certificate.

use anyhow::Result;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use rayfleet_startup::join::IdentityStore;
use serde_json::json;

use crate::kubernetes::write::{FIELD_MANAGER, explain};

const NAME: &str = "rayfleet-agent-identity";
const KEY: &str = "identity.json";

pub struct IdentitySecret(Api<Secret>);

impl IdentitySecret {
    pub fn new(client: &Client) -> Self {
        Self(Api::default_namespaced(client.clone()))
    }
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
