//! Whether a service is protected depends on all the others that would need capacity at the same time. So the loss of
//! each member is simulated, and again whenever something changes that the outcome rested on.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter, mem,
};

use rayfleet_planner::{self as planner, Catalog, FailureSimulation, Time};
use rayfleet_resources::names::{MemberName, ObjectKey};

use super::{FleetData, Service, work_queue::Change};

/// How the outcome of a simulation rests on a member's capacity.
#[derive(Clone, Copy)]
pub enum Reliance {
    /// Traffic would go to a copy there.
    Direct,
    /// Only a new standby would go there. If that had to go elsewhere, it might take room that another copy needs.
    Indirect,
}

/// The simulations that are due for one kind of [`Reliance`]. They run in rounds, so that none waits for ever.
#[derive(Default)]
struct Rounds {
    this_round: BTreeSet<MemberName>,
    next_round: BTreeSet<MemberName>,
    /// For each member: the simulations that counted on its capacity.
    dependents: BTreeMap<MemberName, BTreeSet<MemberName>>,
}

impl Rounds {
    fn repeat_dependents_of(&mut self, member: &MemberName) {
        self.next_round
            .extend(self.dependents.remove(member).into_iter().flatten());
    }

    fn pop(&mut self) -> Option<MemberName> {
        if self.this_round.is_empty() {
            self.this_round = mem::take(&mut self.next_round);
        }
        self.this_round.pop_first()
    }

    fn remove(&mut self, member: &MemberName) {
        self.this_round.remove(member);
        self.next_round.remove(member);
    }
}

/// The members whose loss is still to be simulated.
#[derive(Default)]
pub struct SimulationQueue {
    direct: Rounds,
    indirect: Rounds,
    is_all_due: bool,
    /// The simulations that lacked something, which any member may come to have.
    lacking: BTreeSet<MemberName>,
}

impl SimulationQueue {
    /// The members themselves have changed, or whether they take copies.
    pub fn membership_changed(&mut self) {
        self.is_all_due = true;
    }

    /// A service that has a copy in the member has changed.
    pub fn copy_changed(&mut self, member: &MemberName) {
        self.direct.next_round.insert(member.clone());
    }

    pub fn capacity_changed(&mut self, member: &MemberName) {
        self.copy_changed(member);
        self.direct.repeat_dependents_of(member);
        self.indirect.repeat_dependents_of(member);
        self.direct.next_round.extend(mem::take(&mut self.lacking));
    }

    fn rounds(&mut self, reliance: Reliance) -> &mut Rounds {
        match reliance {
            Reliance::Direct => &mut self.direct,
            Reliance::Indirect => &mut self.indirect,
        }
    }

    fn pop<'a>(&mut self, reliance: Reliance, all: impl Iterator<Item = &'a MemberName>) -> Option<MemberName> {
        if self.direct.this_round.is_empty() && mem::take(&mut self.is_all_due) {
            *self = Self::default();
            self.direct.this_round = all.cloned().collect();
        }
        let member = self.rounds(reliance).pop()?;
        self.direct.remove(&member);
        self.indirect.remove(&member);
        Some(member)
    }

    fn record(&mut self, lost: &MemberName, counted_on: MemberName, reliance: Reliance) {
        let dependents = self.rounds(reliance).dependents.entry(counted_on);
        dependents.or_default().insert(lost.clone());
    }
}

/// Plans the services in `keys` as if the `lost` members had died.
pub fn simulate<'a>(
    data: &FleetData,
    lost: &BTreeSet<MemberName>,
    keys: impl Iterator<Item = &'a ObjectKey>,
    now: Time,
) -> Vec<(ObjectKey, FailureSimulation)> {
    let mut inputs = Vec::new();
    for key in keys {
        if let Some(service) = data.services.get(key)
            && service.record.deleted.is_none()
        {
            inputs.push((service.desired(key), &service.plan, data.observed(key, service)));
        }
    }
    let simulations = planner::simulate_failure(&inputs, &data.fleet, lost, now);
    inputs
        .iter()
        .map(|(desired, ..)| desired.key.clone())
        .zip(simulations)
        .collect()
}

