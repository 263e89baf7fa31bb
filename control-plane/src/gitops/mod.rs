//! Takes services from the FleetService objects of the cluster in which the leader runs. A service is deleted only
//! while its object shows that it is being deleted: an object that is merely not there means nothing.

mod object;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use futures::{StreamExt, stream};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use parking_lot::Mutex;
use rayfleet_resources::{
    fleet,
    names::{self, ObjectKey},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use self::object::Memory;
use crate::fleet::Fleet;

/// The least time from one round to the next, in which changes gather.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const PASS_TIMEOUT: Duration = Duration::from_secs(20);
const PASSES_AT_ONCE: usize = 8;
/// A watch whose packets vanish looks like a quiet one, so it is renewed this often.
const WATCH_SECONDS: u32 = 60;

#[derive(Args)]
pub struct GitOpsOptions {
    /// Take services from the FleetService objects of the cluster of $KUBECONFIG, or of this pod, too
    #[arg(long)]
    gitops: bool,
    /// Only from those in this namespace; may be repeated
    #[arg(long, value_name = "NAME", requires = "gitops", value_delimiter = ',', value_parser = names::parse_dns_label)]
    gitops_namespace: Vec<String>,
}

pub struct GitOps {
    client: Client,
    kind: ApiResource,
    namespaces: BTreeSet<String>,
}

/// What one term knows.
#[derive(Default)]
struct Desk {
    objects: Mutex<BTreeMap<ObjectKey, (DynamicObject, Memory)>>,
    stale: Mutex<BTreeSet<ObjectKey>>,
    has_work: Notify,
}

impl GitOpsOptions {
    pub async fn connect(self) -> Result<Option<GitOps>> {
        let Some((group, version)) = fleet::API_VERSION.split_once('/').filter(|_| self.gitops) else {
            return Ok(None);
        };
        let mut config = kube::Config::infer().await.context("--gitops: finding the Kubernetes API")?;
        config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(rayfleet_startup::USER_AGENT)));
        let client = Client::try_from(config).context("--gitops: connecting to the Kubernetes API")?;
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, fleet::KIND));
        Ok(Some(GitOps { client, kind, namespaces: self.gitops_namespace.into_iter().collect() }))
    }
}

fn key_of(object: &DynamicObject) -> ObjectKey {
    ObjectKey::new(object.namespace().unwrap_or_default(), object.name_any())
}

impl Desk {
    fn mark(&self, keys: impl IntoIterator<Item = ObjectKey>) {
        self.stale.lock().extend(keys);
        self.has_work.notify_one();
    }

    async fn follow_objects(&self, api: Api<DynamicObject>) {
        let (namespace, mut listed) = (api.namespace().map(str::to_owned), BTreeSet::new());
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(100);
        let mut events = watcher::watcher(api, config).default_backoff().boxed();
        while let Some(event) = events.next().await {
            let mut objects = self.objects.lock();
            listed.extend(if let Ok(Event::InitApply(object)) = &event { Some(key_of(object)) } else { None });
            match event {
                Ok(Event::Apply(mut object) | Event::InitApply(mut object)) => {
                    object.metadata.managed_fields = None;
                    let key = key_of(&object);
                    let memory = objects.remove(&key).map(|(_, memory)| memory).unwrap_or_default();
                    objects.insert(key.clone(), (object, memory));
                    self.mark([key]);
                }
                Ok(Event::Delete(object)) => drop(objects.remove(&key_of(&object))),
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitDone) => {
                    objects.retain(|key, _| {
                        listed.contains(key) || namespace.as_ref().is_some_and(|own| *own != key.namespace)
                    });
                }
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(cause) => {
                    tracing::warn!(%cause, "cannot watch FleetService objects; their services stay as they are")
                }
            }
        }
    }

    async fn follow_statuses(&self, fleet: &Fleet) {
        loop {
            let mut follower = fleet.statuses.follow();
            while let Some(batch) = follower.next().await {
                self.mark(batch.changes.into_iter().map(|(key, _)| key));
            }
        }
    }
}

impl GitOps {
    fn api(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &self.kind)
    }

    pub async fn run(&self, fleet: &Fleet) -> Infallible {
        let (desk, mut apis) = (Desk::default(), self.namespaces.iter().map(|name| self.api(name)).collect::<Vec<_>>());
        if apis.is_empty() {
            apis.push(Api::all_with(self.client.clone(), &self.kind));
        }
        let watches = futures::future::join_all(apis.into_iter().map(|api| desk.follow_objects(api)));
        tokio::join!(self.work(&desk, fleet), watches, desk.follow_statuses(fleet)).0
    }

    async fn work(&self, desk: &Desk, fleet: &Fleet) -> Infallible {
        let (mut unfinished, mut retry_at) = (BTreeSet::new(), Instant::now());
        loop {
            let _ = timeout(RETRY_PERIOD, desk.has_work.notified()).await;
            let mut stale = std::mem::take(&mut *desk.stale.lock());
            if retry_at <= Instant::now() {
                stale.append(&mut unfinished);
                retry_at = Instant::now() + RETRY_PERIOD;
            }
            let passes = stream::iter(stale).map(|key| self.pass(desk, fleet, key)).buffer_unordered(PASSES_AT_ONCE);
            unfinished.extend(passes.collect::<Vec<_>>().await.into_iter().flatten());
            sleep(PAUSE).await;
        }
    }

    /// Returns the key if it is to be tried again.
    async fn pass(&self, desk: &Desk, fleet: &Fleet, key: ObjectKey) -> Option<ObjectKey> {
        let (object, mut memory) = desk.objects.lock().get(&key).cloned()?;
        let outcome =
            timeout(PASS_TIMEOUT, self.tend(fleet, &key, object, &mut memory)).await.context("no answer").flatten();
        desk.objects.lock().entry(key.clone()).and_modify(|(_, kept)| *kept = memory);
        match outcome {
            Ok(is_done) => (!is_done).then_some(key),
            Err(error) => {
                // Not the whole error, which may quote the object.
                let code = error
                    .downcast_ref()
                    .and_then(|it| if let kube::Error::Api(status) = it { Some(status.code) } else { None });
                if !matches!(code, Some(404 | 409)) {
                    tracing::warn!(object = %key, code, "{error}; trying again");
                }
                Some(key)
            }
        }
    }
}
