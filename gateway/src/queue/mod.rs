//! Holds a service's requests while no copy can serve them.

mod slow_start;
mod turns;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rayfleet_reasons::gateway::GatewayError;
use tokio::time::Instant;

use self::slow_start::{Running, SlowStart};
pub use self::turns::{Turn, Turns};
use crate::memory::{Purpose, Reservation};

/// The memory that a held request is charged beside its headers and its body: mostly its connection's buffers.
pub const HELD_REQUEST_BYTES: usize = 16 << 10;

/// After the last held request has been answered, a copy may need this long for those that piled up behind it.
const CATCH_UP_TIME: Duration = Duration::from_secs(10);

/// One service's held requests. Its share of `--memory-limit` bounds their number.
#[derive(Default)]
pub struct Queue {
    /// The requests that one outage has held share a slow start, which ends with the last of them.
    slow_start: Mutex<Weak<SlowStart>>,
    held: AtomicU32,
    last_held_ended: Mutex<Option<Instant>>,
}

impl Queue {
    pub fn held(&self) -> u32 {
        self.held.load(Ordering::SeqCst)
    }

    /// Whether copies are still working off the requests that an outage has held.
    pub fn has_backlog(&self) -> bool {
        let is_catching_up = self
            .last_held_ended
            .lock()
            .is_some_and(|at| at.elapsed() < CATCH_UP_TIME);
        is_catching_up || self.slow_start.lock().strong_count() > 0
    }

    fn slow_start(&self) -> Arc<SlowStart> {
        let mut shared = self.slow_start.lock();
        let slow_start = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&slow_start);
        slow_start
    }
}

/// One request's dealings with its service's queue. It costs nothing unless the request is held.
pub struct Ticket<'a> {
    queue: &'a Queue,
    /// Empty while the request is not held.
    memory: Reservation,
    /// `None` if the request has never been held, and never waited behind those that were.
    slow_start: Option<Arc<SlowStart>>,
    running: Option<Running>,
    was_held: bool,
}

impl<'a> Ticket<'a> {
    pub fn new(queue: &'a Queue, memory: Reservation) -> Self {
        Self {
            queue,
            memory,
            slow_start: None,
            running: None,
            was_held: false,
        }
    }

    /// Enters the queue, unless the request is already in it.
    pub fn enter(&mut self, header_bytes: usize) -> Result<(), GatewayError> {
        if self.memory.is_empty() {
            if !self.take_place(header_bytes) {
                return Err(GatewayError::TooManyHeld);
            }
            self.slow_start = Some(self.queue.slow_start());
            self.running = None;
            self.was_held = true;
        }
        Ok(())
    }

    /// Counts the request as held, until it leaves. Returns false if the service has had its share of the memory.
    pub fn take_place(&mut self, header_bytes: usize) -> bool {
        let fits = self.memory.grow(HELD_REQUEST_BYTES + header_bytes, Purpose::Waiting);
        if fits {
            self.queue.held.fetch_add(1, Ordering::SeqCst);
        }
        fits
    }

    pub fn was_held(&self) -> bool {
        self.was_held
    }

    /// For a new request. Returns whether it must wait for its turn, since held ones are still being released.
    pub fn join_backlog(&mut self) -> bool {
        let slow_start = self.queue.slow_start.lock().upgrade();
        self.slow_start = slow_start.filter(|it| it.defer_new_request());
        self.slow_start.is_some()
    }

    /// `capacity` is the number of requests that the service's copies can run at once.
    pub fn record_capacity(&self, capacity: Option<usize>) {
        if let Some(slow_start) = &self.slow_start {
            slow_start.record_capacity(capacity);
        }
    }

    pub async fn wait_for_turn(&mut self, arrived: Instant) {
        if let Some(slow_start) = &self.slow_start {
            self.running = slow_start.wait_for_turn(arrived).await;
        }
    }

    pub fn leave(&mut self) {
        if !self.memory.is_empty() {
            self.queue.held.fetch_sub(1, Ordering::SeqCst);
        }
        self.memory.release();
    }

    /// A good answer to a request that was held lets more of the others go.
    pub fn record_success(&mut self) {
        self.running = None;
        if let Some(slow_start) = &self.slow_start {
            slow_start.record_success();
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.leave();
        if self.slow_start.is_some() {
            *self.queue.last_held_ended.lock() = Some(Instant::now());
        }
    }
}
