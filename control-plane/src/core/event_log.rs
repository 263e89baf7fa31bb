//! The stored record of decisions and commands.

use std::collections::BTreeMap;

use rpds::RedBlackTreeMapSync;

use crate::store::{Transaction, records::EventRecord};

/// The oldest go first.
const MAX_EVENTS: usize = 10_000;
const MAX_TEXT_BYTES: usize = 500;

/// By sequence number, in hex.
#[derive(Clone)]
pub struct EventLog(RedBlackTreeMapSync<String, EventRecord>);

impl EventLog {
    pub(super) fn new(stored: BTreeMap<String, EventRecord>) -> Self {
        Self(stored.into_iter().collect())
    }

    /// Cuts the event's texts to length, and stores it along with the change that it is about.
    pub(super) fn append(&mut self, event: &mut EventRecord, transaction: &mut Transaction) {
        for text in [&mut event.message, &mut event.evidence] {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        let last = self.0.last().and_then(|(id, _)| u64::from_str_radix(id, 16).ok());
        let id = format!("{:016x}", last.map_or(0, |last| last + 1));
        transaction.put(&id, event);
        self.0.insert_mut(id, event.clone());
        while self.0.size() > MAX_EVENTS
            && let Some(oldest) = self.0.first().map(|(id, _)| id.clone())
        {
            self.0.remove_mut(&oldest);
            transaction.delete::<EventRecord>(oldest);
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &EventRecord> {
        self.0.values().rev()
    }
}
