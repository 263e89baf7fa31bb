//! Gathers the observations for the core: what agents and gateways send, probe results, and the ticks of the clock.

use std::{mem, time::Duration};

use rayfleet_planner::Time;
use rayfleet_probe::Dialer;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Interval, MissedTickBehavior, interval},
};

use super::{
    probes::Probes,
    watchdog::{STALL, Watchdog},
};
use crate::{
    clock,
    core::{Event, FleetState, Observation},
    error::Result,
};

/// How often timers and silences are checked.
const TICK: Duration = Duration::from_millis(50);

/// All that has arrived on one stream. The reply ends the stream if a newer one has replaced it.
pub struct Batch {
    pub observations: Vec<Observation>,
    pub reply: oneshot::Sender<Result<()>>,
}

pub enum Arrival {
    Tick,
    Batch(Batch),
    ProbeResults,
}

pub struct Observer {
    batches: mpsc::Receiver<Batch>,
    pub probes: Probes,
    ticks: Interval,
    /// `None` until peers can connect. There are no ticks before that.
    last_tick: Option<Time>,
    watchdog: Watchdog,
    /// A peer has waited to connect since the last tick, and so could send no heartbeat.
    pub has_kept_peer_waiting: bool,
}

fn observe(state: &mut FleetState, observation: Observation) -> Result<()> {
    state
        .handle(Event::Observation(observation), clock::now())
        .reply
        .map(drop)
}

impl Observer {
    pub fn new(batches: mpsc::Receiver<Batch>, dialer: Dialer) -> Self {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            batches,
            probes: Probes::new(dialer),
            ticks,
            last_tick: None,
            watchdog: Watchdog::start(),
            has_kept_peer_waiting: false,
        }
    }

    /// Nobody could connect while the store was being read, so the grace periods start now.
    pub fn start_listening(&mut self, state: &mut FleetState) {
        let _ = observe(state, Observation::Stalled);
        self.last_tick = Some(clock::now());
    }

    /// This is safe to cancel.
    pub async fn wait(&mut self) -> Arrival {
        tokio::select! {
            biased;
            _ = self.ticks.tick(), if self.last_tick.is_some() => Arrival::Tick,
            Some(batch) = self.batches.recv() => Arrival::Batch(batch),
            () = self.probes.changed() => Arrival::ProbeResults,
        }
    }

    /// Hands the core all that has arrived. A tick comes last, so that waiting heartbeats count before anyone is judged.
    pub fn deliver(&mut self, arrival: Arrival, state: &mut FleetState) {
        let is_tick = matches!(arrival, Arrival::Tick);
        if let Arrival::Batch(batch) = arrival {
            batch.deliver(state);
        }
        for _ in 0..self.batches.len() {
            if let Ok(batch) = self.batches.try_recv() {
                batch.deliver(state);
            }
        }
        for result in self.probes.take_results() {
            let _ = observe(state, result);
        }
        if is_tick {
            self.tick(state);
        }
    }

    fn tick(&mut self, state: &mut FleetState) {
        let now = clock::now();
        let is_late = self.last_tick.replace(now).is_some_and(|last| now > last + STALL);
        let has_kept_peer_waiting = mem::take(&mut self.has_kept_peer_waiting);
        if self.watchdog.take_stall() || (is_late && has_kept_peer_waiting) {
            tracing::warn!("this process stood still, or waited for its store; members get a fresh grace period");
            let _ = observe(state, Observation::Stalled);
        }
        let _ = observe(state, Observation::Tick);
    }
}

impl Batch {
    fn deliver(self, state: &mut FleetState) {
        let outcome = self
            .observations
            .into_iter()
            .try_for_each(|observation| observe(state, observation));
        let _ = self.reply.send(outcome);
    }
}
