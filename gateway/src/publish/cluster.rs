//! Writes and deletes the published objects, in one namespace.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::objects::{Kind, Object};

/// Its value is the gateway's name, so that two gateways leave each other's objects alone.
const PUBLISHED_BY: &str = "rayfleet.dev/published-by";
/// Its value is the prefix of the service's objects.
const SERVICE: &str = "rayfleet.dev/service";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub client: Client,
    pub gateway: String,
}

/// Whether Kubernetes has refused this one object. Any other failure may hold for all.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if matches!(status.code, 400 | 422))
}

async fn request<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(timeout(REQUEST_TIMEOUT, request).await.context("no answer")??)
}

impl Cluster {
    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.client.clone(), &kind.resource())
    }

    /// Returns the object as it now is, with its status.
    pub async fn apply(&self, prefix: &str, object: &Object) -> Result<Value> {
        let Object {
            kind,
            name,
            fields,
            labels,
        } = object;
        let resource = kind.resource();
        let mut whole = fields.clone();
        (whole["apiVersion"], whole["kind"]) = (resource.api_version.into(), resource.kind.clone().into());
        whole["metadata"] = json!({"name": name, "labels": labels});
        whole["metadata"]["labels"][PUBLISHED_BY] = self.gateway.as_str().into();
        whole["metadata"]["labels"][SERVICE] = prefix.into();
        let params = PatchParams::apply("rayfleet-gateway").force();
        let live = request(self.api(*kind).patch(name, &params, &Patch::Apply(whole))).await;
        Ok(json!(
            live.with_context(|| format!("writing the {} {name}", resource.kind))?
        ))
    }

    /// Deletes the objects for which `is_wanted` is false. It gets the prefix of an object's service, and its name.
    pub async fn prune(&self, kind: Kind, is_wanted: impl Fn(&str, &str) -> bool) -> Result<()> {
        let api = self.api(kind);
        let ours = ListParams::default().labels(&format!("{PUBLISHED_BY}={}", self.gateway));
        let listed = request(api.list_metadata(&ours)).await;
        for object in listed.with_context(|| format!("listing the {}", kind.resource().plural))? {
            let (prefix, name) = (
                object.labels().get(SERVICE).map_or("", String::as_str),
                object.name_any(),
            );
            if !is_wanted(prefix, &name) {
                let deleted = request(api.delete(&name, &DeleteParams::background())).await;
                deleted.with_context(|| format!("deleting the {} {name}", kind.resource().kind))?;
            }
        }
        Ok(())
    }
}
