//! Takes services from the FleetService objects of the cluster in which the leader runs. A service is deleted only
//! while its object shows that it is being deleted: an object that is merely not there means nothing.

mod reconcile;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    future::{pending, ready},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use futures::{Stream, StreamExt, TryStreamExt, future::join_all, stream};
use http::{HeaderValue, header};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        reflector::{ObjectRef, Store, store::Writer},
        watcher::{self, Event, watcher},
    },
};
use rayfleet_resources::{
    fleet,
    names::{self, ObjectKey},
};
use rayfleet_startup::USER_AGENT;
use tokio::time::{sleep, timeout};

use self::reconcile::Reconciler;
use crate::runtime::FleetHandle;

/// Changes of the services' statuses gather for this long. The controller's own debounce would never end for a service
/// that keeps changing.
const STATUS_PERIOD: Duration = Duration::from_millis(200);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(20);
/// For each namespace that is watched.
const CONCURRENCY: u16 = 8;
/// A watch whose packets vanish looks like a quiet one, so it is renewed this often.
const WATCH_SECONDS: u32 = 60;

#[derive(Args)]
pub struct GitOpsOptions {
    /// Take services from the FleetService objects of the cluster of $KUBECONFIG, or of this pod, too
    #[arg(long)]
    gitops: bool,
    /// Take only the objects in this namespace; may be repeated
    #[arg(long, value_name = "NAME", requires = "gitops", value_delimiter = ',', value_parser = names::parse_dns_label)]
    gitops_namespace: Vec<String>,
}

pub struct GitOps {
    client: Client,
    /// Empty for all namespaces.
    namespaces: BTreeSet<String>,
}

impl GitOpsOptions {
    pub async fn connect(self) -> Result<Option<GitOps>> {
        if !self.gitops {
            return Ok(None);
        }
        let mut config = kube::Config::infer()
            .await
            .context("--gitops: finding the Kubernetes API")?;
        config
            .headers
            .push((header::USER_AGENT, HeaderValue::from_static(USER_AGENT)));
        let client = Client::try_from(config).context("--gitops: connecting to the Kubernetes API")?;
        Ok(Some(GitOps {
            client,
            namespaces: self.gitops_namespace.into_iter().collect(),
        }))
    }
}

fn resource() -> ApiResource {
    let (group, version) = fleet::API_VERSION.split_once('/').unwrap_or_default();
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, fleet::KIND))
}

fn key_of(object: &DynamicObject) -> ObjectKey {
    ObjectKey::new(object.namespace().unwrap_or_default(), object.name_any())
}

fn object_ref(key: &ObjectKey) -> ObjectRef<DynamicObject> {
    ObjectRef::new_with(&key.name, resource()).within(&key.namespace)
}

impl GitOps {
    /// Runs for one term of the leader.
    pub async fn run(&self, fleet: FleetHandle) -> Infallible {
        let in_namespace = |name: &String| Api::namespaced_with(self.client.clone(), name, &resource());
        let mut apis: Vec<_> = self.namespaces.iter().map(in_namespace).collect();
        if apis.is_empty() {
            apis.push(Api::all_with(self.client.clone(), &resource()));
        }
        join_all(apis.into_iter().map(|api| self.control(api, fleet.clone()))).await;
        pending().await
    }

    async fn control(&self, api: Api<DynamicObject>, fleet: FleetHandle) {
        let watch = watcher::Config::default().timeout(WATCH_SECONDS).page_size(100);
        let (objects, triggers) = cache(watcher(api, watch));
        let controller = Controller::for_stream_with(triggers, objects.clone(), resource())
            .with_config(controller::Config::default().concurrency(CONCURRENCY));
        let reconciler = Reconciler::new(self.client.clone(), fleet.clone(), objects.clone());
        let changed = changed_services(fleet).map(|key| object_ref(&key));
        controller
            .reconcile_on(changed.filter(move |object| ready(objects.get(object).is_some())))
            .run(reconcile, |_, never, _| match *never {}, Arc::new(reconciler))
            .for_each(async |outcome| match outcome {
                Err(controller::Error::QueueError(watcher::Error::WatchError(status))) if status.code == 410 => {}
                Err(controller::Error::QueueError(cause)) => {
                    tracing::warn!(%cause, "cannot watch FleetService objects; their services stay as they are");
                }
                _ => {}
            })
            .await;
    }
}

/// A cache of the watched objects, and a stream of those that have changed in it. A new list reaches the cache only
/// with its last page, so its objects are announced then, and not page by page as the controller's own watch does.
fn cache(
    events: impl Stream<Item = watcher::Result<Event<DynamicObject>>>,
) -> (Store<DynamicObject>, impl Stream<Item = watcher::Result<DynamicObject>>) {
    let writer = Writer::new(resource());
    let objects = writer.as_reader();
    let listed = objects.clone();
    let changed = events
        .modify(|object| object.metadata.managed_fields = None)
        .reflect(writer)
        .map_ok(move |event| {
            let changed = match event {
                Event::Apply(object) => vec![Arc::new(object)],
                Event::InitDone => listed.state(),
                Event::Init | Event::InitApply(_) | Event::Delete(_) => Vec::new(),
            };
            stream::iter(changed).map(|object| Ok(Arc::unwrap_or_clone(object)))
        });
    (objects, changed.try_flatten())
}

/// The keys of all services at first, and then of those whose status changes.
fn changed_services(fleet: FleetHandle) -> impl Stream<Item = ObjectKey> + Send + 'static {
    let subscriber = fleet.published.services.subscribe();
    let batches = stream::unfold((fleet, subscriber), async |(fleet, mut subscriber)| {
        sleep(STATUS_PERIOD).await;
        let changes = match subscriber.next().await {
            Some(batch) => batch.changes,
            None => {
                subscriber = fleet.published.services.subscribe();
                Vec::new()
            }
        };
        Some((stream::iter(changes), (fleet, subscriber)))
    });
    batches.flatten().map(|(key, _)| key)
}

async fn reconcile(object: Arc<DynamicObject>, reconciler: Arc<Reconciler>) -> Result<Action, Infallible> {
    let outcome = timeout(RECONCILE_TIMEOUT, reconciler.reconcile(&object))
        .await
        .context("no answer")
        .flatten();
    Ok(outcome.unwrap_or_else(|error| {
        let code = match error.downcast_ref() {
            Some(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        };
        if !matches!(code, Some(404 | 409)) {
            // Only the error's context is logged, since its cause may quote the object.
            tracing::warn!(object = %key_of(&object), code, "{error}; trying again");
        }
        Action::requeue(RETRY_PERIOD)
    }))
}
