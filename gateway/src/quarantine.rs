//! Keeps a request that kills whatever runs it from touring the fleet, even when its client sends it again.
//!
//! A replica's death takes innocent requests with it too. They are told apart in two ways: a request that has been
//! answered lately is innocent, and the others are sent again one at a time, so that the guilty one dies alone.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::{
    message::ForwardedRequest,
    queue::{Turn, Turns},
};

const MAX_DEATHS: u32 = 2;
pub const REMEMBER_FOR: Duration = Duration::from_secs(600);
/// For each service. Beyond it, the requests with the fewest and oldest deaths are forgotten.
const MAX_REMEMBERED: usize = 1024;
/// Only small requests are remembered as answered. Those are the ones that many clients send alike.
const MAX_ANSWERED_BODY_BYTES: usize = 1024;
const ANSWERED_SLOTS: usize = 256;
/// A request that is sent again has the other copies to itself for this long, unless it ends sooner.
const TURN: Duration = Duration::from_millis(500);
const MAX_WAIT_FOR_TURN: Duration = Duration::from_secs(5);

/// The same for requests with the same method, path, query and body.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Fingerprint {
    hash: u64,
    body_bytes: usize,
}

impl Fingerprint {
    /// `None` if the body streams through.
    fn of(request: &ForwardedRequest) -> Option<Self> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let target = request.head.uri.path_and_query().map(|target| target.as_str());
        let body = request.body.whole()?;
        Some(Self {
            hash: HASHER.hash_one((&request.head.method, target, body)),
            body_bytes: body.len(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Deaths {
    count: u32,
    last: Instant,
}

/// One service's.
pub struct Quarantine {
    deaths: Mutex<HashMap<Fingerprint, Deaths>>,
    /// The lengths of the bodies in `deaths`. A request of another length need not be hashed.
    body_lengths: RwLock<HashSet<usize>>,
    /// Fingerprints of answered requests. A new one replaces whichever has its slot.
    answered: OnceLock<Box<[AtomicU64; ANSWERED_SLOTS]>>,
    turns: Turns,
}

impl Default for Quarantine {
    fn default() -> Self {
        Self {
            deaths: Mutex::default(),
            body_lengths: RwLock::default(),
            answered: OnceLock::new(),
            turns: Turns::new(1, TURN),
        }
    }
}

impl Quarantine {
    pub fn refuses(&self, request: &ForwardedRequest) -> bool {
        if !self.may_have_deaths(request) {
            return false;
        }
        let deaths = Fingerprint::of(request).and_then(|request| self.deaths.lock().get(&request).copied());
        deaths.is_some_and(|deaths| deaths.count >= MAX_DEATHS)
    }

    pub fn record_success(&self, request: &ForwardedRequest) {
        let has_deaths = self.may_have_deaths(request);
        let is_small = request
            .body
            .whole()
            .is_some_and(|body| body.len() <= MAX_ANSWERED_BODY_BYTES);
        if (has_deaths || is_small)
            && let Some(request) = Fingerprint::of(request)
        {
            self.slot(request).store(request.hash, Ordering::Relaxed);
            if has_deaths {
                self.deaths.lock().remove(&request);
            }
        }
    }

    /// Records that a replica died with the request, which was sent to it at `sent`. Returns whether the request is
    /// innocent.
    pub fn record_death(&self, request: &ForwardedRequest, sent: Instant) -> bool {
        let Some(request) = Fingerprint::of(request) else {
            return false;
        };
        if self.slot(request).load(Ordering::Relaxed) == request.hash {
            return true;
        }
        let mut all = self.deaths.lock();
        if all.len() >= MAX_REMEMBERED
            && !all.contains_key(&request)
            && let Some((&least, _)) = all.iter().min_by_key(|(_, deaths)| **deaths)
        {
            all.remove(&least);
        }
        self.body_lengths.write().insert(request.body_bytes);
        let deaths = all.entry(request).or_insert(Deaths { count: 0, last: sent });
        // Equal requests that were in flight together have seen one death, not several.
        if sent >= deaths.last {
            deaths.count += 1;
            deaths.last = Instant::now();
        }
        false
    }

    /// Waits until no other request that has seen a death is being sent again. Dropping the result ends the turn.
    pub async fn wait_for_turn(&self) -> Turn {
        self.turns.wait(MAX_WAIT_FOR_TURN).await
    }

    pub fn forget_old_deaths(&self) {
        let mut all = self.deaths.lock();
        all.retain(|_, deaths| deaths.last.elapsed() < REMEMBER_FOR);
        all.shrink_to_fit();
        *self.body_lengths.write() = all.keys().map(|request| request.body_bytes).collect();
    }

    fn may_have_deaths(&self, request: &ForwardedRequest) -> bool {
        request
            .body
            .whole()
            .is_some_and(|body| self.body_lengths.read().contains(&body.len()))
    }

    fn slot(&self, request: Fingerprint) -> &AtomicU64 {
        let slots = self
            .answered
            .get_or_init(|| Box::new([const { AtomicU64::new(0) }; ANSWERED_SLOTS]));
        &slots[request.hash as usize % ANSWERED_SLOTS]
    }
}
