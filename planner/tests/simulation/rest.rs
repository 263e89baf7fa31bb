//! Once the faults have stopped, the plan must come to a fixed point, at which users have what they asked for.

use std::time::Duration;

use rayfleet_planner::{CopyRole, Phase, Time};
use rayfleet_resources::fleet::{Capacity, Failback};

use crate::world::{MEMBERS, SERVICES, World};

/// Longer than the slowest start.
const QUIET: Duration = Duration::from_secs(110);
const MAX_TICKS: usize = 4000;

impl World {
    pub fn come_to_rest(&mut self) {
        self.last_change_of_plan = self.now;
        for _ in 0..MAX_TICKS {
            self.tick();
            if self.now < self.last_change_of_plan + QUIET {
                continue;
            }
            let outcomes = self.control_plane.services.iter().filter_map(|kept| kept.outcome.as_ref());
            match outcomes.filter_map(|outcome| outcome.replan_at).min() {
                Some(timer) => self.skip_to(timer),
                None => return (0..SERVICES).for_each(|index| self.check_rest(index)),
            }
        }
        panic!("seed {}: the plan does not come to rest", self.seed);
    }

    fn skip_to(&mut self, time: Time) {
        (self.now, self.last_change_of_plan) = (time, time);
        self.control_plane.heartbeats.values_mut().for_each(|last| *last = time);
    }

    fn check_rest(&mut self, index: usize) {
        // Planning that nothing has asked for must change nothing, however late.
        let before = self.control_plane.services[index].plan.clone();
        self.skip_to(self.now + Duration::from_secs(86_400));
        self.plan(index);
        let (service, kept) = (&self.services[index], &self.control_plane.services[index]);
        let (plan, placement) = (&kept.plan, &service.spec.placement);
        let summary = &kept.outcome.as_ref().expect("it has been planned").summary;
        let require = |holds: bool, what: &str| {
            assert!(holds, "seed {}, service {index} at rest: {what}\n{summary:?}\n{plan:?}", self.seed)
        };
        require(*plan == before, "no step was left untaken");

        for (name, cluster) in &self.clusters {
            let real = cluster.copies.get(&index).map(|copy| (copy.assigned.revision, copy.assigned.capacity_percent));
            let planned = plan.copies.get(*name).map(|copy| (copy.revision, copy.capacity_percent));
            require(real == planned, "the members run the plan, and nothing else");
        }
        if service.deleting {
            return require(plan.copies.is_empty(), "a deleted service has no copy");
        }
        let has_room = |member: &&str| {
            let taken =
                self.control_plane.services.iter().filter(|kept| kept.plan.copies.contains_key(*member)).count();
            !plan.copies.contains_key(*member) && (taken as u64) < self.clusters[member].gpus
        };
        let blames_room = |reason| matches!(reason, "NoRoom" | "NotEnoughMembers");
        if blames_room(summary.placed.name()) || blames_room(summary.progressing.name()) {
            return require(!MEMBERS.iter().any(has_room), "room is blamed only when there is none");
        }

        let has_failed = plan.revisions.failure(service.desired()).is_some();
        let revision = if has_failed { plan.revisions.good } else { Some(service.revision()) };
        require(summary.phase == if has_failed { Phase::Degraded } else { Phase::Healthy }, "the phase says so");
        require(plan.copies.values().all(|copy| Some(copy.revision) == revision), "all run the right revision");
        let share = if placement.capacity == Capacity::Shared { 100u32.div_ceil(placement.active.into()) } else { 100 };
        let mut shape: Vec<_> = (plan.copies.iter())
            .map(|(member, copy)| {
                (copy.role(), copy.capacity_percent, copy.weight > 0 && self.clusters[&**member].answers(index))
            })
            .collect();
        shape.sort();
        let actives = vec![(CopyRole::Active, share, true); placement.active.into()];
        // Those that wait for an operator's failback may be there on top.
        let waiting = plan
            .copies
            .values()
            .filter(|copy| copy.is_displaced() && service.spec.failover.failback == Failback::Manual);
        let on_top = waiting.count().min(plan.copies.len().saturating_sub(placement.wanted_copies()));
        let standby = (CopyRole::Standby, placement.standby.capacity_percent, false);
        let standbys = vec![standby; usize::from(placement.standby.count) + on_top];
        require(shape == [actives, standbys].concat(), "it has the copies that it asks for");
    }
}
