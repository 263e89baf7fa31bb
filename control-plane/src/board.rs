//! A map that any number of streams can follow. A follower is owed only the newest value of each key that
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

/// A follower that is owed more keys than this is ended, and has to start again from the whole map.
const MAX_OWED_KEYS: usize = 50_000;

/// A follower can resume from as far back as this many changes, on a board that keeps a history.
const MAX_HISTORY: usize = 20_000;

/// A moment in the life of one board.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bookmark {
    board: u64,
    changes: u64,
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.board, self.changes)
    }
}

impl FromStr for Bookmark {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (board, changes) = text.split_once('-').ok_or(())?;
        let [board, changes] = [board, changes].map(|digits| u64::from_str_radix(digits, 16).map_err(drop));
        Ok(Self { board: board?, changes: changes? })
    }
}

pub struct Board<V>(Mutex<Contents<V>>);

struct Contents<V> {
    entries: BTreeMap<ObjectKey, Arc<V>>,
    generation: u64,
    inboxes: Vec<Weak<Inbox>>,
    bookmark: Bookmark,
    /// The keys of the latest changes.
    history: Option<VecDeque<ObjectKey>>,
}

#[derive(Default)]
struct Inbox {
    owed: Mutex<BTreeSet<ObjectKey>>,
    changed: Notify,
}

pub struct Follower<V> {
    board: Arc<Board<V>>,
    inbox: Arc<Inbox>,
    has_started: bool,
    is_resumed: bool,
}

pub struct Batch<V> {
    /// A follower that has applied this batch holds every value that was posted up to this generation.
    pub generation: u64,
    pub bookmark: Bookmark,
    /// This is the first batch, with the whole map.
    pub complete: bool,
    pub changes: Vec<Change<V>>,
}

/// With nothing for a key that was removed.
pub type Change<V> = (ObjectKey, Option<Arc<V>>);

impl<V: PartialEq> Board<V> {
    pub fn new(generation: u64) -> Arc<Self> {
        let bookmark = Bookmark { board: rand::random(), changes: 0 };
        Arc::new(Self(Mutex::new(Contents {
            entries: BTreeMap::new(),
            generation,
            inboxes: Vec::new(),
            bookmark,
            history: None,
        })))
    }

    pub fn with_history(generation: u64) -> Arc<Self> {
        let board = Self::new(generation);
        board.0.lock().history = Some(VecDeque::new());
        board
    }

