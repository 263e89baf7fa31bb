//! Once the faults have stopped, the plan must come to a fixed point, at which users have what they asked for.

use std::time::Duration;

use rayfleet_planner::{CopyReason, CopyRole, Time};
use rayfleet_resources::fleet::{Capacity, Failback, Preemptible};

use crate::{
    checker,
    cluster::Cluster,
    runtime::Term,
    service::DEPLOYMENT,
    world::{MEMBERS, SECOND, World},
};

/// Longer than the slowest start.
const QUIET: Duration = Duration::from_secs(110);
const DAY: Duration = Duration::from_secs(86_400);
const MAX_TIME_UNDER_LOAD: Duration = Duration::from_secs(1500);
const MAX_TICKS: usize = 4000;
const IDLE_TICKS: usize = 10;

impl World {
    /// Under any steady load the plan must stop changing, which takes longer than `overflow.calm`. Then the load ends.
    pub fn settle_under_load(&mut self) {
        if self.services.iter().all(|service| service.load == 1) {
            return;
        }
        self.last_change_of_plan = self.now;
        let deadline = self.now + MAX_TIME_UNDER_LOAD;
        while self.now < self.last_change_of_plan + QUIET {
            self.require(self.now < deadline, "nothing oscillates under a steady load");
            self.tick();
        }
        for index in 0..self.services.len() {
            self.check_overflow(index);
            self.services[index].load = 1;
        }
    }

    /// A service carries its load, or says why not.
    fn check_overflow(&self, index: usize) {
        let view = self.running_term().views.get(&index);
        let Some(status) = view.and_then(|view| view.status.as_ref()).filter(|it| it.is_healthy()) else {
            return;
        };
        let copies = self.clusters.values().filter_map(|cluster| cluster.copies.get(&index));
        let carried: u32 = copies.map(|copy| copy.load).sum();
        self.require(
            carried == self.services[index].load,
            format_args!("service {index}: a healthy service carries its load\n{status:?}"),
        );
    }

    /// Whether a copy that is failing over waits in a member where one standby of a lower priority would make room.
    fn spares_a_standby(&self, index: usize) -> bool {
        let services = &self.store.services;
        let placement = |index: usize| services[index].record.as_ref().map(|record| &record.spec.placement);
        let gives_way = |member: &str, other: usize| {
            let (Some(own), Some(theirs)) = (placement(index), placement(other)) else {
                return false;
            };
            let copies = &services[other].plan.copies;
            let is_spare = copies
                .get(member)
                .is_some_and(|copy| !copy.is_active() && copy.weight == 0);
            let is_served = copies.values().any(|copy| copy.weight > 0 && copy.health.can_serve);
            is_spare && is_served && theirs.priority < own.priority && theirs.preemptible != Preemptible::Nothing
        };
        services[index].plan.copies.iter().any(|(member, copy)| {
            let taken = services.iter().filter(|it| it.plan.copies.contains_key(member)).count();
            let lacks_one = taken as u64 == self.clusters[member.as_str()].gpus + 1;
            let is_failing_over = copy.is_active() && copy.awaits_room() && copy.reason == CopyReason::Replacement;
            is_failing_over && lacks_one && (0..services.len()).any(|other| gives_way(member, other))
        })
    }

    pub fn come_to_rest(&mut self) {
        self.last_change_of_plan = self.now;
        for _ in 0..MAX_TICKS {
            self.tick();
            if self.now < self.last_change_of_plan + QUIET || self.clusters.values().any(Cluster::is_adding_node) {
                continue;
            }
            let Some(timer) = self.running_term().state.next_timer() else {
                self.check_that_idle_is_free();
                checker::effects::check_reload(self);
                return (0..self.services.len()).for_each(|service| self.check_rest(service));
            };
            self.skip_to(timer - SECOND);
        }
        self.require(false, "the plan comes to rest");
    }

    fn running_term(&self) -> &Term {
        self.term
            .as_ref()
            .expect("the control plane runs once the faults have ended")
    }

    fn skip_to(&mut self, time: Time) {
        self.now = time.max(self.now);
        self.last_change_of_plan = self.now;
    }

    /// Each of these ticks also checks that no step was left untaken, however late it is.
    fn check_that_idle_is_free(&mut self) {
        let generation = self.store.contents.revision;
        self.skip_to(self.now + DAY);
        self.agents
            .values_mut()
            .flat_map(|agent| &mut agent.session)
            .for_each(|session| session.repeat_reports());
        (0..IDLE_TICKS).for_each(|_| self.tick());
        self.require(
            self.store.contents.revision == generation,
            "an idle fleet writes nothing",
        );
    }

