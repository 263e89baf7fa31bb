//! Probes one address again and again, and publishes what that shows.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Endpoint,
    round_trip::RoundTrip,
    target::{Finding, Target},
    turns::{self, FAST_INTERVAL, IDLE_INTERVAL, ProbeGroup, Slot},
};

/// While a copy answers real requests, a probe would only add to its load. It is probed this often then,
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
/// and as soon as its answers have paused for this long.
const PAUSE_IN_ANSWERS: Duration = Duration::from_millis(60);
/// When no probe could be made for this long, the last result no longer holds.
const RESULT_EXPIRES_AFTER: Duration = Duration::from_secs(65);
/// A copy is reported as failing only after this long, because a failover costs more than a retried request.
const FAILING_AFTER: Duration = Duration::from_millis(900);
/// A failure counts from the start of its probe, but from no longer ago than this.
const MAX_BACKDATING: Duration = Duration::from_millis(500);
/// Like [`FAILING_AFTER`], for a copy that takes connections but answers neither probes nor requests, as when it is short of CPU.
const SLOW_FAILING_AFTER: Duration = Duration::from_secs(10);
/// For this long after a real answer, a probe that is late or gets an error does not count.
const ANSWER_OUTRANKS_FOR: Duration = Duration::from_secs(1);

/// What the latest probe found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Unknown,
    Healthy,
    /// The copy takes connections, but its answer is late or is an error.
    Degraded,
    /// No new connection can be made, but those that are open may still work.
    Refusing,
    Unreachable,
}

impl Health {
    pub fn is_unhealthy(self) -> bool {
        !matches!(self, Self::Unknown | Self::Healthy)
    }

    pub fn is_down(self) -> bool {
        matches!(self, Self::Unreachable | Self::Refusing)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProbeStatus {
    pub health: Health,
    /// The copy answered the probe with an error, and was not just late.
    pub got_error: bool,
    pub ever_answered: bool,
    /// The copy has failed its probes for long enough to tell the planner.
    pub failing: bool,
    /// Since when the copy has been [`Health::Unreachable`].
    pub unreachable_since: Option<Instant>,
    /// When the copy last answered again after it had been `failing`.
    pub recovered_at: Option<Instant>,
}

impl ProbeStatus {
    /// Whether the copy answers, or `None` while it is too early to tell.
    pub fn answers(&self) -> Option<bool> {
        (self.failing || self.ever_answered).then_some(!self.failing)
    }
}

/// Probes until it is dropped: fast while the address is in use or in doubt, and otherwise slowly.
pub struct Prober {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    status: watch::Sender<ProbeStatus>,
    used: AtomicBool,
    last_answer: parking_lot::Mutex<Option<Instant>>,
    use_resumed: Notify,
}

impl Shared {
    /// `None` as soon as the address is in use, since its probe then needs no slot.
    async fn unless_used(&self, slot: impl Future<Output = Option<Slot>>) -> Option<Slot> {
        tokio::select! {
            biased;
            () = self.use_resumed.notified() => None,
            () = std::future::ready(()), if self.used.load(Ordering::Relaxed) => None,
            slot = slot => slot,
        }
    }
}

impl Prober {
    /// `on_change` runs after each change of [`Self::status`].
    pub fn start(
        endpoint: Arc<Endpoint>,
        group: Arc<ProbeGroup>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            status: watch::Sender::default(),
            used: AtomicBool::new(false),
            last_answer: parking_lot::Mutex::default(),
            use_resumed: Notify::new(),
        });
        let task = tokio::spawn(probe_forever(shared.clone(), Target::new(endpoint), group, on_change));
        Self { shared, task }
    }

    pub fn status(&self) -> ProbeStatus {
        *self.shared.status.borrow()
    }

    /// The address counts as in use for as long as the receiver is held.
    pub fn subscribe(&self) -> watch::Receiver<ProbeStatus> {
        self.mark_in_use();
        self.shared.status.subscribe()
    }

    /// Records that the copy has answered a real request with success.
    pub fn record_answer(&self, now: Instant) {
        *self.shared.last_answer.lock() = Some(now);
    }

    pub fn last_answer(&self) -> Option<Instant> {
        *self.shared.last_answer.lock()
    }

