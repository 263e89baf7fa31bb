//! A gateway's links to one member.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{Link, Session, client, ping::Answer};

/// With those that are stalled or draining.
const MAX_LINKS: usize = 64;

const MAX_ROUND_TRIP: Duration = Duration::from_millis(500);

pub(crate) type LinkId = usize;

pub struct LinkSet {
    state: watch::Sender<State>,
    next_id: AtomicUsize,
    turn: AtomicUsize,
}

struct State {
    links: BTreeMap<LinkId, Entry>,
    /// Until then a new link is expected, so a caller that finds none waits.
    expected_until: Instant,
    round_trip: Duration,
    /// Why the last attempt to make a link failed.
    failure: Option<(ErrorKind, String)>,
}

enum Entry {
    Starting,
    Answering(Link),
    Stalled(Link),
    Draining,
}

impl State {
    fn answering(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter_map(|entry| match entry {
            Entry::Answering(link) => Some(link),
            _ => None,
        })
    }

    /// Stalled links count only when no other is left. The caller's time limit then finds the member unreachable.
    fn usable(&self) -> Vec<Link> {
        let mut links: Vec<_> = self.answering().cloned().collect();
        if links.is_empty() {
            links.extend(self.links.values().filter_map(|entry| match entry {
                Entry::Stalled(link) => Some(link.clone()),
                _ => None,
            }));
        }
        links
    }

    /// A link that was in order is likely to be replaced at once, as when one replica of the ingress stops.
    fn retire(&mut self, id: LinkId, successor: Option<Entry>) {
        if let Some(Entry::Answering(link)) = self.links.remove(&id) {
            link.status.set_doubtful(true);
            self.expected_until = Instant::now() + Duration::from_millis(300) + self.round_trip * 4;
        }
        self.links.extend(successor.map(|entry| (id, entry)));
    }

    fn error(&self) -> io::Error {
        // A refusal tells the caller that the connections which are open may still work.
        if self.links.values().any(|entry| matches!(entry, Entry::Draining)) {
            return io::Error::new(ErrorKind::ConnectionRefused, "the member's ingress is stopping");
        }
        match &self.failure {
            Some((kind, cause)) => io::Error::new(*kind, cause.clone()),
            None => io::Error::new(ErrorKind::NotConnected, "there is no link to the member's ingress"),
        }
    }
}

impl LinkSet {
    /// For `first_link_within`, a caller waits for the first link instead of failing.
    pub fn new(first_link_within: Duration) -> Arc<Self> {
        Arc::new(Self {
            state: watch::Sender::new(State {
                links: BTreeMap::new(),
                expected_until: Instant::now() + first_link_within,
                round_trip: Duration::ZERO,
                failure: None,
            }),
            next_id: AtomicUsize::new(0),
            turn: AtomicUsize::new(0),
        })
    }

    /// The links to try, each time starting with another. The list is never empty.
    pub async fn links(&self) -> io::Result<Vec<Link>> {
        let mut changes = self.state.subscribe();
        loop {
            let deadline = {
                let state = changes.borrow_and_update();
                let mut links = state.usable();
                if !links.is_empty() {
                    let first = self.turn.fetch_add(1, Ordering::Relaxed) % links.len();
                    links.rotate_left(first);
                    return Ok(links);
                }
                if state.expected_until <= Instant::now() {
                    return Err(state.error());
                }
                state.expected_until
            };
            let _ = timeout_at(deadline, changes.changed()).await;
        }
    }

    pub fn answering(&self) -> usize {
        self.state.borrow().answering().count()
    }

    /// Whether there is no link, and one may still come in time.
    pub fn is_awaited(&self) -> bool {
        let state = self.state.borrow();
        state.answering().next().is_none() && Instant::now() < state.expected_until
    }

    /// Resolves once fewer than `count` links answer.
    pub async fn until_fewer_than(&self, count: usize) {
        let mut changes = self.state.subscribe();
        let _ = changes.wait_for(|state| state.answering().count() < count).await;
    }

    pub fn record_failure(&self, cause: &io::Error) {
        self.state.send_modify(|state| {
            state.failure = Some((cause.kind(), cause.to_string()));
            state.expected_until = Instant::now();
        });
    }

    /// Runs a link in the background, and returns its end once it has answered.
    pub async fn add<S>(self: &Arc<Self>, session: Session<S>) -> io::Result<impl Future<Output = ()> + use<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let has_room = self.state.send_if_modified(|state| {
            state.links.len() < MAX_LINKS && state.links.insert(id, Entry::Starting).is_none()
        });
        if !has_room {
            return Err(io::Error::other(format!("there are {MAX_LINKS} links already")));
        }
        let set = Arc::downgrade(self);
        let task = tokio::spawn(async move {
            let outcome = client::run(session, set.clone(), id).await;
            if let Some(set) = set.upgrade() {
                set.state.send_modify(|state| state.retire(id, None));
            }
            outcome
        });
        let mut changes = self.state.subscribe();
        let started = changes.wait_for(|state| !matches!(state.links.get(&id), Some(Entry::Starting)));
        if !started.await.is_ok_and(|state| state.links.contains_key(&id)) {
            task.await??;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(async move {
            if let Ok(Err(cause)) = task.await {
                tracing::debug!(%cause, "a link ended");
            }
        })
    }

    /// `new` is the link itself, with its first answer.
    pub(crate) fn record_ping(&self, id: LinkId, new: Option<Link>, answer: Answer) {
        self.state.send_if_modified(|state| {
            if let Answer::RoundTrip(round_trip) = answer {
                state.round_trip = round_trip.min(MAX_ROUND_TRIP);
            }
            let entry = match (state.links.get(&id), new, answer) {
                (Some(Entry::Starting), Some(link), _) => {
                    state.failure = None;
                    Entry::Answering(link)
                }
                (Some(Entry::Stalled(link)), _, Answer::RoundTrip(_)) => Entry::Answering(link.clone()),
                (Some(Entry::Answering(link)), _, Answer::Overdue) => Entry::Stalled(link.clone()),
                _ => return false,
            };
            if let Entry::Answering(link) | Entry::Stalled(link) = &entry {
                link.status.set_doubtful(matches!(entry, Entry::Stalled(_)));
            }
            state.links.insert(id, entry);
            true
        });
    }

    pub(crate) fn mark_draining(&self, id: LinkId) {
        self.state.send_modify(|state| state.retire(id, Some(Entry::Draining)));
    }
}
