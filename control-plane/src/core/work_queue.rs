//! Which services are to be planned, and what the others wait for. Handlers only say what has changed, and
//! [`WorkQueue::affected_by`] alone decides which services that concerns.

use std::{collections::BTreeSet, mem, sync::Arc};

use rayfleet_planner::{PlanningOrder, Time};
use rayfleet_resources::names::{MemberName, ObjectKey};

use super::{FleetData, failure_simulations::SimulationQueue, housekeeping, keyed_queue::KeyedQueue};
use crate::store::Generation;

#[derive(Debug, PartialEq)]
pub enum Change {
    /// A service's plan, its route, or what is observed of its copies.
    Service(ObjectKey),
    /// A service's record or plan, by a command whose caller is waiting.
    Commanded(ObjectKey),
    /// What a service has found of its dependencies.
    Dependencies(ObjectKey),
    /// A member's labels, use, namespaces or presence: whether it can take copies.
    Member(MemberName),
    /// Whether a member's heartbeat is late, which decides whether its copies are probed.
    Lateness(MemberName),
    /// A member's nodes.
    Inventory(MemberName),
    /// The capacity that is reserved in a member.
    Reservation(MemberName),
    /// One of the copies in a member, in a way that reserves nothing else.
    Copy(MemberName),
    /// A member has joined. If it had been removed, plans may still have copies there.
    Joined(MemberName),
    /// Whether a gateway replica is silent, which decides whether its probes count.
    Gateway(Arc<str>),
    /// The generation that all gateways have acknowledged.
    Acknowledgement,
    /// The time.
    Clock(Time),
    /// Something that every plan depends on, such as a freeze. This is rare.
    Fleet,
}

/// What a planned service needs before another plan can give another result.
#[derive(Default)]
pub struct Waits {
    pub timer: Option<Time>,
    /// Any member that changes, or gains capacity.
    pub members: bool,
    /// The generation of its route, which some gateway has not acknowledged.
    pub acknowledgement: Option<Generation>,
}

/// Among services of one priority, those that a caller waits for come first, and then the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arrival {
    Awaited,
    Number(u64),
}

#[derive(Default)]
pub struct WorkQueue {
    ready: KeyedQueue<(PlanningOrder, Arrival)>,
    arrivals: u64,
    timers: KeyedQueue<Time>,
    waiting_for_gateways: KeyedQueue<Generation>,
    waiting_for_members: BTreeSet<ObjectKey>,
    /// Those that wait for members are queued once for each round of planning, not once for each change.
    have_members_changed: bool,
    is_housekeeping_due: bool,
    pub simulations: SimulationQueue,
}

impl WorkQueue {
    /// Queues the services that a change affects, and returns them.
    pub fn add(&mut self, change: Change, data: &FleetData) -> Vec<ObjectKey> {
        let is_awaited = matches!(change, Change::Commanded(_));
        let affected = self.affected_by(change, data);
        for key in &affected {
            self.push(key, is_awaited, data);
        }
        affected
    }

    fn affected_by(&mut self, change: Change, data: &FleetData) -> Vec<ObjectKey> {
        match change {
            Change::Service(key) => vec![key],
            Change::Commanded(key) | Change::Dependencies(key) => {
                if let Some(service) = data.services.get(&key) {
                    service
                        .plan
                        .copies
                        .keys()
                        .for_each(|member| self.simulations.copy_changed(member));
                }
                vec![key]
            }
            Change::Member(member) => {
                self.have_members_changed = true;
                self.simulations.membership_changed();
                data.members.services_in(&member)
            }
            Change::Lateness(member) => data.members.services_in(&member),
            Change::Inventory(member) => {
                self.have_members_changed = true;
                self.simulations.capacity_changed(&member);
                data.members.services_in(&member)
            }
            Change::Reservation(member) => {
                self.have_members_changed = true;
                self.simulations.capacity_changed(&member);
                Vec::new()
            }
            Change::Copy(member) => {
                self.simulations.copy_changed(&member);
                Vec::new()
            }
            Change::Joined(member) => data.services.find(|service| service.plan.copies.contains_key(&member)),
            Change::Gateway(id) => data.services.find(|service| service.observations.is_probed_by(&id)),
            Change::Acknowledgement => self
                .waiting_for_gateways
                .pop_due(|generation| data.gateways.is_in_force(generation)),
            Change::Clock(now) => {
                self.is_housekeeping_due = housekeeping::is_due(data, now);
                self.timers.pop_due(|at| at <= now)
            }
            Change::Fleet => {
                self.simulations.membership_changed();
                data.services.keys().cloned().collect()
            }
        }
    }

    /// A service that is queued already keeps its place, unless a caller now waits for it.
    fn push(&mut self, key: &ObjectKey, is_awaited: bool, data: &FleetData) {
        if !is_awaited && self.ready.contains(key) {
            return;
        }
        let Some(service) = data.services.get(key) else { return };
        self.arrivals += 1;
        let arrival = if is_awaited {
            Arrival::Awaited
        } else {
            Arrival::Number(self.arrivals)
        };
        self.ready
            .set(key, Some((PlanningOrder::of(&service.record.spec), arrival)));
    }

    pub fn begin_round(&mut self, data: &FleetData) {
        if mem::take(&mut self.have_members_changed) {
            for key in self.waiting_for_members.clone() {
                self.push(&key, false, data);
            }
        }
    }

    pub fn pop(&mut self) -> Option<ObjectKey> {
        self.ready.pop()
    }

    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.ready.contains(key)
    }

    pub fn set_waits(&mut self, key: &ObjectKey, waits: Waits) {
        self.timers.set(key, waits.timer);
        self.waiting_for_gateways.set(key, waits.acknowledgement);
        if waits.members {
            self.waiting_for_members.insert(key.clone());
        } else {
            self.waiting_for_members.remove(key);
        }
    }

    pub fn has_work(&self) -> bool {
        let wakes_some = self.have_members_changed && !self.waiting_for_members.is_empty();
        self.ready.first().is_some() || wakes_some || self.is_housekeeping_due
    }

    pub fn take_housekeeping(&mut self) -> bool {
        mem::take(&mut self.is_housekeeping_due)
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first()
    }
}
