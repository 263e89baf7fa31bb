//! The choice of who runs Ray in this cluster, and the ConfigMap that records it.

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use rayfleet_resources::ray::annotations::KUBERAY_VERSION;
use serde_json::json;

use crate::{
    kubernetes::{Caches, write::FIELD_MANAGER},
    operator::ray_cluster::TEMPLATE_ANNOTATION,
};

/// The ConfigMap, in the agent's own namespace, that records who runs Ray here.
const RECORD: &str = "rayfleet-agent-operator";
const RECORD_FORMAT: &str = "1";
const RECORD_KEY: &str = "rayOperator";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum RayOperator {
    /// `external` if KubeRay, or anything that it made, is there at the first start; otherwise `builtin`
    Auto,
    /// The agent's own reconcilers. They take over what a removed KubeRay has left
    Builtin,
    /// KubeRay. The agent only writes RayServices, and asks Ray how they are
    External,
}

/// The choice is recorded, so that a restart while KubeRay is briefly away does not take its objects.
pub async fn choose(caches: &Caches, asked: RayOperator, kuberay_runs: bool) -> Result<RayOperator> {
    let api = Api::<ConfigMap>::default_namespaced(caches.client.clone());
    let record = api
        .get_opt(RECORD)
        .await
        .with_context(|| format!("reading the ConfigMap {RECORD}"))?;
    let record = record.and_then(|record| record.data).unwrap_or_default();
    if let Some(format) = record.get("format").filter(|format| *format != RECORD_FORMAT) {
        bail!("the ConfigMap {RECORD} has the format {format:?}, and this version knows only {RECORD_FORMAT}");
    }
    let recorded = record
        .get(RECORD_KEY)
        .and_then(|name| RayOperator::from_str(name, true).ok());
    let has_left_objects = || {
        let clusters = caches.ray_clusters.all();
        let pods = caches.pods.all();
        clusters
            .iter()
            .any(|cluster| cluster.annotations().contains_key(KUBERAY_VERSION))
            || pods
                .iter()
                .any(|pod| !pod.annotations().contains_key(TEMPLATE_ANNOTATION))
    };
    let chosen = match (asked, recorded) {
        (RayOperator::Auto, Some(recorded @ (RayOperator::Builtin | RayOperator::External))) => recorded,
        (RayOperator::Auto, _) if kuberay_runs || has_left_objects() => RayOperator::External,
        (RayOperator::Auto, _) => RayOperator::Builtin,
        (explicit, _) => explicit,
    };
    if recorded != Some(chosen) {
        let name = if chosen == RayOperator::External {
            "external"
        } else {
            "builtin"
        };
        let data = json!({"format": RECORD_FORMAT, RECORD_KEY: name});
        let record = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": RECORD}, "data": data});
        let written = api
            .patch(
                RECORD,
                &PatchParams::apply(FIELD_MANAGER).force(),
                &Patch::Apply(record),
            )
            .await;
        written.with_context(|| format!("writing the ConfigMap {RECORD}"))?;
    }
    Ok(chosen)
}