    /// Records that a request depends on this address.
    pub fn mark_in_use(&self) {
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

/// Times how long a copy has gone without answering.
#[derive(Default)]
struct FailureTimers {
    unanswered_since: Option<Instant>,
    /// Since when there have been errors or failed connections, and not just late answers.
    faulty_since: Option<Instant>,
}

impl FailureTimers {
    /// The status after a probe result, whose condition started at `began`.
    fn update(&mut self, before: ProbeStatus, finding: Finding, began: Instant) -> ProbeStatus {
        let Finding { health, got_error } = finding;
        let answered = health == Health::Healthy;
        let is_faulty = health.is_down() || got_error;
        self.unanswered_since = (!answered).then(|| self.unanswered_since.unwrap_or(began));
        self.faulty_since = is_faulty.then(|| self.faulty_since.unwrap_or(began));
        let lasts = |since: Option<Instant>, limit| since.is_some_and(|since| since.elapsed() >= limit);
        let has_lasted = lasts(self.faulty_since, FAILING_AFTER) || lasts(self.unanswered_since, SLOW_FAILING_AFTER);
        let has_recovered = answered && before.failing && before.ever_answered;
        ProbeStatus {
            health,
            got_error,
            ever_answered: before.ever_answered || answered,
            failing: !answered && (before.failing || has_lasted),
            unreachable_since: (health == Health::Unreachable).then(|| before.unreachable_since.unwrap_or(began)),
            recovered_at: has_recovered.then(Instant::now).or(before.recovered_at),
        }
    }
}

/// Real answers outrank probes. A refusal stands all the same, since new requests would be refused too.
fn overruled_by_answers(finding: Finding, last_answer: Option<Instant>, round_trip: RoundTrip) -> Finding {
    let outranks_for = match finding.health {
        Health::Degraded => ANSWER_OUTRANKS_FOR,
        // Only an answer that came while the probe was waiting counts, so a death is noticed no later for this.
        Health::Unreachable => round_trip.connect_overdue_after(),
        Health::Unknown | Health::Healthy | Health::Refusing => return finding,
    };
    if last_answer.is_some_and(|at| at.elapsed() < outranks_for) {
        Health::Healthy.into()
    } else {
        finding
    }
}

async fn until_answers_pause(last_answer: &parking_lot::Mutex<Option<Instant>>, at_the_latest: Instant) {
    loop {
        let due = last_answer.lock().map(|at| at_the_latest.min(at + PAUSE_IN_ANSWERS));
        match due {
            Some(due) if due > Instant::now() => sleep_until(due).await,
            _ => return,
        }
    }
}

async fn probe_forever(shared: Arc<Shared>, target: Target, group: Arc<ProbeGroup>, on_change: impl Fn()) {
    let address = &target.endpoint.address;
    let mut timers = FailureTimers::default();
    let mut last_used: Option<Instant> = None;
    let mut last_probed = Instant::now();
    let mut slot = shared.unless_used(turns::routine_slot()).await;
    loop {
        let started = Instant::now();
        let group_changed = group.probe_all.notified();
        let mut record = |finding| {
            let before = *shared.status.borrow();
            let last_answer = *shared.last_answer.lock();
            let finding = overruled_by_answers(finding, last_answer, target.endpoint.round_trip());
            let Finding { health, got_error } = finding;
            let began = Instant::now() - started.elapsed().min(MAX_BACKDATING);
            let after = timers.update(before, finding, began);
            if after.failing && !before.failing && before.ever_answered {
                tracing::warn!(%address, finding = ?health, got_error, "a copy fails its probes");
            }
            let has_gone = before.health == Health::Healthy && health.is_down();
            if has_gone || (before.ever_answered && after.failing != before.failing) {
                group.probe_all.notify_waiters();
            }
            if after != before {
                shared.status.send_replace(after);
                on_change();
            }
        };

        let confirms = shared.status.borrow().answers() == Some(true);
        // Boxed, so that an idle prober takes little memory.
        let found = Box::pin(target.probe(confirms, |health| record(health.into()))).await;
        if let Some(finding) = found {
            last_probed = Instant::now();
            record(finding);
        } else if last_probed.elapsed() > RESULT_EXPIRES_AFTER {
            record(Health::Refusing.into());
        }

        sleep(FAST_INTERVAL).await;
        drop(slot);
        if shared.status.borrow().health == Health::Healthy {
            until_answers_pause(&shared.last_answer, started + BUSY_INTERVAL).await;
        }
        if shared.used.swap(false, Ordering::Relaxed) || shared.status.receiver_count() > 0 {
            last_used = Some(Instant::now());
        }
        let status = *shared.status.borrow();
        let next_slot = async {
            if last_used.is_some_and(|at| at.elapsed() < IDLE_INTERVAL) {
                return None;
            }
            let is_in_doubt = status.health != Health::Healthy && !status.failing;
            if !is_in_doubt {
                tokio::select! {
                    slot = group.wait_for_turn(status.failing) => return slot,
                    () = group_changed => {}
                }
            }
            turns::urgent_slot().await
        };
        // Pinned here, so that an idle prober does not hold the future twice.
        slot = shared.unless_used(pin!(next_slot)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    /// The second in which the copy first counts as failing.
    async fn failing_after(results: &[Health]) -> Option<usize> {
        let mut timers = FailureTimers::default();
        let mut status = ProbeStatus::default();
        for (second, health) in results.iter().cycle().take(30).enumerate() {
            status = timers.update(status, (*health).into(), Instant::now());
            if status.failing {
                return Some(second);
            }
            sleep(Duration::from_secs(1)).await;
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_copy_is_given_longer_than_one_that_is_gone() {
        assert_eq!(failing_after(&[Unreachable, Refusing]).await, Some(1));
        assert_eq!(failing_after(&[Degraded, Unreachable]).await, Some(10));
        assert_eq!(
            failing_after(&[Degraded, Degraded, Degraded, Unreachable, Healthy]).await,
            None
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_probe_waits_while_answers_come_and_follows_the_last_at_once() {
        for (answers, waited) in [(5, 4 * 50 + 60), (100, 1000)] {
            let (last_answer, started) = (parking_lot::Mutex::default(), Instant::now());
            let answering = async {
                for _ in 0..answers {
                    *last_answer.lock() = Some(Instant::now());
                    sleep(Duration::from_millis(50)).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = answering => {}
                () = until_answers_pause(&last_answer, started + BUSY_INTERVAL) => {}
            }
            assert_eq!(started.elapsed(), Duration::from_millis(waited));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_recent_answer_outranks_any_probe_but_a_refused_one() {
        let mut round_trip = RoundTrip::default();
        round_trip.record(Duration::ZERO);
        let last_answer = Some(Instant::now());
        let findings = || {
            [Degraded, Unreachable, Refusing]
                .map(|health| overruled_by_answers(health.into(), last_answer, round_trip).health)
        };
        assert_eq!(findings(), [Healthy, Healthy, Refusing]);
        sleep(round_trip.connect_overdue_after()).await;
        assert_eq!(findings(), [Healthy, Unreachable, Refusing]);
        sleep(ANSWER_OUTRANKS_FOR).await;
        assert_eq!(findings(), [Degraded, Unreachable, Refusing]);
    }
}
