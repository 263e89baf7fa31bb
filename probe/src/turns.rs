//! When idle addresses are probed, so that a large fleet costs a bounded number of probes a second.

use std::time::Duration;

use tokio::{
    sync::{Mutex, Notify, Semaphore, SemaphorePermit},
    time::{sleep, timeout},
};

pub const FAST_INTERVAL: Duration = Duration::from_millis(200);
pub const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// An idle address waits at most this long for its turn, however many of its group are ahead of it.
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// Limits the whole process's concurrent probes of idle addresses. A start with thousands of copies would otherwise run
/// out of files and CPU, and take them all for dead.
static ROUTINE_SLOTS: Semaphore = Semaphore::const_new(512);
/// For the addresses that are in doubt. A failure must not wait behind the routine probes of a whole fleet.
static URGENT_SLOTS: Semaphore = Semaphore::const_new(512);

/// A probe keeps this for [`FAST_INTERVAL`] after it has ended.
pub type Slot = SemaphorePermit<'static>;

pub async fn routine_slot() -> Option<Slot> {
    ROUTINE_SLOTS.acquire().await.ok()
}

pub async fn urgent_slot() -> Option<Slot> {
    URGENT_SLOTS.acquire().await.ok()
}

/// The addresses in one member. Those that are idle take turns, so that the cost of watching them grows with the
/// members and not with the copies. When one fails or recovers, all are probed at once.
#[derive(Default)]
pub struct ProbeGroup {
    /// Failing addresses take turns among themselves, so that they do not delay the others.
    failing_turn: Mutex<()>,
    answering_turn: Mutex<()>,
    pub(crate) probe_all: Notify,
}

impl ProbeGroup {
    /// The turn is kept until there is a slot. So only one address of each member waits for a routine slot.
    pub(crate) async fn wait_for_turn(&self, is_failing: bool) -> Option<Slot> {
        let turns = if is_failing {
            &self.failing_turn
        } else {
            &self.answering_turn
        };
        let _turn = timeout(MAX_INTERVAL, async {
            let turn = turns.lock().await;
            sleep(IDLE_INTERVAL - FAST_INTERVAL).await;
            turn
        })
        .await;
        routine_slot().await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::{task::JoinSet, time::Instant};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn more_members_than_the_slots_can_serve_delay_a_new_address_little_and_a_doubted_one_not_at_all() {
        let mut probers = JoinSet::new();
        for _ in 0..2000 {
            let group = Arc::<ProbeGroup>::default();
            for group in std::iter::repeat_n(group, 10) {
                probers.spawn(async move {
                    loop {
                        let _slot = group.wait_for_turn(false).await;
                        sleep(Duration::from_secs(1)).await;
                    }
                });
            }
        }
        sleep(Duration::from_secs(30)).await;
        let asked = Instant::now();
        assert!(urgent_slot().await.is_some());
        assert_eq!(asked.elapsed(), Duration::ZERO);
        assert!(routine_slot().await.is_some());
        assert!(asked.elapsed() <= Duration::from_secs(4), "{:?}", asked.elapsed());
    }
}