/// The simulations to run on each tick. That bounds what they cost, and how long a round of all members takes.
/// Nearly all of them put their new standbys in the same few members, so those for indirect reliance have a fixed rate.
pub fn per_tick(data: &FleetData) -> impl Iterator<Item = Reliance> + use<> {
    const TICKS_IN_A_ROUND: usize = 500;
    iter::repeat_n(Reliance::Direct, data.members.count().div_ceil(TICKS_IN_A_ROUND)).chain([Reliance::Indirect])
}

/// Simulates the loss of the next member in the queue that needs it.
pub fn run_next(data: &mut FleetData, queue: &mut SimulationQueue, reliance: Reliance, now: Time) -> Vec<Change> {
    while let Some(lost) = queue.pop(reliance, data.members.iter().map(|(name, _)| name)) {
        let keys = data.members.services_in(&lost);
        let mut services = keys.iter().filter_map(|key| data.services.get(key));
        if !services.any(|service| service.is_active_in(&lost) && competes_for_capacity(service, &data.fleet.members)) {
            continue;
        }
        let mut changes = Vec::new();
        for (key, simulation) in simulate(data, &BTreeSet::from([lost.clone()]), keys.iter(), now) {
            if let Some(service) = data.services.get_mut(&key)
                && record_outcome(service, &lost, simulation, queue)
            {
                changes.push(Change::Service(key));
            }
        }
        return changes;
    }
    Vec::new()
}

/// A service with a second copy of a fixed size holds its capacity already.
fn competes_for_capacity(service: &Service, members: &planner::Members) -> bool {
    let is_autoscaled = |name: &MemberName, copy: &planner::PlannedCopy| {
        let Some(member) = members.get(name) else { return false };
        service
            .catalog
            .requirements(copy.revision, &member.labels)
            .is_ok_and(|needed| needed.is_autoscaled)
    };
    service.observations.has_simulation()
        || service.record.spec.placement.wanted_copies() == 1
        || service.plan.copies.iter().any(|(name, copy)| is_autoscaled(name, copy))
}

/// Returns whether the service has learned anything new.
fn record_outcome(
    service: &mut Service,
    lost: &MemberName,
    simulation: FailureSimulation,
    queue: &mut SimulationQueue,
) -> bool {
    let placement = &service.record.spec.placement;
    let is_active = service.is_active_in(lost);
    let replacement = if placement.wanted_copies() == 1 {
        simulation.replacement
    } else {
        None
    };
    if is_active && (simulation.growth_refusal.is_some() || matches!(replacement, Some(Err(_)))) {
        queue.lacking.insert(lost.clone());
    }
    for (member, copy) in simulation.plan.copies {
        let reliance =
            if copy.is_active() || placement.wanted_copies() == 1 || service.plan.copies.contains_key(&member) {
                Reliance::Direct
            } else {
                Reliance::Indirect
            };
        queue.record(lost, member, reliance);
    }
    for preferred in &placement.prefer {
        queue.record(lost, preferred.as_str().into(), Reliance::Direct);
    }
    is_active
        && service
            .observations
            .record_simulation(lost, replacement, simulation.growth_refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_repeats_only_the_simulations_that_rested_on_it() {
        let all = ["a", "b", "c", "d"].map(MemberName::from);
        let [a, b, c, d] = &all;
        let repeated = |queue: &mut SimulationQueue| {
            [Reliance::Direct, Reliance::Indirect].map(|reliance| {
                let due = iter::from_fn(|| queue.pop(reliance, all.iter()));
                due.map(String::from).collect::<String>()
            })
        };
        let mut queue = SimulationQueue::default();
        queue.membership_changed();
        assert_eq!([repeated(&mut queue), repeated(&mut queue)], [["abcd", ""], ["", ""]]);

        queue.record(a, b.clone(), Reliance::Direct);
        queue.record(a, b.clone(), Reliance::Indirect);
        queue.record(c, b.clone(), Reliance::Indirect);
        queue.lacking.insert(d.clone());
        queue.copy_changed(b);
        assert_eq!(repeated(&mut queue), ["b", ""]);
        queue.capacity_changed(c);
        assert_eq!(repeated(&mut queue), ["cd", ""]);
        queue.capacity_changed(b);
        assert_eq!(repeated(&mut queue), ["ab", "c"]);
    }
}
