//! Single writes. Those that rest on what a cache showed are refused if the object has changed since.

use std::fmt::Debug;

use anyhow::{Context, Result};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{key_of, stripped::Stripped};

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

fn describe<K: Object>(object: &K) -> String {
    format!("{} {}", K::kind(&()), key_of(object))
}

fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PatchParams::default()
    }
}

/// A manager for each service, so that two which share an object both stay among its owners.
pub fn apply_params_for(service_name: &str) -> PatchParams {
    PatchParams::apply(&format!("{FIELD_MANAGER}/{service_name}")).force()
}

/// The `ownerReferences` of an object that `owner` controls.
pub fn controlled_by(owner: &impl Object) -> Value {
    let mut reference = json!(owner.controller_owner_ref(&()));
    reference["blockOwnerDeletion"] = true.into();
    json!([reference])
}

/// The JSON of a `K` that `owner` controls, with `fields` beside its metadata.
pub fn child<K: Object>(owner: &impl Object, mut metadata: Value, mut fields: Value) -> Value {
    metadata["namespace"] = json!(owner.namespace());
    metadata["ownerReferences"] = controlled_by(owner);
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    fields["metadata"] = metadata;
    fields
}

/// Creates an object from JSON, so that fields which `K` does not know still reach the API server. Most callers need
/// no answer, so it is left as text.
pub async fn post<K: Object>(client: &Client, object: &Value) -> kube::Result<String> {
    let path = K::url_path(&(), object["metadata"]["namespace"].as_str());
    let params = PostParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    };
    let request = Request::new(path).create(&params, object.to_string().into_bytes());
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await
}

pub async fn create<K: Object>(client: &Client, object: &Value) -> Result<K> {
    let Stripped(created) = serde_json::from_str(&post::<K>(client, object).await?)?;
    created.ok().context("the API server's answer is malformed")
}

/// Returns whether this call created the object.
pub async fn create_if_absent<K: Object>(client: &Client, object: &Value) -> Result<bool> {
    match post::<K>(client, object).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
        result => result
            .map(|_| true)
            .with_context(|| format!("creating {} {}", K::kind(&()), object["metadata"]["name"])),
    }
}

pub async fn merge<K: Object>(client: &Client, object: &K, patch: Value) -> Result<K> {
    let patched = api::<K>(client, object)
        .patch(&object.name_any(), &patch_params(), &Patch::Merge(patch))
        .await;
    patched.with_context(|| format!("changing {}", describe(object)))
}

pub async fn merge_if_unchanged<K: Object>(client: &Client, object: &K, mut patch: Value) -> Result<K> {
    patch["metadata"]["resourceVersion"] = json!(object.resource_version());
    merge(client, object, patch).await
}

/// A JSON patch that puts `value` in the place of whatever is at `path`.
fn replacement(object: &impl ResourceExt, path: &str, value: impl Serialize) -> Result<Patch<()>> {
    let guard = json!({"op": "replace", "path": "/metadata/resourceVersion", "value": object.resource_version()});
    Ok(Patch::Json(serde_json::from_value(
        json!([guard, {"op": "add", "path": path, "value": value}]),
    )?))
}

pub async fn replace_field<K: Object>(client: &Client, object: &K, path: &str, value: impl Serialize) -> Result<K> {
    let patch = replacement(object, path, value)?;
    let patched = api::<K>(client, object)
        .patch(&object.name_any(), &patch_params(), &patch)
        .await;
    patched.with_context(|| format!("changing {}", describe(object)))
}

/// Replaces the whole status, with whatever another operator left in it. False if the object has changed or gone,
/// in which case the watch brings another pass.
pub async fn status<K: Object>(client: &Client, object: &K, status: impl Serialize) -> Result<bool> {
    let patch = replacement(object, "/status", status)?;
    let path = K::url_path(&(), object.meta().namespace.as_deref());
    let request = Request::new(path).patch_subresource("status", &object.name_any(), &patch_params(), &patch)?;
    match client.request_text(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(false),
        result => result.map(|_| true).context("writing the status"),
    }
}

/// Returns whether the object had to be changed.
pub async fn set_finalizer<K: Object>(client: &Client, object: &K, name: &str, is_wanted: bool) -> Result<bool> {
    let mut finalizers = object.finalizers().to_vec();
    if finalizers.iter().any(|present| present == name) == is_wanted {
        return Ok(false);
    }
    finalizers.retain(|present| present != name);
    finalizers.extend(is_wanted.then(|| name.to_owned()));
    merge_if_unchanged(client, object, json!({"metadata": {"finalizers": finalizers}}))
        .await
        .map(|_| true)
}

/// Deletes this very object, and never a newer one of the same name. False if it was already gone.
pub async fn delete<K: Object>(client: &Client, object: &K, params: DeleteParams) -> Result<bool> {
    let params = params.preconditions(Preconditions {
        uid: object.uid(),
        resource_version: None,
    });
    match api::<K>(client, object).delete(&object.name_any(), &params).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(false),
        result => result
            .map(|_| true)
            .with_context(|| format!("deleting {}", describe(object))),
    }
}

/// Whether a write was refused only because the cache was behind. That is no fault: the watch brings another pass.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict())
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
