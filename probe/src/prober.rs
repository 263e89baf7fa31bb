//! Probes one address again and again, and publishes what that shows.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, Notify, Semaphore, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    Address, Dialer,
    attempt::{OVERDUE_AFTER, Target},
};

const FAST_PERIOD: Duration = Duration::from_millis(200);
const IDLE_PERIOD: Duration = Duration::from_secs(2);
/// However many neighbours wait for their turn before it.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// When no probe could be made for so long, the last verdict no longer stands.
const UNABLE_FOR: Duration = Duration::from_secs(65);
/// For addresses that are not in use, in the whole process. Each keeps its place for `FAST_PERIOD` more. A start with
/// thousands of copies would otherwise run out of files and CPU, and take them all for dead.
static AT_ONCE: Semaphore = Semaphore::const_new(512);
/// Others are told only of a fault that lasts, because they act on it at a higher cost than a re-sent request.
const FAILING_AFTER: Duration = Duration::from_millis(900);
/// For one that takes connections but answers neither probes nor requests, as on a machine that is short of CPU.
const SLOW_FAILING_AFTER: Duration = Duration::from_secs(10);

/// What the latest probe found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Untried,
    Answering,
    /// It takes connections, but its answer is late or is an error.
    Ailing,
    /// No new connection can be made, but those that are open may still work.
    Refusing,
    Unreachable,
}

