//! The control plane's decisions, without I/O: [`FleetState::handle`] takes an event and the time, and returns effects.
//!
//! The runtime and the simulation both drive it. It uses no tokio, tonic, clock or random numbers.

mod commands;
mod credentials;
mod data;
mod effects;
mod event;
mod event_log;
mod failure_simulations;
mod housekeeping;
mod keyed_queue;
mod liveness;
mod members;
mod observations;
mod peers;
mod pinned_clusters;
mod planning;
mod recovery;
mod services;
mod step;
mod stored;
mod templates;
#[cfg(test)]
pub(crate) mod tests;
mod trace;
mod usage;
mod work_queue;

use std::{mem, sync::Arc};

use rayfleet_planner::Time;
use rayfleet_resources::names::MemberName;

pub(crate) use self::{
    commands::{undo_target, validate_apply},
    failure_simulations::simulate as simulate_failure,
    members::{Member, check_member_labels},
};
pub use self::{
    data::FleetData,
    effects::{Effects, Updates},
    event::{Access, Apply, Command, Event, Observation, Origin, Preconditions, Reply, SessionId},
    peers::Peers,
    recovery::restore,
    services::{Instruction, Service, ServiceView, revision_key},
    stored::StoredFleet,
};
use self::{
    step::Step,
    work_queue::{Change, WorkQueue},
};
use crate::{error::Result, store::records::Root, tenants::Tenants};

/// What the command line tells the core.
#[derive(Clone, Default)]
pub struct Config {
    /// The member that the control plane runs in, if any.
    pub hosted_in: Option<MemberName>,
    pub tenants: Arc<Tenants>,
}

/// The state of one term of a leader.
pub struct FleetState {
    data: FleetData,
    queue: WorkQueue,
}

impl FleetState {
    /// The first event must be [`Event::Start`].
    pub fn load(stored: StoredFleet, root: Root, config: Config, now: Time) -> Self {
        Self {
            data: FleetData::load(stored, root, config, now),
            queue: WorkQueue::default(),
        }
    }

    /// A clone of this is a snapshot for queries. It shares its services with the state, and so is cheap.
    pub fn data(&self) -> &FleetData {
        &self.data
    }

    /// Whether an [`Event::Plan`] would find something to do.
    pub fn has_work(&self) -> bool {
        self.queue.has_work()
    }

    /// When the next of the planner's timers runs out.
    pub fn next_timer(&self) -> Option<Time> {
        self.queue.next_timer()
    }

    pub fn handle(&mut self, event: Event, now: Time) -> Effects {
        let mut step = Step::new(now, Origin::default());
        match event {
            Event::Observation(observation) => {
                let reply = self.observe(observation, now).map(|()| Reply::Done);
                return Effects {
                    reply,
                    generation: self.data.generation,
                    ..Effects::default()
                };
            }
            Event::Start => {
                self.data.start(&mut step);
                self.enqueue(mem::take(&mut step.changes));
                self.enqueue(vec![Change::Fleet]);
                planning::plan_while(&mut self.data, &mut self.queue, &mut step, |_| true);
            }
            Event::Command(command, origin) => {
                step.origin = origin;
                step.effects.reply = commands::run(command, &mut self.data, &mut step);
                // A caller can then read the plan that follows from what it wrote.
                self.plan_affected(&mut step);
            }
            Event::Plan { has_time } => {
                if self.queue.take_housekeeping() {
                    housekeeping::run(&mut self.data, &mut step);
                    self.enqueue(mem::take(&mut step.changes));
                }
                planning::plan_while(&mut self.data, &mut self.queue, &mut step, |_| has_time());
            }
        }
        self.finish(step)
    }

    fn observe(&mut self, observation: Observation, now: Time) -> Result<()> {
        let is_tick = matches!(observation, Observation::Tick);
        let changes = observations::record(observation, &mut self.data, now)?;
        self.enqueue(changes);
        if is_tick {
            for reliance in failure_simulations::per_tick(&self.data) {
                let changes = failure_simulations::run_next(&mut self.data, &mut self.queue.simulations, reliance, now);
                self.enqueue(changes);
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, changes: Vec<Change>) {
        for change in changes {
            self.queue.add(change, &self.data);
        }
    }

    /// Plans the services that the step has affected so far, and those that come before them in the queue. A change of
    /// the whole fleet is left to the rounds, between which heartbeats are heard.
    fn plan_affected(&mut self, step: &mut Step) {
        let mut awaited = Vec::new();
        for change in mem::take(&mut step.changes) {
            let is_awaited = change != Change::Fleet;
            let affected = self.queue.add(change, &self.data);
            if is_awaited {
                awaited.extend(affected);
            }
        }
        if awaited.is_empty() {
            return;
        }
        planning::plan_while(&mut self.data, &mut self.queue, step, |queue| {
            while awaited.pop_if(|key| !queue.contains(key)).is_some() {}
            !awaited.is_empty()
        });
    }

    /// Closes the transaction. Routes come last, since each is stamped with the generation that it is published at.
    fn finish(&mut self, step: Step) -> Effects {
        let Step {
            mut effects,
            mut changes,
            outdated_routes,
            are_peers_outdated,
            ..
        } = step;
        for event in &mut effects.events {
            self.data.events.append(event, &mut effects.transaction);
        }
        self.data.usage.follow(&effects.transaction);
        if !effects.transaction.is_empty() {
            self.data.generation += 1;
        }
        effects.generation = self.data.generation;
        for key in outdated_routes {
            let route = self.data.route(&key).map(Into::into);
            if self.data.traffic.set(&key, route.clone(), effects.generation) {
                changes.push(Change::Service(key.clone()));
                effects.routes.push((key, route));
            }
        }
        effects.peers = are_peers_outdated.then(|| Peers::of(&self.data));
        self.enqueue(changes);
        effects
    }
}
