//! Reconciles one FleetService object with its service.

use std::collections::HashMap;

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    runtime::{controller::Action, reflector::Store},
};
use parking_lot::Mutex;
use rayfleet_resources::{digest, fleet, manifest, names::ObjectKey};
use rayfleet_startup::step;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tracing::Instrument;

use super::{RETRY_PERIOD, key_of, object_ref, resource, status};
use crate::{
    core::{Apply, Command, Preconditions, ServiceView},
    error::Error,
    runtime::FleetHandle,
    store::records::Source,
};

pub const FINALIZER: &str = "rayfleet.dev/service";
const TAKE_OVER: &str = "rayfleet.dev/take-over";
const ADOPT: &str = "rayfleet.dev/adopt";
/// By these, Argo CD or Helm in a member would take a copy for its own.
const TRACKING_LABELS: [&str; 2] = ["app.kubernetes.io/instance", "app.kubernetes.io/managed-by"];
const ACTOR: &str = "kubernetes";

pub struct Reconciler {
    client: Client,
    fleet: FleetHandle,
    objects: Store<DynamicObject>,
    /// What was last applied from each object in this term.
    applied: Mutex<HashMap<ObjectKey, Applied>>,
}

#[derive(Clone)]
struct Applied {
    digest: String,
    warnings: Vec<String>,
}

/// What the fleet made of an object.
pub enum Verdict {
    Accepted {
        warnings: Vec<String>,
    },
    /// The object is wrong in itself, so only a change of it can help.
    Malformed(String),
    /// This may pass: another service may give up a host, a member may get other labels, or a freeze may end.
    Refused(Error),
}

fn as_manifest(key: &ObjectKey, object: &DynamicObject) -> Value {
    let mut labels = object.labels().clone();
    labels.retain(|name, _| !TRACKING_LABELS.contains(&name.as_str()));
    json!({
        "apiVersion": fleet::API_VERSION,
        "kind": fleet::KIND,
        "metadata": {
            "name": key.name,
            "namespace": key.namespace,
            "uid": object.uid(),
            "labels": labels,
            "annotations": object.annotations(),
        },
        "spec": object.data["spec"],
    })
}

fn comes_from_an_object(service: &ServiceView) -> bool {
    service
        .record()
        .is_some_and(|record| matches!(record.source, Source::Kubernetes(_)))
}

impl Reconciler {
    pub fn new(client: Client, fleet: FleetHandle, objects: Store<DynamicObject>) -> Self {
        Self {
            client,
            fleet,
            objects,
            applied: Mutex::default(),
        }
    }

    pub async fn reconcile(&self, object: &DynamicObject) -> Result<Action> {
        let mut object = object.clone();
        let has_finalizer = object.finalizers().iter().any(|name| name == FINALIZER);
        let verdict = if object.metadata.deletion_timestamp.is_none() {
            // The finalizer comes first, so that no service comes of an object whose deletion could go unnoticed.
            if !has_finalizer {
                object = self.set_finalizer(&object, true).await?;
            }
            self.apply(&object).await?
        } else if !has_finalizer {
            return Ok(Action::await_change());
        } else if let Some(refusal) = self.release_service(&object).await? {
            Verdict::Refused(refusal)
        } else {
            self.set_finalizer(&object, false).await?;
            return Ok(Action::await_change());
        };
        self.write_status(&object, &verdict).await?;
        Ok(match verdict {
            Verdict::Accepted { .. } | Verdict::Malformed(_) => Action::await_change(),
            Verdict::Refused(_) => Action::requeue(RETRY_PERIOD),
        })
    }