impl Health {
    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Untried | Self::Answering)
    }

    pub fn is_gone(self) -> bool {
        matches!(self, Self::Unreachable | Self::Refusing)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Liveness {
    pub health: Health,
    /// It is ailing by its own word, and is not just late.
    pub is_erring: bool,
    pub ever_answered: bool,
    /// It has not answered for long enough to tell the planner.
    pub failing: bool,
    /// Since when it has been [`Health::Unreachable`].
    pub silent_since: Option<Instant>,
    /// When it last answered again after it had been `failing`.
    pub recovered_at: Option<Instant>,
}

impl Liveness {
    /// Whether it answers, or nothing while it is too early to tell.
    pub fn answers(&self) -> Option<bool> {
        (self.failing || self.ever_answered).then_some(!self.failing)
    }
}

/// The addresses in one member. Those that are idle take turns, so that the cost of watching them grows with the
/// members and not with the copies. When one fails or recovers, all are probed at once.
#[derive(Default)]
pub struct Neighbours {
    /// For those that fail, and for those that answer.
    turns: [Mutex<()>; 2],
    alarm: Notify,
}

/// Probes until it is dropped: fast while the address is in use or in doubt, and otherwise slowly.
pub struct Prober {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    liveness: watch::Sender<Liveness>,
    used: AtomicBool,
    has_served: AtomicBool,
    use_resumed: Notify,
}

impl Prober {
    /// `on_change` runs after each change of [`Self::liveness`].
    pub fn start(
        dialer: Dialer,
        address: Address,
        neighbours: Arc<Neighbours>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            liveness: watch::Sender::default(),
            used: AtomicBool::new(false),
            has_served: AtomicBool::new(false),
            use_resumed: Notify::new(),
        });
        let task = tokio::spawn(keep_probing(shared.clone(), Target::new(dialer, address), neighbours, on_change));
        Self { shared, task }
    }

    pub fn liveness(&self) -> Liveness {
        *self.shared.liveness.borrow()
    }

    /// The address counts as in use for as long as the receiver is held.
    pub fn subscribe(&self) -> watch::Receiver<Liveness> {
        self.note_use();
        self.shared.liveness.subscribe()
    }

    /// Says that it has answered a request, and so is at worst overloaded.
    pub fn note_answer(&self) {
        self.shared.has_served.store(true, Ordering::Relaxed);
    }

    /// Says that a request depends on this address.
    pub fn note_use(&self) {
        if !self.shared.used.load(Ordering::Relaxed) && !self.shared.used.swap(true, Ordering::Relaxed) {
            self.shared.use_resumed.notify_one();
        }
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Since when there has been no answer, and since when that has been more than lateness.
#[derive(Default)]
struct Trouble {
    unanswered_since: Option<Instant>,
    faulty_since: Option<Instant>,
}

impl Trouble {
    /// What a finding makes of `before`. What it has found began at `began`.
    fn weigh(&mut self, before: Liveness, health: Health, is_erring: bool, began: Instant) -> Liveness {
        let (answered, is_faulty) = (health == Health::Answering, health.is_gone() || is_erring);
        self.unanswered_since = (!answered).then(|| self.unanswered_since.unwrap_or(began));
        self.faulty_since = is_faulty.then(|| self.faulty_since.unwrap_or(began));
        let lasts = |since: Option<Instant>, limit| since.is_some_and(|since| since.elapsed() >= limit);
        let has_lasted = lasts(self.faulty_since, FAILING_AFTER) || lasts(self.unanswered_since, SLOW_FAILING_AFTER);
        let has_recovered = answered && before.failing && before.ever_answered;
        Liveness {
            health,
            is_erring,
            ever_answered: before.ever_answered || answered,
            failing: !answered && (before.failing || has_lasted),
            silent_since: (health == Health::Unreachable).then(|| before.silent_since.unwrap_or(began)),
            recovered_at: has_recovered.then(Instant::now).or(before.recovered_at),
        }
    }
}

async fn keep_probing(shared: Arc<Shared>, mut target: Target, neighbours: Arc<Neighbours>, on_change: impl Fn()) {
    let address = target.address.clone();
    let (mut trouble, mut last_used, mut last_made) = (Trouble::default(), None, Instant::now());
    loop {
        let is_in_use = |last_used: Option<Instant>| last_used.is_some_and(|at| at.elapsed() < IDLE_PERIOD);
        let place = tokio::select! {
            biased;
            () = shared.use_resumed.notified() => None,
            () = std::future::ready(()), if is_in_use(last_used) || shared.used.load(Ordering::Relaxed) => None,
            place = AT_ONCE.acquire() => place.ok(),
        };
        let (started, alarm) = (Instant::now(), neighbours.alarm.notified());
        let mut record = |health, is_erring| {
            let before = *shared.liveness.borrow();
            let began = Instant::now() - started.elapsed().min(OVERDUE_AFTER);
            trouble.unanswered_since.take_if(|_| shared.has_served.swap(false, Ordering::Relaxed));
            let after = trouble.weigh(before, health, is_erring, began);
            if after.failing && !before.failing && before.ever_answered {
                tracing::warn!(%address, finding = ?health, is_erring, "a copy fails its probes");
            }
            let has_gone = before.health == Health::Answering && health.is_gone();
            if has_gone || (before.ever_answered && after.failing != before.failing) {
                neighbours.alarm.notify_waiters();
            }
            if after != before {
                shared.liveness.send_replace(after);
                on_change();
            }
        };

        // Boxed, so that one which rests takes little memory.
        let found = Box::pin(target.probe(|health| record(health, false))).await;
        last_made = found.map_or(last_made, |_| Instant::now());
        let in_vain = (last_made.elapsed() > UNABLE_FOR).then_some((Health::Refusing, false));
        found.or(in_vain).into_iter().for_each(|(health, is_erring)| record(health, is_erring));

        sleep(FAST_PERIOD).await;
        drop(place);
        if shared.used.swap(false, Ordering::Relaxed) || shared.liveness.receiver_count() > 0 {
            last_used = Some(Instant::now());
        }
        let liveness = *shared.liveness.borrow();
        if is_in_use(last_used) || (liveness.health != Health::Answering && !liveness.failing) {
            continue;
        }
        let rest = async {
            let _turn = neighbours.turns[usize::from(!liveness.failing)].lock().await;
            sleep(IDLE_PERIOD - FAST_PERIOD).await;
        };
        tokio::select! {
            _ = timeout(LONGEST_REST, rest) => {}
            () = shared.use_resumed.notified() => {}
            () = alarm => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    /// The second in which it first counts as failing.
    async fn failing_after(findings: &[Health]) -> Option<usize> {
        let (mut trouble, mut liveness) = (Trouble::default(), Liveness::default());
        for (second, health) in findings.iter().cycle().take(30).enumerate() {
            liveness = trouble.weigh(liveness, *health, false, Instant::now());
            if liveness.failing {
                return Some(second);
            }
            sleep(Duration::from_secs(1)).await;
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_copy_is_given_longer_than_one_that_is_gone() {
        assert_eq!(failing_after(&[Unreachable, Refusing]).await, Some(1));
        assert_eq!(failing_after(&[Ailing, Unreachable]).await, Some(10));
        assert_eq!(failing_after(&[Ailing, Ailing, Ailing, Unreachable, Answering]).await, None);
    }
}
