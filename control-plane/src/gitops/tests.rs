//! The reconciler against the real runtime, and a scripted Kubernetes API that holds one object.

use std::{convert::Infallible, sync::Arc};

use futures::{StreamExt, stream};
use http::{Method, Request, Response, StatusCode};
use kube::{
    Client,
    api::DynamicObject,
    client::Body,
    runtime::{controller::Action, reflector::store::Writer, watcher::Event},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    RETRY_PERIOD, cache, key_of, object_ref,
    reconcile::{FINALIZER, Reconciler},
    resource,
};
use crate::{
    core::{
        Command, Preconditions,
        tests::{apply, key, manifest},
    },
    runtime::tests::TestRuntime,
    store::records::Source,
};

const DELETED: &str = "2026-01-01T00:00:00Z";

#[derive(Default)]
struct Kubernetes {
    object: Value,
    namespace_deleted: Option<&'static str>,
    refuses: Option<Method>,
    writes: usize,
}

impl Kubernetes {
    fn answer(&mut self, method: &Method, path: &str, body: &[u8]) -> (StatusCode, Value) {
        if self.refuses.as_ref() == Some(method) {
            return (
                StatusCode::FORBIDDEN,
                json!({"kind": "Status", "status": "Failure", "code": 403}),
            );
        }
        if method == Method::GET {
            let deleted = if path.starts_with("/api/v1/namespaces/") {
                self.namespace_deleted
            } else {
                None
            };
            return (StatusCode::OK, json!({"metadata": {"deletionTimestamp": deleted}}));
        }
        let patch: Value = serde_json::from_slice(body).unwrap();
        self.writes += 1;
        if path.ends_with("/status") {
            self.object["status"] = patch[1]["value"].clone();
        } else {
            self.object["metadata"]["finalizers"] = patch["metadata"]["finalizers"].clone();
        }
        (StatusCode::OK, self.object.clone())
    }
}

struct Hub {
    kubernetes: Arc<Mutex<Kubernetes>>,
    reconciler: Reconciler,
    runtime: TestRuntime,
}

impl Hub {
    async fn new() -> Self {
        let mut object = manifest("chat", json!({}));
        object["metadata"]["uid"] = json!("uid");
        let kubernetes = Arc::new(Mutex::new(Kubernetes {
            object,
            ..Kubernetes::default()
        }));
        let shared = kubernetes.clone();
        let api = tower::service_fn(move |request: Request<Body>| {
            let kubernetes = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await.unwrap();
                let (status, answer) = kubernetes.lock().answer(&head.method, head.uri.path(), &body);
                let body = Body::from(answer.to_string().into_bytes());
                Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
            }
        });
        let runtime = TestRuntime::start().await;
        let objects = Writer::new(resource()).as_reader();
        let reconciler = Reconciler::new(Client::new(api, "default"), runtime.fleet.clone(), objects);
        Self {
            kubernetes,
            reconciler,
            runtime,
        }
    }

    async fn reconcile(&self) -> anyhow::Result<Action> {
        let object: DynamicObject = serde_json::from_value(self.kubernetes.lock().object.clone())?;
        self.reconciler.reconcile(&object).await
    }

    async fn with_deleted_object() -> Self {
        let hub = Self::new().await;
        hub.reconcile().await.unwrap();
        hub.kubernetes.lock().object["metadata"]["deletionTimestamp"] = json!(DELETED);
        hub
    }

    fn source(&self) -> Option<Source> {
        Some(
            self.runtime
                .fleet
                .published
                .services
                .get(&key("chat"))?
                .record()?
                .source
                .clone(),
        )
    }

    fn finalizers(&self) -> Value {
        self.kubernetes.lock().object["metadata"]["finalizers"].clone()
    }

    fn acceptance(&self) -> Value {
        self.kubernetes.lock().object["status"]["conditions"][0]["reason"].clone()
    }
}

fn from_the_object() -> Option<Source> {
    Some(Source::Kubernetes("uid".into()))
}

