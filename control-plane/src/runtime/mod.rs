//! Drives the core: receive an event, handle it, commit its transaction, and publish the rest of its effects.

mod handle;
mod observer;
mod probes;
mod publisher;
#[cfg(test)]
pub mod tests;
pub mod watch_map;
mod watchdog;

use std::{
    mem,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use rayfleet_probe::Dialer;
use tokio::{sync::mpsc, task::yield_now};

pub use self::{
    handle::FleetHandle,
    publisher::{DECISIONS, Published},
};
use self::{
    handle::Request,
    observer::{Arrival, Observer},
};
use crate::{
    clock,
    core::{Config, Effects, Event, FleetState, Reply, StoredFleet},
    error::{Error, Result},
    store::{self, Store, Writer, records::Root},
};

/// Callers wait when this many of their requests, or this many batches of observations, are queued.
const QUEUE_LENGTH: usize = 4096;
/// A round of planning ends after this long, so that heartbeats and callers get their turn.
const ROUND: Duration = Duration::from_millis(200);

/// The one task that owns the fleet's state.
pub struct Runtime {
    state: FleetState,
    requests: mpsc::Receiver<Request>,
    connects: mpsc::Receiver<Request>,
    observer: Observer,
    writer: Writer,
    published: Arc<Published>,
    has_term_ended: bool,
}

impl Runtime {
    /// Plans and publishes everything that is stored, before anyone can connect.
    pub async fn start(
        store: Arc<dyn Store>,
        stored: StoredFleet,
        root: Root,
        dialer: Dialer,
        config: Config,
    ) -> Result<(Self, FleetHandle), store::Error> {
        let writer = Writer::new(store.clone(), stored.contents.revision);
        let published = Arc::new(Published::new(&root, stored.contents.revision));
        let state = FleetState::load(stored, root, config, clock::now());
        let (request_sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let (connect_sender, connects) = mpsc::channel(QUEUE_LENGTH);
        let (observation_sender, observations) = mpsc::channel(QUEUE_LENGTH);
        let handle = FleetHandle::new(
            request_sender,
            connect_sender,
            observation_sender,
            published.clone(),
            store,
        );
        let observer = Observer::new(observations, dialer);
        let mut runtime = Self {
            state,
            requests,
            connects,
            observer,
            writer,
            published,
            has_term_ended: false,
        };
        let _ = runtime.step(Event::Start).await?;
        Ok((runtime, handle))
    }

    /// Returns when the term ends or the store fails. The only safe way on is then to start again from the store.
    pub async fn run(mut self) -> Result<(), store::Error> {
        self.observer.start_listening(&mut self.state);
        while !self.has_term_ended {
            tokio::select! {
                biased;
                arrival = self.observer.wait() => {
                    self.observer.has_kept_peer_waiting |= !self.connects.is_empty();
                    self.observer.deliver(arrival, &mut self.state);
                    self.published.record_turn();
                    self.has_term_ended |= clock::has_drifted();
                }
                Some(connect) = self.connects.recv() => self.serve(connect).await?,
                Some(request) = self.requests.recv() => self.serve(request).await?,
                () = yield_now(), if self.state.has_work() => {}
            }
            // Only the requests that are here now, and only for a round, so that they cannot starve the planning.
            let started = Instant::now();
            for _ in 0..self.connects.len() + self.requests.len() {
                if !self.has_term_ended
                    && started.elapsed() < ROUND
                    && let Ok(request) = self.connects.try_recv().or_else(|_| self.requests.try_recv())
                {
                    self.serve(request).await?;
                }
            }
            if !self.has_term_ended && self.state.has_work() {
                let started = Instant::now();
                let _ = self
                    .step(Event::Plan {
                        has_time: Box::new(move || started.elapsed() < ROUND),
                    })
                    .await?;
            }
        }
        Ok(())
    }

    /// A command is carried out even if its caller has gone away.
    async fn serve(&mut self, request: Request) -> Result<(), store::Error> {
        match request {
            // No commit is under way here, so a snapshot holds only what is stored.
            Request::Snapshot(reply) => drop(reply.send(self.state.data().clone())),
            Request::Command(command, origin, reply) => match self.step(Event::Command(*command, origin)).await {
                Ok(answer) => drop(reply.send(answer)),
                Err(error) => {
                    let cause = format!("{error}. The change may or may not have been stored");
                    let _ = reply.send(Err(Error::Unavailable(cause)));
                    return Err(error);
                }
            },
        }
        Ok(())
    }

    async fn step(&mut self, event: Event) -> Result<Result<Reply>, store::Error> {
        let mut effects = self.state.handle(event, clock::now());
        self.observer.probes.set_targets(mem::take(&mut effects.probes));
        self.commit(&mut effects).await?;
        self.has_term_ended |= effects.ends_term;
        self.published.publish(&mut effects);
        Ok(effects.reply)
    }

    /// Heartbeats and ticks go on meanwhile, so a slow store neither hides a failure nor makes one up. A peer that waits
    /// to connect can send no heartbeat, so ticks are dropped while one does, and a long gap counts as a stall.
    async fn commit(&mut self, effects: &mut Effects) -> Result<(), store::Error> {
        let mut commit = pin!(self.writer.commit(mem::take(&mut effects.transaction)));
        loop {
            tokio::select! {
                biased;
                outcome = &mut commit => return outcome,
                arrival = self.observer.wait() => {
                    self.observer.has_kept_peer_waiting |= !self.connects.is_empty();
                    self.published.record_turn();
                    if !matches!(arrival, Arrival::Tick) || self.connects.is_empty() {
                        self.observer.deliver(arrival, &mut self.state);
                    }
                }
            }
        }
    }
}
