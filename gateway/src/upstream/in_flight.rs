//! Counts a copy's requests. Drains, regional spill-over and the metrics all read this one count.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::Upstream;

/// The number of [`InFlightGuard`]s that count. It is sequentially consistent, so that a report either sees a new
/// request or is followed by one that does.
#[derive(Default)]
pub struct InFlightCount(AtomicUsize);

impl InFlightCount {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

/// One request on a copy, from the choice of that copy until the end of the response or of the WebSocket.
pub struct InFlightGuard {
    upstream: Arc<Upstream>,
    is_counted: bool,
}

impl InFlightGuard {
    pub fn new(upstream: Arc<Upstream>) -> Self {
        upstream.in_flight.0.fetch_add(1, Ordering::SeqCst);
        Self {
            upstream,
            is_counted: true,
        }
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    /// Ends the request before the guard is dropped.
    pub(super) fn release(&mut self) {
        if mem::take(&mut self.is_counted) {
            self.upstream.in_flight.0.fetch_sub(1, Ordering::SeqCst);
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.release();
    }
}
