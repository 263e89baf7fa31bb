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
/// For this long the backlog waits here for room, and new requests wait behind it. Serve's router is slower
/// with a long queue. After that it gets the rest, so that its autoscaler and its backpressure see the whole load.
const ORDERLY_FOR: Duration = Duration::from_secs(15);

/// A released request counts as running for as long as it keeps this.
pub type Running = Arc<()>;

pub struct SlowStart(Mutex<Line>);

struct Line {
    /// By the time of arrival, and a number that tells equal times apart.
    waiting: BTreeMap<(Instant, u64), oneshot::Sender<Running>>,
    joined: u64,
    unused_turns: usize,
    is_paced: bool,
    first_joined: Option<Instant>,
    /// The most requests that the service's copies were known to run at once. The lost copy's size stands in for that
    /// of a standby which has only just woken.
    capacity: Option<usize>,
    running: Running,
}

impl Default for SlowStart {
    fn default() -> Self {
        Self(Mutex::new(Line {
            waiting: BTreeMap::new(),
            joined: 0,
            unused_turns: INITIAL_WINDOW,
            is_paced: false,
            first_joined: None,
            capacity: None,
            running: Running::default(),
        }))
    }
}

impl Line {
    fn is_orderly(&self) -> bool {
        self.first_joined.is_some_and(|at| at.elapsed() < ORDERLY_FOR)
    }

    fn has_room(&self) -> bool {
        let running = Arc::strong_count(&self.running) - 1;
        self.capacity.is_none_or(|it| running < it.max(INITIAL_WINDOW)) || !self.is_orderly()
    }

    fn release(&mut self, more_turns: usize) {
        self.unused_turns = MAX_UNUSED_TURNS.min(self.unused_turns + more_turns);
        while self.unused_turns > 0
            && self.has_room()
            && let Some((_, request)) = self.waiting.pop_first()
        {
            if request.send(self.running.clone()).is_ok() {
                self.unused_turns -= 1;
            }
        }
    }
}

impl SlowStart {
    pub fn record_capacity(&self, capacity: Option<usize>) {
        let mut line = self.0.lock();
        line.capacity = line.capacity.max(capacity);
    }

    /// Returns whether a new request must wait behind the backlog. It then gives its own turn to the oldest.
    pub fn defer_new_request(&self) -> bool {
        let mut line = self.0.lock();
        let must_wait = !line.waiting.is_empty() && line.is_orderly();
        if must_wait {
            line.release(1);
        }
        must_wait
    }

    pub async fn wait_for_turn(self: &Arc<Self>, arrived: Instant) -> Option<Running> {
        self.join(arrived).await.ok()
    }

    fn join(self: &Arc<Self>, arrived: Instant) -> oneshot::Receiver<Running> {
        let (request, turn) = oneshot::channel();
        let line = &mut *self.0.lock();
        line.first_joined.get_or_insert_with(Instant::now);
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

    #[tokio::test(start_paused = true)]
    async fn a_backlog_waits_for_room_with_new_requests_behind_it_but_not_for_long() {
        let slow_start = Arc::<SlowStart>::default();
        slow_start.record_capacity(Some(40));
        slow_start.record_capacity(None);
        assert!(!slow_start.defer_new_request());
        let mut turns: Vec<_> = (0..100).map(|_| slow_start.join(Instant::now())).collect();
        let waiting = || slow_start.0.lock().waiting.len();

        sleep(ORDERLY_FOR / 2).await;
        assert!(slow_start.defer_new_request());
        assert_eq!(waiting(), 60);
        drop(turns.remove(0));
        slow_start.record_success();
        assert_eq!(waiting(), 59);
        sleep(ORDERLY_FOR).await;
        assert_eq!(waiting(), 0);
        assert!(!slow_start.defer_new_request());
    }
}