#[tokio::test]
async fn an_object_is_applied_only_once_it_has_the_finalizer_and_is_then_left_alone() {
    let hub = Hub::new().await;
    hub.kubernetes.lock().refuses = Some(Method::PATCH);
    assert!(hub.reconcile().await.is_err());
    assert_eq!(hub.source(), None);

    hub.kubernetes.lock().refuses = None;
    assert_eq!(hub.reconcile().await.unwrap(), Action::await_change());
    assert_eq!(hub.source(), from_the_object());
    assert_eq!(hub.finalizers(), json!([FINALIZER]));
    assert_eq!(hub.acceptance(), "Accepted");

    let writes = hub.kubernetes.lock().writes;
    hub.reconcile().await.unwrap();
    assert_eq!(hub.kubernetes.lock().writes, writes);
}

#[tokio::test]
async fn a_malformed_object_waits_for_a_change_and_a_refused_one_is_tried_again() {
    let hub = Hub::new().await;
    hub.kubernetes.lock().object["spec"]["placement"] = json!({"active": 0});
    assert_eq!(hub.reconcile().await.unwrap(), Action::await_change());
    assert_eq!(hub.acceptance(), "Invalid");

    hub.kubernetes.lock().object["spec"]["placement"] = json!({});
    hub.runtime
        .fleet
        .command("", apply(manifest("chat", json!({}))))
        .await
        .unwrap();
    assert_eq!(hub.reconcile().await.unwrap(), Action::requeue(RETRY_PERIOD));
    assert_eq!(hub.acceptance(), "Refused");
    assert_eq!(hub.source(), Some(Source::Api));
}

#[tokio::test]
async fn an_unchanged_object_does_not_bring_back_a_service_that_an_operator_deleted() {
    let hub = Hub::new().await;
    hub.reconcile().await.unwrap();
    let preconditions = Preconditions {
        takes_over: true,
        ..Preconditions::default()
    };
    let delete = Command::Delete {
        service: key("chat"),
        preconditions,
        orphan: false,
    };
    hub.runtime.fleet.command("", delete).await.unwrap();
    hub.reconcile().await.unwrap();
    assert_eq!(hub.source(), None);
    assert_eq!(hub.acceptance(), "Refused");
}

#[tokio::test]
async fn a_deleted_object_waits_until_its_service_can_be_deleted() {
    let hub = Hub::with_deleted_object().await;
    hub.kubernetes.lock().refuses = Some(Method::GET);
    assert!(
        hub.reconcile().await.is_err(),
        "it cannot tell why the object is being deleted"
    );
    hub.kubernetes.lock().refuses = None;
    hub.runtime.fleet.command("", Command::SetFrozen(true)).await.unwrap();
    assert_eq!(hub.reconcile().await.unwrap(), Action::requeue(RETRY_PERIOD));
    assert_eq!(hub.source(), from_the_object());
    assert_eq!(hub.finalizers(), json!([FINALIZER]));

    hub.runtime.fleet.command("", Command::SetFrozen(false)).await.unwrap();
    hub.reconcile().await.unwrap();
    assert_eq!(hub.source(), None);
    assert_eq!(hub.finalizers(), json!([]));
}

#[tokio::test]
async fn an_object_that_goes_with_its_namespace_leaves_its_service_running() {
    let hub = Hub::with_deleted_object().await;
    hub.kubernetes.lock().namespace_deleted = Some(DELETED);
    hub.reconcile().await.unwrap();
    assert_eq!(hub.source(), Some(Source::Orphaned));
    assert_eq!(hub.finalizers(), json!([]));
}

#[tokio::test]
async fn an_edit_that_only_a_new_list_shows_is_announced_once_it_is_in_the_cache() {
    let list = |generation: i64| {
        let mut object: DynamicObject = serde_json::from_value(manifest("chat", json!({}))).unwrap();
        object.metadata.generation = Some(generation);
        [Event::Init, Event::InitApply(object), Event::InitDone]
    };
    let (objects, changed) = cache(stream::iter([list(1), list(2)].concat()).map(Ok));
    let cached = changed.map(|object| {
        let cached = objects.get(&object_ref(&key_of(&object.unwrap())));
        cached.and_then(|object| object.metadata.generation)
    });
    assert_eq!(cached.collect::<Vec<_>>().await, [Some(1), Some(2)]);
}
