//! Writes that touch only what the agent owns, and only when something would change.

use std::{fmt::Debug, sync::Arc};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Service};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use rayfleet_resources::digest;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Cache, Caches, cache::controller, key_of};

/// On the Services and ConfigMaps that the agent makes, so that it need not watch any others.
pub const MANAGED_LABEL: &str = "rayfleet.dev/managed";
/// The digest of what was last applied. It shows that a field was dropped, which comparing fields cannot.
const APPLIED_ANNOTATION: &str = "rayfleet.dev/applied";
pub const FIELD_MANAGER: &str = "rayfleet-agent";

pub trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// The API for the namespace of `neighbour`.
pub fn api<K: Object>(client: &Client, neighbour: &impl Resource) -> Api<K> {
    Api::namespaced(client.clone(), &key_of(neighbour).namespace)
}

/// The JSON of a `K` that `owner` controls, with `fields` beside its metadata.
pub fn child<K: Object>(owner: &impl Object, mut metadata: Value, mut fields: Value) -> Value {
    metadata["namespace"] = json!(owner.namespace());
    let mut reference = json!(owner.controller_owner_ref(&()));
    reference["blockOwnerDeletion"] = true.into();
    metadata["ownerReferences"] = json!([reference]);
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    fields["metadata"] = metadata;
    fields
}

/// Makes the child of `owner` look like `wanted`.
pub async fn ensure_child<K: Object>(
    client: &Client,
    cache: &Cache<K>,
    owner: &impl Object,
    mut wanted: Value,
) -> Result<()> {
    wanted["metadata"]["labels"][MANAGED_LABEL] = "true".into();
    let uid = owner.uid();
    ensure(client, cache, wanted, |live| controller(live).map(|owner| &owner.uid) == uid.as_ref()).await.map(drop)
}

/// Whether a Service is headless cannot change in place, so that takes a new one.
pub async fn ensure_service(caches: &Caches, owner: &impl Object, wanted: Value) -> Result<()> {
    let is_misfit = |live: &Arc<Service>| {
        let is_headless = live.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some("None"));
        wanted["metadata"]["name"] == live.name_any() && is_headless != (wanted["spec"]["clusterIP"] == "None")
    };
    if let Some(misfit) = caches.services.owned_by(owner).into_iter().find(is_misfit) {
        delete(&caches.client, &*misfit, DeleteParams::default()).await?;
    }
    ensure_child(&caches.client, &caches.services, owner, wanted).await
}

/// Makes the object look like `wanted`, unless one of its name exists that is not ours.
pub async fn ensure<K: Object>(
    client: &Client,
    cache: &Cache<K>,
    mut wanted: Value,
    is_ours: impl Fn(&K) -> bool,
) -> Result<K> {
    wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = digest(&wanted).into();
    let field = |name: &str| wanted["metadata"][name].as_str().unwrap_or_default();
    let key = rayfleet_resources::names::ObjectKey::new(field("namespace"), field("name"));
    let api = Api::<K>::namespaced(client.clone(), &key.namespace);
    let what = format!("{} {key}", K::kind(&()));

    let live = match cache.get(&key) {
        Some(cached) => Some(K::clone(&cached)),
        None => api.get_opt(&key.name).await.with_context(|| format!("reading {what}"))?,
    };
    if let Some(live) = live {
        ensure!(is_ours(&live), "{what} already exists and belongs to something else, so it is left alone");
        if contains(&serde_json::to_value(&live)?, &wanted) {
            return Ok(live);
        }
    }
    tracing::info!("applying {what}");
    let params = PatchParams::apply(FIELD_MANAGER).force();
    api.patch(&key.name, &params, &Patch::Apply(&wanted)).await.with_context(|| format!("applying {what}"))
}

/// Whether `live` has all that `wanted` says. Kubernetes adds defaults, and leaves out what is empty.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, wanted)| contains(&live[name], wanted)),
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        (_, Value::Null) => true,
        (Value::Null, _) => [json!([]), json!(""), json!(false)].contains(wanted),
        _ => live == wanted,
    }
}

/// Creates an object from JSON, so that fields which `K` does not know still reach the API server.
pub async fn create<K: Object>(client: &Client, object: &Value) -> kube::Result<K> {
    let path = K::url_path(&(), object["metadata"]["namespace"].as_str());
    let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() };
    let request = kube::core::Request::new(path).create(&params, object.to_string().into_bytes());
    client.request(request.map_err(kube::Error::BuildRequest)?).await
}

pub async fn create_if_absent<K: Object>(client: &Client, object: &Value) -> Result<()> {
    match create::<K>(client, object).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        result => result.map(drop).with_context(|| format!("creating {} {}", K::kind(&()), object["metadata"]["name"])),
    }
}

pub async fn merge<K: Object>(client: &Client, object: &K, patch: Value) -> Result<()> {
    let patched =
        api::<K>(client, object).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await;
    patched.map(drop).with_context(|| format!("changing {} {}", K::kind(&()), key_of(object)))
}

pub async fn status<K: Object>(client: &Client, object: &K, status: impl Serialize) -> Result<()> {
    let (version, kind, metadata) = (K::api_version(&()), K::kind(&()), json!({"name": object.name_any()}));
    let patch = Patch::Apply(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "status": status}));
    let params = PatchParams::apply(FIELD_MANAGER).force();
    match api::<K>(client, object).patch_status(&object.name_any(), &params, &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop).context("writing the status"),
    }
}

/// Deletes this very object, and never a newer one of the same name.
pub async fn delete<K: Object>(client: &Client, object: &K, params: DeleteParams) -> Result<()> {
    tracing::info!("deleting {} {}", K::kind(&()), key_of(object));
    let params = params.preconditions(Preconditions { uid: object.uid(), resource_version: None });
    match api::<K>(client, object).delete(&object.name_any(), &params).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        result => result.map(drop).with_context(|| format!("deleting {} {}", K::kind(&()), key_of(object))),
    }
}

/// An error and its causes, with the API server's own message in place of kube's dump of it.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        parts.push(cause.to_string());
    }
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::contains;

    #[test]
    fn defaults_are_no_drift_but_changed_and_missing_values_are() {
        let wanted = json!({"ports": [{"port": 80}], "selector": {"a": "1"}, "ranges": []});
        assert!(contains(&json!({"ports": [{"port": 80, "nodePort": 1}], "selector": {"a": "1"}}), &wanted));
        assert!(!contains(&json!({"ports": [{"port": 81}], "selector": {"a": "1"}}), &wanted));
        assert!(!contains(&json!({"ports": [{"port": 80}, {"port": 1}], "selector": {"a": "1"}}), &wanted));
        assert!(!contains(&json!({"ports": [{"port": 80}]}), &wanted));
    }
}
