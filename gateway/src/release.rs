//! Lets held requests go at a pace that a copy which has just started can take.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

/// So many go at once. Each answer then makes way for two more, so a copy that keeps up sets its own pace.
pub const FIRST_WAVE: usize = 32;
/// Long answers must not keep the rest waiting, so one more goes this often in any case.
pub const GAP: Duration = Duration::from_millis(20);
const MAX_UNUSED_TURNS: usize = 1024;

/// Shared by the requests that one outage has held, and dropped with the last of them.
pub struct Release {
    turns: Arc<Semaphore>,
    next_by_clock: Mutex<Option<Instant>>,
}

impl Default for Release {
    fn default() -> Self {
        Self { turns: Arc::new(Semaphore::new(FIRST_WAVE)), next_by_clock: Mutex::default() }
    }
}

impl Release {
    pub async fn wait_for_turn(&self) {
        let by_clock = async {
            let turn = {
                let mut next = self.next_by_clock.lock();
                let last = next.map_or_else(Instant::now, |last| last.max(Instant::now()));
                *next.insert(last + GAP)
            };
            sleep_until(turn).await;
        };
        tokio::select! {
            biased;
            turn = self.turns.clone().acquire_owned() => turn.into_iter().for_each(OwnedSemaphorePermit::forget),
            () = by_clock => {}
        }
    }

    pub fn note_answer(&self) {
        if self.turns.available_permits() < MAX_UNUSED_TURNS {
            self.turns.add_permits(2);
        }
    }
}
