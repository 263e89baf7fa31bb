//! A map that any number of streams can subscribe to. A subscriber gets only the newest value of each key that
//! changed, so a slow one skips to the present and never builds a backlog.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt, mem,
    ops::Bound,
    str::FromStr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rayfleet_resources::names::ObjectKey;
use tokio::sync::Notify;

/// A subscriber with more dirty keys than this is ended, and has to start again from the whole map.
const MAX_DIRTY_KEYS: usize = 50_000;

/// A subscriber can resume from as far back as this many changes, on a map that keeps a history.
const MAX_HISTORY: usize = 20_000;

/// A moment in the life of one map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bookmark {
    map: u64,
    changes: u64,
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.map, self.changes)
    }
}

impl FromStr for Bookmark {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (map, changes) = text.split_once('-').ok_or(())?;
        let [map, changes] = [map, changes].map(|digits| u64::from_str_radix(digits, 16).map_err(drop));
        Ok(Self {
            map: map?,
            changes: changes?,
        })
    }
}

pub struct WatchMap<V>(Mutex<Inner<V>>);

struct Inner<V> {
    entries: BTreeMap<ObjectKey, Arc<V>>,
    generation: u64,
    subscribers: Vec<Weak<DirtySet>>,
    bookmark: Bookmark,
    /// The keys of the latest changes.
    history: Option<VecDeque<ObjectKey>>,
}

#[derive(Default)]
struct DirtySet {
    keys: Mutex<BTreeSet<ObjectKey>>,
    changed: Notify,
}

pub struct Subscriber<V> {
    map: Arc<WatchMap<V>>,
    dirty: Arc<DirtySet>,
    has_started: bool,
    is_resumed: bool,
}

pub struct Batch<V> {
    /// A subscriber that has applied this batch holds every value that was published up to this generation.
    pub generation: u64,
    pub bookmark: Bookmark,
    /// This is the first batch, with the whole map.
    pub complete: bool,
    pub changes: Vec<Change<V>>,
}

/// The value is `None` for a key that was removed.
pub type Change<V> = (ObjectKey, Option<Arc<V>>);

impl<V: PartialEq> WatchMap<V> {
    pub fn new(generation: u64) -> Arc<Self> {
        let bookmark = Bookmark {
            map: rand::random(),
            changes: 0,
        };
        Arc::new(Self(Mutex::new(Inner {
            entries: BTreeMap::new(),
            generation,
            subscribers: Vec::new(),
            bookmark,
            history: None,
        })))
    }

    pub fn with_history(generation: u64) -> Arc<Self> {
        let map = Self::new(generation);
        map.0.lock().history = Some(VecDeque::new());
        map
    }

