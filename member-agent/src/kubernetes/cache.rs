//! The objects of one kind, kept up to date by a watch. Unlike kube's reflector it is indexed by owner, so that
//! a pass costs the same however many other objects there are.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem,
    pin::pin,
    sync::Arc,
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::RwLock;
use rayfleet_resources::names::ObjectKey;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::{key_of, stripped::Stripped};

/// A watch whose packets vanish looks like a quiet one, so it is renewed this often.
const WATCH_SECONDS: u32 = 60;
/// Whole objects are in memory only a page at a time.
const PAGE_SIZE: u32 = 100;

/// The namespaces that the agent works in. With none, it works in all.
#[derive(Clone, Default)]
pub struct Scope(pub BTreeSet<String>);

impl Scope {
    pub fn is_whole_cluster(&self) -> bool {
        self.0.is_empty()
    }

    pub fn and(&self, namespace: &str) -> Self {
        Self(
            self.0
                .iter()
                .cloned()
                .chain((!self.is_whole_cluster()).then(|| namespace.to_owned()))
                .collect(),
        )
    }
}

type Listener<K> = Box<dyn Fn(&K) + Send + Sync>;

pub struct Cache<K> {
    contents: RwLock<Contents<K>>,
    listeners: RwLock<Vec<Listener<K>>>,
}

struct Contents<K> {
    objects: BTreeMap<ObjectKey, Arc<K>>,
    /// The controller's UID, and the object's key.
    by_owner: BTreeSet<(String, ObjectKey)>,
}

pub fn controller(object: &impl Resource) -> Option<&OwnerReference> {
    object
        .owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
}

impl<K: Resource> Contents<K> {
    /// Returns the old and the new object, as far as there are any.
    fn set(&mut self, key: &ObjectKey, new: Option<K>) -> impl Iterator<Item = Arc<K>> + use<K> {
        let index_entry = |object: &Arc<K>| controller(&**object).map(|owner| (owner.uid.clone(), key.clone()));
        let old = self.objects.remove(key);
        let new = new.map(Arc::new);
        if let Some(entry) = old.as_ref().and_then(index_entry) {
            self.by_owner.remove(&entry);
        }
        self.by_owner.extend(new.as_ref().and_then(index_entry));
        self.objects.extend(new.clone().map(|object| (key.clone(), object)));
        old.into_iter().chain(new)
    }
}

impl<K> Cache<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    /// Returns once the first full list is in. `keep` drops the fields, or the objects, that nobody reads.
    pub async fn start(client: &Client, config: watcher::Config, keep: fn(K) -> Option<K>) -> Arc<Self> {
        Self::following(vec![Api::all(client.clone())], config, keep).await
    }

    pub async fn within(scope: &Scope, client: &Client, config: watcher::Config, keep: fn(K) -> Option<K>) -> Arc<Self>
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        if scope.is_whole_cluster() {
            return Self::start(client, config, keep).await;
        }
        Self::following(
            scope
                .0
                .iter()
                .map(|name| Api::namespaced(client.clone(), name))
                .collect(),
            config,
            keep,
        )
        .await
    }

    async fn following(apis: Vec<Api<Stripped<K>>>, config: watcher::Config, keep: fn(K) -> Option<K>) -> Arc<Self> {
        let contents = Contents {
            objects: BTreeMap::new(),
            by_owner: BTreeSet::new(),
        };
        let cache = Arc::new(Self {
            contents: RwLock::new(contents),
            listeners: RwLock::default(),
        });
        let config = config.timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
        join_all(
            apis.into_iter()
                .map(|api| cache.clone().follow(api, config.clone(), keep)),
        )
        .await;
        cache
    }

    async fn follow(self: Arc<Self>, api: Api<Stripped<K>>, config: watcher::Config, keep: fn(K) -> Option<K>) {
        let namespace = api.namespace().map(str::to_owned);
        let is_listed = move |key: &&ObjectKey| namespace.as_ref().is_none_or(|own| *own == key.namespace);
        let events = watcher(api, config).default_backoff();
        let entry = move |object: Stripped<K>| {
            let key = key_of(&object);
            let valid = object
                .0
                .inspect_err(|_| tracing::warn!(kind = %K::kind(&()), %key, "ignoring a malformed object"));
            (key, valid.ok().and_then(keep))
        };
        let (filled, is_filled) = oneshot::channel();

        tokio::spawn(async move {
            let mut events = pin!(events);
            let mut filled = Some(filled);
            let mut listed = BTreeMap::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(watcher::Event::Apply(object)) => self.change([entry(object)]),
                    Ok(watcher::Event::Delete(object)) => self.change([(key_of(&object), None)]),
                    Ok(watcher::Event::Init) => listed.clear(),
                    Ok(watcher::Event::InitApply(object)) => {
                        listed.extend(Some(entry(object)).filter(|(_, kept)| kept.is_some()))
                    }
                    Ok(watcher::Event::InitDone) => {
                        for key in self.contents.read().objects.keys().filter(&is_listed) {
                            listed.entry(key.clone()).or_default();
                        }
                        self.change(mem::take(&mut listed));
                        filled.take().map(|filled| filled.send(()));
                    }
                    // The watch of a quiet kind falls behind the API server's history, and simply lists again.
                    Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                    Err(cause) => {
                        tracing::warn!(kind = %K::kind(&()), %cause, "a watch failed; trying again");
                    }
                }
            }
        });
        let _ = is_filled.await;
    }

    fn change(&self, changes: impl IntoIterator<Item = (ObjectKey, Option<K>)>) {
        let mut contents = self.contents.write();
        let affected: Vec<_> = changes
            .into_iter()
            .flat_map(|(key, object)| contents.set(&key, object))
            .collect();
        drop(contents);
        for listener in self.listeners.read().iter() {
            affected.iter().for_each(|object| listener(object));
        }
    }

    pub fn on_any_change(&self, listener: impl Fn() + Send + Sync + 'static) {
        self.listen(move |_| listener());
    }

    /// Calls `listener` with every object now, and with the old and the new one after each change.
    pub fn listen(&self, listener: impl Fn(&K) + Send + Sync + 'static) {
        let mut listeners = self.listeners.write();
        self.all().iter().for_each(|object| listener(object));
        listeners.push(Box::new(listener));
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.contents.read().objects.get(key).cloned()
    }

    pub fn count(&self) -> usize {
        self.contents.read().objects.len()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.contents.read().objects.keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.contents.read().objects.values().cloned().collect()
    }

    /// The objects in the namespace of `neighbour`.
    pub fn beside(&self, neighbour: &impl Resource) -> Vec<Arc<K>> {
        let first = ObjectKey::new(neighbour.namespace().unwrap_or_default(), "");
        let contents = self.contents.read();
        let later = contents.objects.range(&first..);
        let same = later.take_while(|(key, _)| key.namespace == first.namespace);
        same.map(|(_, object)| object.clone()).collect()
    }

    /// The objects that `owner` controls, by name.
    pub fn owned_by(&self, owner: &impl Resource) -> Vec<Arc<K>> {
        let uid = owner.uid().unwrap_or_default();
        let contents = self.contents.read();
        let entries = contents.by_owner.range((uid.clone(), ObjectKey::new("", ""))..);
        entries
            .take_while(|(owner, _)| *owner == uid)
            .filter_map(|(_, key)| contents.objects.get(key).cloned())
            .collect()
    }
}
