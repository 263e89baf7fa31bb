//! One pass over one FleetService object.

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use rayfleet_resources::{digest, fleet, manifest, names::ObjectKey};
use rayfleet_startup::step;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tracing::Instrument;

use super::{GitOps, status};
use crate::{
    fleet::{Claim, Fleet},
    store::records::Source,
};

const FINALIZER: &str = "rayfleet.dev/service";
const TAKE_OVER: &str = "rayfleet.dev/take-over";
const ADOPT: &str = "rayfleet.dev/adopt";
/// By these, Argo CD or Helm in a member would take a copy for its own.
const TRACKING_LABELS: [&str; 2] = ["app.kubernetes.io/instance", "app.kubernetes.io/managed-by"];
const ACTOR: &str = "kubernetes";

/// The digest of what was last applied in this term, with its warnings.
pub type Memory = Option<(String, Vec<String>)>;

fn as_manifest(key: &ObjectKey, object: &DynamicObject) -> Value {
    let mut labels = object.labels().clone();
    labels.retain(|name, _| !TRACKING_LABELS.contains(&name.as_str()));
    let metadata = json!({"name": key.name, "namespace": key.namespace, "uid": object.uid(), "labels": labels, "annotations": object.annotations()});
    json!({"apiVersion": fleet::API_VERSION, "kind": fleet::KIND, "metadata": metadata, "spec": object.data["spec"]})
}

async fn apply(
    fleet: &Fleet,
    key: &ObjectKey,
    object: &DynamicObject,
    memory: &mut Memory,
) -> Result<Vec<String>, Status> {
    let manifest = as_manifest(key, object);
    let metadata = fleet.statuses.get(key).and_then(|service| service.metadata.clone());
    let is_ours = metadata.is_some_and(|it| it.source == "Kubernetes" && it.deletion_timestamp.is_none());
    let contents = digest(&manifest);
    if let Some((_, warnings)) = memory.as_ref().filter(|(applied, _)| *applied == contents) {
        // The object may be that of a cluster which is lost, and must not undo what was done about that.
        let overruled =
            || Status::failed_precondition(format!("{key} has been taken over or deleted through the rayfleet API"));
        return is_ours.then(|| warnings.clone()).ok_or_else(overruled);
    }
    let input = tokio::task::block_in_place(|| manifest::read_object("", &manifest))
        .map_err(|it| Status::invalid_argument(it.to_string()))?;
    let is_on = |name| object.annotations().get(name).is_some_and(|value| value == "true");
    let claim = Claim {
        source: Source::Kubernetes(object.uid().unwrap_or_default()),
        takes_over: is_on(TAKE_OVER),
        ..Claim::default()
    };
    let adopt = is_on(ADOPT);
    let applied = fleet.order(ACTOR, move |fleet| Box::pin(fleet.apply(input, claim, adopt, false)));
    let warnings = applied.instrument(step!("", "apply object", service = %key)).await?.warnings;
    *memory = Some((contents, warnings.clone()));
    Ok(warnings)
}

impl GitOps {
    /// Returns whether it is done, until the object or its service changes.
    pub(super) async fn tend(
        &self,
        fleet: &Fleet,
        key: &ObjectKey,
        mut object: DynamicObject,
        memory: &mut Memory,
    ) -> Result<bool> {
        let is_held = object.finalizers().iter().any(|name| name == FINALIZER);
        let outcome = match object.metadata.deletion_timestamp {
            Some(_) if !is_held => return Ok(true),
            Some(_) => match self.let_go(fleet, key, &object).await? {
                Ok(()) => return self.hold(key, &object, false).await.map(|_| true),
                Err(refusal) => Err(refusal),
            },
            None => {
                // First, so that no service comes of an object that could go unnoticed.
                if !is_held {
                    object = self.hold(key, &object, true).await?;
                }
                apply(fleet, key, &object, memory).await
            }
        };
        let service =
            fleet.statuses.get(key).filter(|it| it.metadata.as_ref().is_some_and(|it| it.source == "Kubernetes"));
        let status = status::of(&object, &outcome, service.as_ref().and_then(|service| service.status.as_ref()));
        if status != object.data["status"] {
            let guard =
                json!({"op": "replace", "path": "/metadata/resourceVersion", "value": object.resource_version()});
            let patch = Patch::<()>::Json(serde_json::from_value(
                json!([guard, {"op": "add", "path": "/status", "value": status}]),
            )?);
            self.api(&key.namespace)
                .patch_status(&key.name, &PatchParams::default(), &patch)
                .await
                .context("writing the status")?;
        }
        // Another service may give up a host, and a member may get other labels.
        Ok(outcome.is_ok()
            || outcome
                .is_err_and(|it| it.code() == Code::InvalidArgument && !it.message().starts_with(&key.to_string())))
    }

    async fn hold(&self, key: &ObjectKey, object: &DynamicObject, is_wanted: bool) -> Result<DynamicObject> {
        let others = object.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
        let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
        let patch =
            Patch::Merge(json!({"metadata": {"finalizers": finalizers, "resourceVersion": object.resource_version()}}));
        self.api(&key.namespace)
            .patch(&key.name, &PatchParams::default(), &patch)
            .await
            .context("setting the finalizer")
    }

    /// Fails, and so leaves the object waiting, unless it can tell why that is being deleted.
    async fn let_go(&self, fleet: &Fleet, key: &ObjectKey, object: &DynamicObject) -> Result<Result<(), Status>> {
        let namespace = Api::<Namespace>::all(self.client.clone())
            .get_metadata(&key.namespace)
            .await
            .context("reading its namespace")?;
        let definition = format!("{}.{}", self.kind.plural, self.kind.group);
        let definition = Api::<CustomResourceDefinition>::all(self.client.clone())
            .get_metadata(&definition)
            .await
            .context("reading its CRD")?;
        let keeps_running = [namespace.metadata, definition.metadata].iter().any(|it| it.deletion_timestamp.is_some());
        let (key, uid) = (key.clone(), object.uid().unwrap_or_default());
        Ok(fleet.order(ACTOR, move |fleet| Box::pin(fleet.lose_object(key, uid, keeps_running))).await)
    }
}
