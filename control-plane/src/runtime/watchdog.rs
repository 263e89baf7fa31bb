//! Tells a process that stood still from a runtime that was only busy. Heartbeats wait in their queue for a busy
//! runtime, so no apply, however slow, may give a dead member more time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

const PERIOD: Duration = Duration::from_millis(100);
/// After a longer gap, heartbeats may still be unread in their sockets.
pub const STALL: Duration = Duration::from_secs(1);

/// It runs beside the streams, and so is late when they are.
pub struct Watchdog {
    beats: Arc<Mutex<Beats>>,
    _task: AbortOnDropHandle<()>,
}

struct Beats {
    last: Instant,
    was_late: bool,
}

impl Beats {
    fn record(&mut self) {
        self.was_late |= self.last.elapsed() > STALL;
        self.last = Instant::now();
    }
}

impl Watchdog {
    pub fn start() -> Self {
        let beats = Arc::new(Mutex::new(Beats {
            last: Instant::now(),
            was_late: false,
        }));
        let recorded = beats.clone();
        let task = tokio::spawn(async move {
            loop {
                sleep(PERIOD).await;
                recorded.lock().record();
            }
        });
        Self {
            beats,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// Whether the process has stood still since the last call.
    pub fn take_stall(&self) -> bool {
        let mut beats = self.beats.lock();
        std::mem::take(&mut beats.was_late) || beats.last.elapsed() > STALL
    }
}