    async fn apply(&self, object: &DynamicObject) -> Result<Verdict> {
        let key = key_of(object);
        let manifest = as_manifest(&key, object);
        let digest = digest(&manifest);
        let applied = self.applied.lock().get(&key).cloned();
        if let Some(applied) = applied
            && applied.digest == digest
        {
            return Ok(self.verdict_on_unchanged(&key, applied.warnings));
        }
        let input = match spawn_blocking(move || manifest::read_object("", &manifest)).await? {
            Ok(input) => input,
            Err(invalid) => return Ok(Verdict::Malformed(invalid.to_string())),
        };
        let is_set = |annotation| {
            object
                .annotations()
                .get(annotation)
                .is_some_and(|value| value == "true")
        };
        let preconditions = Preconditions {
            source: Source::Kubernetes(object.uid().unwrap_or_default()),
            takes_over: is_set(TAKE_OVER),
            ..Preconditions::default()
        };
        let apply = self.fleet.apply(
            ACTOR,
            Apply {
                input,
                preconditions,
                adopt: is_set(ADOPT),
            },
        );
        Ok(
            match apply.instrument(step!("", "apply object", service = %key)).await {
                Ok(response) => {
                    self.remember(
                        key,
                        Applied {
                            digest,
                            warnings: response.warnings.clone(),
                        },
                    );
                    Verdict::Accepted {
                        warnings: response.warnings,
                    }
                }
                Err(error) => Verdict::Refused(error),
            },
        )
    }

    /// An unchanged object is not applied again. It may be that of a cluster which is lost, and must not undo what an
    /// operator did about that.
    fn verdict_on_unchanged(&self, key: &ObjectKey, warnings: Vec<String>) -> Verdict {
        let service = self.fleet.published.services.get(key);
        let is_deleted = |service: &ServiceView| service.record().is_some_and(|record| record.deleted.is_some());
        if service.is_some_and(|service| comes_from_an_object(&service) && !is_deleted(&service)) {
            return Verdict::Accepted { warnings };
        }
        Verdict::Refused(Error::Precondition(format!(
            "{key} has been taken over or deleted through the rayfleet API"
        )))
    }

    /// The controller does not tell of objects that are gone, so they are dropped once they are half of the entries.
    fn remember(&self, key: ObjectKey, applied: Applied) {
        let mut all = self.applied.lock();
        if all.len() > 2 * self.objects.len() {
            all.retain(|key, _| self.objects.get(&object_ref(key)).is_some());
        }
        all.insert(key, applied);
    }

    /// Deletes or orphans the service of an object that is being deleted, and returns the fleet's refusal if there is
    /// one. It fails, and so leaves the object waiting, unless it can tell why the object is being deleted.
    async fn release_service(&self, object: &DynamicObject) -> Result<Option<Error>> {
        let service = key_of(object);
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let namespace = namespaces
            .get_metadata(&service.namespace)
            .await
            .context("reading its namespace")?;
        let definitions = Api::<CustomResourceDefinition>::all(self.client.clone());
        let name = format!("{}.{}", resource().plural, resource().group);
        let definition = definitions.get_metadata(&name).await.context("reading its CRD")?;
        let keep_running =
            namespace.metadata.deletion_timestamp.is_some() || definition.metadata.deletion_timestamp.is_some();
        let command = Command::ObjectDeleted {
            service,
            uid: object.uid().unwrap_or_default(),
            keep_running,
        };
        Ok(self.fleet.command(ACTOR, command).await.err())
    }

    fn api(&self, object: &DynamicObject) -> Api<DynamicObject> {
        Api::namespaced_with(
            self.client.clone(),
            &object.namespace().unwrap_or_default(),
            &resource(),
        )
    }

    /// kube's `finalizer` helper is no fit, since a refused deletion must still write the object's status.
    async fn set_finalizer(&self, object: &DynamicObject, is_wanted: bool) -> Result<DynamicObject> {
        let others = object
            .finalizers()
            .iter()
            .map(String::as_str)
            .filter(|name| *name != FINALIZER);
        let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
        let patch = json!({"metadata": {"finalizers": finalizers, "resourceVersion": object.resource_version()}});
        let patched = self
            .api(object)
            .patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await;
        patched.context("setting the finalizer")
    }

    async fn write_status(&self, object: &DynamicObject, verdict: &Verdict) -> Result<()> {
        let service = self
            .fleet
            .published
            .services
            .get(&key_of(object))
            .filter(|service| comes_from_an_object(service));
        let status = status::of(
            object,
            verdict,
            service.as_ref().and_then(|service| service.status.as_ref()),
        );
        if status == object.data["status"] {
            return Ok(());
        }
        let operations = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": object.resource_version()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations)?);
        let patched = self
            .api(object)
            .patch_status(&object.name_any(), &PatchParams::default(), &patch)
            .await;
        patched.map(drop).context("writing the status")
    }
}
