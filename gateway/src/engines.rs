//! What this gateway replica has found out about whether a service's engines continue a chat answer.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rayfleet_proto::Continuation;

/// Beyond it, the oldest revision is forgotten.
const MAX_REVISIONS: usize = 16;

/// By revision. One that is here is being checked, or has been.
#[derive(Default)]
pub struct Engines(Mutex<BTreeMap<u32, Continuation>>);

impl Engines {
    pub fn get(&self, revision: u32) -> Continuation {
        self.0.lock().get(&revision).copied().unwrap_or_default()
    }

    /// Returns false if the revision's check has begun before.
    pub fn begin_check(&self, revision: u32) -> bool {
        let mut all = self.0.lock();
        if all.contains_key(&revision) {
            return false;
        }
        if all.len() >= MAX_REVISIONS {
            all.pop_first();
        }
        all.insert(revision, Continuation::Unspecified);
        true
    }

    pub fn record(&self, revision: u32, continuation: Continuation) {
        self.0.lock().entry(revision).and_modify(|known| *known = continuation);
    }

    /// Lets a later check begin.
    pub fn forget(&self, revision: u32) {
        self.0.lock().remove(&revision);
    }
}