    fn check_rest(&self, index: usize) {
        let stored = &self.store.services[index];
        let plan = &stored.plan;
        let status = self
            .running_term()
            .views
            .get(&index)
            .and_then(|view| view.status.as_ref());
        let require = |holds: bool, what: &str| {
            self.require(
                holds,
                format_args!("service {index} at rest: {what}\n{status:?}\n{plan:?}"),
            );
        };

        let service = &self.services[index];
        let entry = &self.gateway.entries[index];
        for (name, cluster) in &self.clusters {
            let real = cluster
                .copies
                .get(&index)
                .map(|copy| (copy.assigned.build, copy.assigned.capacity_percent));
            let copy = plan.copies.get(*name);
            let planned = copy.map(|copy| (service.build(stored.builds[&copy.revision]), copy.capacity_percent));
            require(real == planned, "the members run the plan, and nothing else");
            let routed = copy.filter(|copy| copy.route().is_some()).map(|copy| copy.weight);
            require(
                entry.is_routed(name).then(|| entry.weight(name)) == routed,
                "the gateway routes by the plan",
            );
        }
        if service.is_deleted {
            return require(
                stored.record.is_none() && plan.copies.is_empty(),
                "nothing is left of a deleted service",
            );
        }
        let record = stored.record.as_ref().expect("an applied service is stored");
        let status = status.expect("an applied service is shown");
        require(
            service.build(stored.builds[&record.revision]) == service.newest_build(),
            "the newest build is stored",
        );

        let has_room = |member: &&str| {
            let taken = self
                .store
                .services
                .iter()
                .filter(|other| other.plan.copies.contains_key(*member))
                .count();
            !plan.copies.contains_key(*member) && (taken as u64) < self.clusters[member].gpus
        };
        let blames_room = |kind| {
            status
                .condition(kind)
                .is_some_and(|it| matches!(it.reason.as_str(), "NoRoom" | "NotEnoughMembers"))
        };
        require(!self.spares_a_standby(index), "scarce room goes to the higher priority");
        require(
            plan.copies.values().all(|copy| copy.overflow.is_none()),
            "overflow ends with the load",
        );
        require(
            plan.failovers.drill.is_none() && plan.copies.values().all(|copy| copy.canary_percent == 0),
            "a drill leaves nothing behind",
        );
        let is_served = plan
            .copies
            .values()
            .any(|copy| copy.weight > 0 && copy.health.can_serve);
        require(
            plan.failovers.real.is_none() || !is_served,
            "a failover's report is closed",
        );
        if blames_room("Placed") || blames_room("Progressing") {
            return require(!MEMBERS.iter().any(has_room), "room is blamed only when there is none");
        }

        let has_failed = plan.revisions.failures.contains_key(&record.revision);
        let revision = if has_failed {
            plan.revisions.good
        } else {
            Some(record.revision)
        };
        require(
            status.phase == if has_failed { "Degraded" } else { "Healthy" },
            "the phase says so",
        );
        require(
            plan.copies.values().all(|copy| Some(copy.revision) == revision),
            "all run the right revision",
        );

        let placement = &record.spec.placement;
        let share = if placement.capacity == Capacity::Shared {
            100u32.div_ceil(placement.active.into())
        } else {
            100
        };
        let sizes = plan
            .copies
            .keys()
            .filter_map(|member| self.clusters[&**member].copies.get(&index));
        let sizes = sizes
            .zip(plan.copies.values())
            .filter(|(_, copy)| copy.weight > 0)
            .map(|(real, _)| real.replicas());
        let live_size = if placement.capacity == Capacity::Shared {
            sizes.sum()
        } else {
            sizes.max().unwrap_or(0)
        };
        for copy in plan.copies.values().filter(|_| service.is_autoscaled) {
            let least = copy.size.min_replicas.get(DEPLOYMENT).copied().unwrap_or(0);
            require(
                least == if copy.weight > 0 { 0 } else { live_size },
                "only standbys are kept at the live size",
            );
        }
        let mut shape: Vec<_> = (plan.copies.iter())
            .map(|(member, copy)| {
                (
                    copy.role(),
                    copy.capacity_percent,
                    copy.weight > 0 && self.clusters[&**member].answers(index),
                )
            })
            .collect();
        shape.sort();
        let actives = vec![(CopyRole::Active, share, true); placement.active.into()];
        // Those that wait for an operator's failback may be there on top.
        let is_manual = record.spec.failover.failback == Failback::Manual;
        let waiting = plan.copies.values().filter(|copy| copy.is_displaced() && is_manual);
        let on_top = waiting
            .count()
            .min(plan.copies.len().saturating_sub(placement.wanted_copies()));
        let standby = (CopyRole::Standby, placement.standby.capacity_percent, false);
        let standbys = vec![standby; usize::from(placement.standby.count) + on_top];
        require(
            shape == [actives, standbys].concat(),
            "it has the copies that it asks for",
        );
    }
}
