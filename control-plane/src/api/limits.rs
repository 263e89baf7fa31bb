//! What one caller can take.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use crate::identity::Principal;

const MAX_WATCHES: usize = 64;
const MAX_FAILED_JOINS: u32 = 20;
const JOIN_WINDOW: Duration = Duration::from_secs(60);
const MAX_ADDRESSES: usize = 10_000;

/// The open watches of each caller.
#[derive(Default)]
pub struct Watches(Mutex<HashMap<String, Weak<()>>>);

impl Watches {
    /// The watch counts for as long as the result is held.
    pub fn begin(&self, caller: &Principal) -> Result<Arc<()>, Status> {
        let mut open = self.0.lock();
        open.retain(|_, watches| watches.strong_count() > 0);
        let watches = open
            .entry(caller.id.as_ref().unwrap_or(&caller.actor).clone())
            .or_default();
        if watches.strong_count() >= MAX_WATCHES {
            return Err(Status::resource_exhausted(format!(
                "a caller may have {MAX_WATCHES} watches at a time"
            )));
        }
        let watch = watches.upgrade().unwrap_or_default();
        *watches = Arc::downgrade(&watch);
        Ok(watch)
    }
}

#[derive(Default)]
pub struct FailedJoins(Mutex<Window>);

/// The failed joins from each address, since the first of them.
#[derive(Default)]
struct Window {
    since: Option<Instant>,
    counts: HashMap<IpAddr, u32>,
}

impl FailedJoins {
    pub fn check(&self, address: IpAddr) -> Result<(), Status> {
        let mut window = self.0.lock();
        if window.since.is_some_and(|since| since.elapsed() >= JOIN_WINDOW) {
            *window = Window::default();
        }
        let is_limited = match window.counts.get(&address) {
            Some(count) => *count >= MAX_FAILED_JOINS,
            None => window.counts.len() >= MAX_ADDRESSES,
        };
        if is_limited {
            return Err(Status::resource_exhausted(
                "too many joins have failed; try again in a minute",
            ));
        }
        Ok(())
    }

    pub fn record(&self, address: IpAddr) {
        let Window { since, counts } = &mut *self.0.lock();
        since.get_or_insert_with(Instant::now);
        *counts.entry(address).or_default() += 1;
    }
}
