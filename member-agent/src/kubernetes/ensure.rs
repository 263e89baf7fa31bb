//! Makes an object look as it should. It touches only what the agent owns, and only when something would change.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use rayfleet_resources::{digest, names::ObjectKey};
use serde_json::{Value, json};

use super::{
    Cache, Caches,
    child_kinds::{Creatable, Deletable, Updatable},
    is_controlled_by,
    write::{self, FIELD_MANAGER, Object},
};

/// The digest of what was last applied. It shows that a field was dropped, which comparing fields cannot.
pub const APPLIED_ANNOTATION: &str = "rayfleet.dev/applied";

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Unchanged,
    Created,
    Updated,
}

pub fn key(wanted: &Value) -> ObjectKey {
    let field = |name: &str| wanted["metadata"][name].as_str().unwrap_or_default();
    ObjectKey::new(field("namespace"), field("name"))
}

/// From the cache, or else from the API server: it may be too new for the cache, or somebody else's.
pub async fn find<K: Object>(client: &Client, cache: Option<&Cache<K>>, key: &ObjectKey) -> Result<Option<K>> {
    if let Some(cached) = cache.and_then(|cache| cache.get(key)) {
        return Ok(Some(K::clone(&cached)));
    }
    let live = Api::<K>::namespaced(client.clone(), &key.namespace)
        .get_opt(&key.name)
        .await;
    live.with_context(|| format!("reading {} {key}", K::kind(&())))
}

pub fn require_ours<K: Object>(key: &ObjectKey, is_ours: bool) -> Result<()> {
    ensure!(
        is_ours,
        "{} {key} already exists and belongs to something else, so it is left alone",
        K::kind(&())
    );
    Ok(())
}

/// Turns `live`, which the caller knows to be ours, into `wanted`.
pub async fn apply<K: Object>(client: &Client, live: Option<K>, mut wanted: Value) -> Result<(K, Outcome)> {
    wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = digest(&wanted).into();
    let outcome = match live {
        Some(live) if contains(&serde_json::to_value(&live)?, &wanted) => return Ok((live, Outcome::Unchanged)),
        Some(live) => {
            wanted["metadata"]["resourceVersion"] = json!(live.resource_version());
            Outcome::Updated
        }
        None => Outcome::Created,
    };
    let key = key(&wanted);
    let params = PatchParams::apply(FIELD_MANAGER).force();
    let api = Api::<K>::namespaced(client.clone(), &key.namespace);
    let applied = api.patch(&key.name, &params, &Patch::Apply(&wanted)).await;
    let applied = applied.with_context(|| format!("applying {} {key}", K::kind(&())))?;
    let is_same = wanted["metadata"]["resourceVersion"] == json!(applied.resource_version());
    Ok((applied, if is_same { Outcome::Unchanged } else { outcome }))
}

/// Applies a child of `owner`, with an event. Returns whether that changed anything.
pub async fn child<K: Creatable + Updatable>(
    caches: &Caches,
    owner: &impl Object,
    live: Option<K>,
    wanted: Value,
) -> Result<bool> {
    let key = key(&wanted);
    require_ours::<K>(&key, live.as_ref().is_none_or(|live| is_controlled_by(live, owner)))?;
    match apply(&caches.client, live, wanted).await?.1 {
        Outcome::Unchanged => return Ok(false),
        Outcome::Created => caches.events.created::<K>(owner, &key.name),
        Outcome::Updated => caches.events.updated::<K>(owner, &key.name),
    }
    Ok(true)
}

pub async fn remove_child<K: Deletable>(caches: &Caches, owner: &impl Object, child: &K) -> Result<()> {
    if !super::is_deleting(child) && write::delete(&caches.client, child, DeleteParams::background()).await? {
        caches.events.deleted::<K>(owner, &child.name_any());
    }
    Ok(())
}

/// Like [`child`], but for the parts of a Service that applying cannot change.
pub async fn service(caches: &Caches, owner: &impl Object, mut wanted: Value) -> Result<bool> {
    let mut live = find(&caches.client, Some(&caches.services), &key(&wanted)).await?;
    if let Some(own) = live.as_ref().filter(|live| is_controlled_by(*live, owner)) {
        let spec = json!(own.spec);
        let ports = |spec: &Value| -> Vec<Value> {
            let ports = spec["ports"].as_array().into_iter().flatten();
            ports.map(|port| json!([port["name"], port["port"]])).collect()
        };
        let is_headless = spec["clusterIP"] == "None";
        if !is_headless && wanted["spec"]["clusterIP"] == "None" {
            // Its address works as well as none, and giving it up would cut the connections that use it.
            wanted["spec"].as_object_mut().map(|spec| spec.remove("clusterIP"));
        }
        if is_headless && wanted["spec"]["type"] != "ClusterIP" {
            remove_child::<Service>(caches, owner, own).await?;
            live = None;
        } else if ports(&spec) != ports(&wanted["spec"]) {
            // Applying would keep the ports that KubeRay once wrote, beside the new ones of the same name.
            let patch = json!({"spec": wanted["spec"], "metadata": {"annotations": {APPLIED_ANNOTATION: ""}}});
            live = Some(write::merge_if_unchanged(&caches.client, own, patch).await?);
        }
    }
    child(caches, owner, live, wanted).await
}

/// Removes the Services that the agent made for `owner` and that `is_obsolete` picks.
pub async fn prune_services(
    caches: &Caches,
    owner: &impl Object,
    is_obsolete: impl Fn(&Service) -> bool,
) -> Result<()> {
    for service in caches.services.owned_by(owner) {
        if service.annotations().contains_key(APPLIED_ANNOTATION) && is_obsolete(&service) {
            remove_child(caches, owner, &*service).await?;
        }
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::contains;

    #[test]
    fn defaults_are_no_drift_but_changed_and_missing_values_are() {
        let wanted = json!({"ports": [{"port": 80}], "selector": {"a": "1"}, "ranges": []});
        assert!(contains(
            &json!({"ports": [{"port": 80, "nodePort": 1}], "selector": {"a": "1"}}),
            &wanted
        ));
        assert!(!contains(
            &json!({"ports": [{"port": 81}], "selector": {"a": "1"}}),
            &wanted
        ));
        assert!(!contains(
            &json!({"ports": [{"port": 80}, {"port": 1}], "selector": {"a": "1"}}),
            &wanted
        ));
        assert!(!contains(&json!({"ports": [{"port": 80}]}), &wanted));
    }
}