    /// Applies all the changes in one step. A value that is equal to the present one is no change.
    pub fn publish(&self, generation: u64, changes: impl IntoIterator<Item = Change<V>>) {
        let mut inner = self.0.lock();
        inner.generation = generation;
        let mut changed = Vec::new();
        for (key, value) in changes {
            if inner.entries.get(&key) != value.as_ref() {
                match value {
                    Some(value) => inner.entries.insert(key.clone(), value),
                    None => inner.entries.remove(&key),
                };
                changed.push(key);
            }
        }
        inner.bookmark.changes += changed.len() as u64;
        if let Some(history) = &mut inner.history {
            history.extend(changed.iter().cloned());
            history.drain(..history.len().saturating_sub(MAX_HISTORY));
        }
        if !changed.is_empty() {
            inner
                .subscribers
                .retain(|dirty| dirty.upgrade().is_some_and(|dirty| dirty.mark_dirty(&changed)));
        }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<V>> {
        self.0.lock().entries.get(key).cloned()
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.0.lock().entries.values().cloned().collect()
    }

    /// Shows `visit` the entries after a key, in order, until it returns false. The map is locked meanwhile.
    pub fn scan(&self, after: Option<&ObjectKey>, mut visit: impl FnMut(&ObjectKey, &Arc<V>) -> bool) -> Bookmark {
        let (inner, start) = (self.0.lock(), after.map_or(Bound::Unbounded, Bound::Excluded));
        inner
            .entries
            .range((start, Bound::Unbounded))
            .all(|(key, value)| visit(key, value));
        inner.bookmark
    }

    pub fn subscribe(self: &Arc<Self>) -> Subscriber<V> {
        self.resume(None)
    }

    /// Its first batch has only what has changed `since` then, or the whole map if that is not known.
    pub fn resume(self: &Arc<Self>, since: Option<Bookmark>) -> Subscriber<V> {
        let dirty = Arc::<DirtySet>::default();
        let mut inner = self.0.lock();
        inner.subscribers.retain(|dirty| dirty.strong_count() > 0);
        inner.subscribers.push(Arc::downgrade(&dirty));
        let missed = since.filter(|since| since.map == inner.bookmark.map).and_then(|since| {
            let (history, count) = (
                inner.history.as_ref()?,
                inner.bookmark.changes.checked_sub(since.changes)?,
            );
            Some(history.range(history.len().checked_sub(count.try_into().ok()?)?..))
        });
        let is_resumed = missed.map(|keys| dirty.keys.lock().extend(keys.cloned())).is_some();
        Subscriber {
            map: self.clone(),
            dirty,
            has_started: false,
            is_resumed,
        }
    }
}

impl DirtySet {
    /// Returns whether its subscriber is still within the bound.
    fn mark_dirty(&self, keys: &[ObjectKey]) -> bool {
        let mut dirty = self.keys.lock();
        dirty.extend(keys.iter().cloned());
        self.changed.notify_one();
        dirty.len() <= MAX_DIRTY_KEYS
    }
}

impl<V> Subscriber<V> {
    /// The whole map at first, then what has changed. `None` once this subscriber has fallen too far behind.
    pub async fn next(&mut self) -> Option<Batch<V>> {
        loop {
            {
                let inner = self.map.0.lock();
                let keys = mem::take(&mut *self.dirty.keys.lock());
                if keys.len() > MAX_DIRTY_KEYS {
                    return None;
                }
                let is_first = !mem::replace(&mut self.has_started, true);
                let complete = is_first && !self.is_resumed;
                if is_first || !keys.is_empty() {
                    let keys = if complete {
                        inner.entries.keys().cloned().collect()
                    } else {
                        keys
                    };
                    let changes = keys
                        .into_iter()
                        .map(|key| (key.clone(), inner.entries.get(&key).cloned()));
                    return Some(Batch {
                        generation: inner.generation,
                        bookmark: inner.bookmark,
                        complete,
                        changes: changes.collect(),
                    });
                }
            }
            self.dirty.changed.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn key(name: impl Into<String>) -> ObjectKey {
        ObjectKey::new("default", name)
    }

    #[tokio::test]
    async fn a_slow_subscriber_gets_only_the_newest_values() {
        let map = WatchMap::new(1);
        map.publish(1, [(key("a"), Some(Arc::new(1))), (key("b"), Some(Arc::new(1)))]);
        let mut subscriber = map.subscribe();
        let first = subscriber.next().await.unwrap();
        assert!(first.complete && first.changes.len() == 2);

        map.publish(2, [(key("a"), Some(Arc::new(1))), (key("absent"), None)]);
        assert!(subscriber.next().now_or_never().is_none());

        map.publish(3, [(key("a"), Some(Arc::new(2)))]);
        map.publish(4, [(key("a"), Some(Arc::new(3))), (key("b"), None)]);
        let second = subscriber.next().await.unwrap();
        assert_eq!((second.generation, second.complete), (4, false));
        assert_eq!(second.changes, [(key("a"), Some(Arc::new(3))), (key("b"), None)]);
    }

    #[tokio::test]
    async fn a_subscriber_resumes_only_from_what_this_map_remembers() {
        let map = WatchMap::with_history(1);
        map.publish(1, [(key("a"), Some(Arc::new(1))), (key("b"), Some(Arc::new(1)))]);
        let since = map.subscribe().next().await.unwrap().bookmark.to_string().parse().ok();
        assert!(
            map.resume(since)
                .next()
                .await
                .is_some_and(|batch| !batch.complete && batch.changes.is_empty())
        );
        map.publish(2, [(key("b"), None)]);
        assert_eq!(map.resume(since).next().await.unwrap().changes, [(key("b"), None)]);

        assert!(
            WatchMap::<()>::with_history(1)
                .resume(since)
                .next()
                .await
                .unwrap()
                .complete
        );
        map.publish(
            3,
            (0..MAX_HISTORY).map(|index| (key(index.to_string()), Some(Arc::new(0)))),
        );
        assert!(map.resume(since).next().await.unwrap().complete);
    }

    #[tokio::test]
    async fn a_subscriber_that_falls_too_far_behind_is_ended() {
        let map = WatchMap::new(1);
        let mut subscriber = map.subscribe();
        subscriber.next().await.unwrap();
        map.publish(
            2,
            (0..=MAX_DIRTY_KEYS).map(|index| (key(index.to_string()), Some(Arc::new(())))),
        );
        assert!(subscriber.next().await.is_none());
    }
}
