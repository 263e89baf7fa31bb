//! Releases held requests at a pace that a copy which has just started can take.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};

/// This many requests go at once. Each answer then releases two more, so a copy that keeps up sets its own pace.
const INITIAL_WINDOW: usize = 32;
/// Slow answers must not keep the other requests waiting, so one more goes this often in any case.
const RELEASE_INTERVAL: Duration = Duration::from_millis(20);
const MAX_UNUSED_TURNS: usize = 1024;

pub struct SlowStart {
    turns: Semaphore,
    last_timed_turn: Mutex<Option<Instant>>,
}

impl Default for SlowStart {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(INITIAL_WINDOW),
            last_timed_turn: Mutex::default(),
        }
    }
}

impl SlowStart {
    pub async fn wait_for_turn(&self) {
        tokio::select! {
            biased;
            Ok(turn) = self.turns.acquire() => turn.forget(),
            // In a block, so that a timed turn is booked only if no other is free.
            () = async { sleep_until(self.book_timed_turn()).await } => {}
        }
    }

    fn book_timed_turn(&self) -> Instant {
        let now = Instant::now();
        let mut last = self.last_timed_turn.lock();
        let turn = last.unwrap_or(now).max(now) + RELEASE_INTERVAL;
        *last = Some(turn);
        turn
    }

    pub fn record_success(&self) {
        if self.turns.available_permits() < MAX_UNUSED_TURNS {
            self.turns.add_permits(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn held_requests_go_in_a_first_wave_and_then_as_fast_as_answers_come() {
        let slow_start = SlowStart::default();
        let started = Instant::now();
        join_all((0..INITIAL_WINDOW).map(|_| slow_start.wait_for_turn())).await;
        slow_start.record_success();
        join_all((0..2).map(|_| slow_start.wait_for_turn())).await;
        assert_eq!(started.elapsed(), Duration::ZERO);
        join_all((0..10).map(|_| slow_start.wait_for_turn())).await;
        assert_eq!(started.elapsed(), 10 * RELEASE_INTERVAL);
    }
}
