//! Finds the kinds that the cluster lacks, and the fields that an old CRD would drop without a word.

use anyhow::{Context, Result};
use kube::CustomResourceExt;
use rayfleet_resources::ray::RayService;
use serde_json::{Value, json};

use crate::fleet::membership::Membership;

pub async fn missing(membership: &Membership) -> Result<Vec<String>> {
    let client = &membership.caches.client;
    let groups = client.list_api_groups().await.context("listing the API groups")?.groups;
    let mut missing = Vec::new();
    for kind in &membership.accepted_kinds {
        let (group, _) = kind.group_and_plural();
        if !group.is_empty() && groups.iter().all(|served| served.name != group) {
            missing.push(format!("the kind {kind}"));
        }
    }
    // Unlike the CRD itself, its published schema takes no right to read.
    let request = http::Request::get("/openapi/v3/apis/ray.io/v1").body(Vec::new())?;
    let served: Value = client
        .request(request)
        .await
        .context("reading the schema of ray.io/v1")?;
    let served = &served["components"]["schemas"]["io.ray.v1.RayService"]["properties"]["spec"];
    let own = json!(RayService::crd());
    let own = &own["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    find_dropped(own, served, "a RayService's spec", &mut missing);
    Ok(missing)
}

fn find_dropped(own: &Value, served: &Value, path: &str, dropped: &mut Vec<String>) {
    if own["items"].is_object() {
        return find_dropped(&own["items"], &served["items"], path, dropped);
    }
    for (name, field) in own["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        match served["properties"].get(name) {
            Some(served) => find_dropped(field, served, &path, dropped),
            None if served["properties"].is_object() && served["x-kubernetes-preserve-unknown-fields"] != true => {
                dropped.push(path);
            }
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_dropped_unless_it_is_known_or_its_parent_keeps_all() {
        let fields = json!({"properties": {"old": {}, "new": {}}});
        let own = json!({"properties": {"list": {"items": fields}, "open": fields}});
        let open = json!({"properties": {"old": {}}, "x-kubernetes-preserve-unknown-fields": true});
        let served = json!({"properties": {"list": {"items": {"properties": {"old": {}}}}, "open": open}});
        let mut dropped = Vec::new();
        find_dropped(&own, &served, "spec", &mut dropped);
        assert_eq!(dropped, ["spec.list.new"]);
    }
}
