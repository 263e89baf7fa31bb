//! Releases held requests, oldest first, at a pace that a copy which has just started can take.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

/// This many requests go at once. Each answer then releases two more, so a copy that keeps up sets its own pace.
const INITIAL_WINDOW: usize = 32;
/// Slow answers must not keep the other requests waiting, so one more goes this often in any case.
const RELEASE_INTERVAL: Duration = Duration::from_millis(20);
/// Held requests learn in no order that a copy serves. They get this long to line up.
const LINE_UP_TIME: Duration = Duration::from_millis(5);
const MAX_UNUSED_TURNS: usize = 1024;

pub struct SlowStart(Mutex<Line>);

struct Line {
    /// By the time of arrival, and a number that tells equal times apart.
    waiting: BTreeMap<(Instant, u64), oneshot::Sender<()>>,
    joined: u64,
    unused_turns: usize,
    is_paced: bool,
}

impl Default for SlowStart {
    fn default() -> Self {
        Self(Mutex::new(Line {
            waiting: BTreeMap::new(),
            joined: 0,
            unused_turns: INITIAL_WINDOW,
            is_paced: false,
        }))
    }
}

impl Line {
    fn release(&mut self, more_turns: usize) {
        self.unused_turns = MAX_UNUSED_TURNS.min(self.unused_turns + more_turns);
        while self.unused_turns > 0
            && let Some((_, request)) = self.waiting.pop_first()
        {
            if request.send(()).is_ok() {
                self.unused_turns -= 1;
            }
        }
    }
}

impl SlowStart {
    pub async fn wait_for_turn(self: &Arc<Self>, arrived: Instant) {
        let _ = self.join(arrived).await;
    }

    fn join(self: &Arc<Self>, arrived: Instant) -> oneshot::Receiver<()> {
        let (request, turn) = oneshot::channel();
        let line = &mut *self.0.lock();
        line.joined += 1;
        line.waiting.insert((arrived, line.joined), request);
        if !line.is_paced {
            line.is_paced = true;
            tokio::spawn(self.clone().pace());
        }
        turn
    }

    /// Ends when no request is waiting.
    async fn pace(self: Arc<Self>) {
        let (mut pause, mut more_turns) = (LINE_UP_TIME, 0);
        loop {
            sleep(pause).await;
            let mut line = self.0.lock();
            line.release(more_turns);
            if line.waiting.is_empty() {
                line.is_paced = false;
                return;
            }
            (pause, more_turns) = (RELEASE_INTERVAL, 1);
        }
    }

    pub fn record_success(&self) {
        self.0.lock().release(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_oldest_go_in_a_first_wave_and_the_rest_as_fast_as_answers_come() {
        let slow_start = Arc::<SlowStart>::default();
        let arrival = |number| Instant::now() + Duration::from_secs(number);
        let mut turns: Vec<_> = (0..100).rev().map(|number| slow_start.join(arrival(number))).collect();
        turns.reverse();
        // Its client has given up, so it uses no turn.
        drop(turns.remove(0));
        let released = || turns.iter().take_while(|turn| !turn.is_empty()).count();

        sleep(LINE_UP_TIME + RELEASE_INTERVAL / 2).await;
        assert_eq!(released(), INITIAL_WINDOW);
        slow_start.record_success();
        assert_eq!(released(), INITIAL_WINDOW + 2);
        sleep(10 * RELEASE_INTERVAL).await;
        assert_eq!(released(), INITIAL_WINDOW + 12);
    }
}
