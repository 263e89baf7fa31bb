//! Removes what others have added to a copy's RayService. Applying restores only the fields that it names.

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{Client, ResourceExt};
use rayfleet_resources::{
    manifest::equal_but_for_defaults,
    ray::{RayService, annotations::KUBERAY_VERSION},
};
use serde_json::{Map, Value, json};

use super::companions;
use crate::kubernetes::{
    ensure::{self, APPLIED_ANNOTATION},
    key_of,
    write::{self, FIELD_MANAGER},
};

/// Annotations under these prefixes are settings. The others belong to whatever tool has put them there.
const SETTINGS: [&str; 2] = ["rayfleet.dev/", "ray.io/"];

pub async fn remove_added_settings(client: &Client, service: RayService, wanted: &Value) -> Result<RayService> {
    let is_added = |name: &&String| {
        SETTINGS.iter().any(|prefix| name.starts_with(prefix))
            && ![APPLIED_ANNOTATION, companions::RECORD, KUBERAY_VERSION].contains(&name.as_str())
            && wanted["metadata"]["annotations"][name].is_null()
    };
    let added = service.annotations().keys().filter(is_added);
    let removals: Map<_, _> = added.map(|name| (name.clone(), Value::Null)).collect();
    if removals.is_empty() {
        return Ok(service);
    }
    write::merge_if_unchanged(client, &service, json!({"metadata": {"annotations": removals}})).await
}

/// Leaves what a mutating webhook has added, since that has no manager of its own and would only come back.
pub async fn remove_added_fields(client: &Client, service: RayService, wanted: &Value) -> Result<RayService> {
    let differs = |service: &RayService| !equal_but_for_defaults(&json!(service.spec), &wanted["spec"]);
    // The cache has no managed fields.
    let mut live = if differs(&service) && service.managed_fields().is_empty() {
        let fresh = ensure::find::<RayService>(client, None, &key_of(&service)).await?;
        let is_same = |fresh: &RayService| fresh.uid() == service.uid() && fresh.spec == service.spec;
        fresh.filter(is_same).unwrap_or(service)
    } else {
        service
    };
    if !live.managed_fields().iter().any(is_foreign) {
        return Ok(live);
    }
    if differs(&live) {
        tracing::info!(service = %key_of(&live), "undoing an edit");
        live = write::replace_field(client, &live, "/spec", &wanted["spec"]).await?;
    }
    // A later apply removes a field only if nobody else has a claim on it.
    let kept: Vec<_> = live.managed_fields().iter().filter(|it| !is_foreign(it)).collect();
    write::merge_if_unchanged(client, &live, json!({"metadata": {"managedFields": kept}})).await
}

fn is_foreign(entry: &ManagedFieldsEntry) -> bool {
    let is_ours = entry.manager.as_deref() == Some(FIELD_MANAGER) && entry.operation.as_deref() == Some("Apply");
    !is_ours && !json!(entry.fields_v1)["f:spec"].is_null()
}