    /// Applies all the changes in one step, and returns the keys whose value is now different.
    pub fn post(&self, generation: u64, changes: impl IntoIterator<Item = (ObjectKey, Option<V>)>) -> Vec<ObjectKey> {
        let mut contents = self.0.lock();
        contents.generation = generation;
        let mut changed = Vec::new();
        for (key, value) in changes {
            if contents.entries.get(&key).map(Arc::as_ref) != value.as_ref() {
                match value {
                    Some(value) => contents.entries.insert(key.clone(), Arc::new(value)),
                    None => contents.entries.remove(&key),
                };
                changed.push(key);
            }
        }
        contents.bookmark.changes += changed.len() as u64;
        if let Some(history) = &mut contents.history {
            history.extend(changed.iter().cloned());
            history.drain(..history.len().saturating_sub(MAX_HISTORY));
        }
        if !changed.is_empty() {
            contents.inboxes.retain(|inbox| inbox.upgrade().is_some_and(|inbox| inbox.owe(&changed)));
        }
        changed
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<V>> {
        self.0.lock().entries.get(key).cloned()
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.0.lock().entries.values().cloned().collect()
    }

    /// Shows `visit` the entries after a key, in order, until it returns false. The board is locked meanwhile.
    pub fn scan(&self, after: Option<&ObjectKey>, mut visit: impl FnMut(&ObjectKey, &Arc<V>) -> bool) -> Bookmark {
        let (contents, start) = (self.0.lock(), after.map_or(Bound::Unbounded, Bound::Excluded));
        contents.entries.range((start, Bound::Unbounded)).all(|(key, value)| visit(key, value));
        contents.bookmark
    }

    pub fn follow(self: &Arc<Self>) -> Follower<V> {
        self.resume(None)
    }

    /// Its first batch has only what has changed `since` then, or the whole map if that is not known.
    pub fn resume(self: &Arc<Self>, since: Option<Bookmark>) -> Follower<V> {
        let inbox = Arc::<Inbox>::default();
        let mut contents = self.0.lock();
        contents.inboxes.retain(|inbox| inbox.strong_count() > 0);
        contents.inboxes.push(Arc::downgrade(&inbox));
        let missed = since.filter(|since| since.board == contents.bookmark.board).and_then(|since| {
            let (history, count) = (contents.history.as_ref()?, contents.bookmark.changes.checked_sub(since.changes)?);
            Some(history.range(history.len().checked_sub(count.try_into().ok()?)?..))
        });
        let is_resumed = missed.map(|keys| inbox.owed.lock().extend(keys.cloned())).is_some();
        Follower { board: self.clone(), inbox, has_started: false, is_resumed }
    }
}

impl Inbox {
    /// Returns whether its follower is still within the bound.
    fn owe(&self, keys: &[ObjectKey]) -> bool {
        let mut owed = self.owed.lock();
        owed.extend(keys.iter().cloned());
        self.changed.notify_one();
        owed.len() <= MAX_OWED_KEYS
    }
}

impl<V> Follower<V> {
    /// The whole map at first, then what has changed. Nothing once this follower has fallen too far behind.
    pub async fn next(&mut self) -> Option<Batch<V>> {
        loop {
            {
                let contents = self.board.0.lock();
                let owed = mem::take(&mut *self.inbox.owed.lock());
                if owed.len() > MAX_OWED_KEYS {
                    return None;
                }
                let is_first = !mem::replace(&mut self.has_started, true);
                let complete = is_first && !self.is_resumed;
                if is_first || !owed.is_empty() {
                    let keys = if complete { contents.entries.keys().cloned().collect() } else { owed };
                    let changes = keys.into_iter().map(|key| (key.clone(), contents.entries.get(&key).cloned()));
                    return Some(Batch {
                        generation: contents.generation,
                        bookmark: contents.bookmark,
                        complete,
                        changes: changes.collect(),
                    });
                }
            }
            self.inbox.changed.notified().await;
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
    async fn a_slow_follower_gets_only_the_newest_values() {
        let board = Board::new(1);
        board.post(1, [(key("a"), Some(1)), (key("b"), Some(1))]);
        let mut follower = board.follow();
        let first = follower.next().await.unwrap();
        assert!(first.complete && first.changes.len() == 2);

        assert!(board.post(2, [(key("a"), Some(1)), (key("absent"), None)]).is_empty());
        assert!(follower.next().now_or_never().is_none());

        board.post(3, [(key("a"), Some(2))]);
        board.post(4, [(key("a"), Some(3)), (key("b"), None)]);
        let second = follower.next().await.unwrap();
        assert_eq!((second.generation, second.complete), (4, false));
        assert_eq!(second.changes, [(key("a"), Some(Arc::new(3))), (key("b"), None)]);
    }

    #[tokio::test]
    async fn a_follower_resumes_only_from_what_this_board_remembers() {
        let board = Board::with_history(1);
        board.post(1, [(key("a"), Some(1)), (key("b"), Some(1))]);
        let since = board.follow().next().await.unwrap().bookmark.to_string().parse().ok();
        assert!(board.resume(since).next().await.is_some_and(|batch| !batch.complete && batch.changes.is_empty()));
        board.post(2, [(key("b"), None)]);
        assert_eq!(board.resume(since).next().await.unwrap().changes, [(key("b"), None)]);

        assert!(Board::<()>::with_history(1).resume(since).next().await.unwrap().complete);
        board.post(3, (0..MAX_HISTORY).map(|index| (key(index.to_string()), Some(0))));
        assert!(board.resume(since).next().await.unwrap().complete);
    }

    #[tokio::test]
    async fn a_follower_that_falls_too_far_behind_is_ended() {
        let board = Board::new(1);
        let mut follower = board.follow();
        follower.next().await.unwrap();
        board.post(2, (0..=MAX_OWED_KEYS).map(|index| (key(index.to_string()), Some(()))));
        assert!(follower.next().await.is_none());
    }
}
