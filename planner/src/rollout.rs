//! Which revision each copy runs.

use rayfleet_resources::fleet::Strategy;

use crate::{
    Obstacle, Refusal, Role, Verdict,
    pass::{Pass, Slot},
};

impl Pass<'_> {
    /// Whether it should come to run the target revision. One in a member that is no longer wanted should only while
    /// nothing has been found to take its place.
    pub fn takes_part(&self, slot: &Slot<'_>) -> bool {
        let copy = &slot.copy;
        let is_kept = !slot.is_orphan && !copy.given_up && copy.evicted.is_none() && copy.relocation.is_none();
        let is_needed = || self.count(Slot::counts) < self.desired.spec.placement.wanted_copies();
        is_kept && copy.role != Role::Draining && (slot.is_eligible || is_needed())
    }

    pub fn roll_out(&mut self) {
        let target = self.target_revision();
        let is_halted = self.has_failed() && target == self.desired.revision;
        let is_paused = self.desired.paused && target == self.desired.revision;
        let may_act = !self.fleet.is_frozen && !is_halted && !is_paused;
        let strategy = self.desired.spec.rollout.strategy;
        let outdated = self.ranked(|slot| {
            let goes_later = match strategy {
                Strategy::Relocate => !slot.is_active(),
                _ => slot.copy.weight > 0 && slot.copy.fit,
            };
            // One that will never settle on its revision cannot take another's traffic, so it must not wait for that.
            let is_stuck = slot.copy.fit && slot.copy.troubled_since.is_some() && !slot.copy.proven;
            let stuck_first = (!is_stuck, is_stuck && slot.copy.weight > 0);
            let order = (stuck_first, !slot.copy.vacating, goes_later, slot.verdict == Verdict::Failing);
            (may_act && self.takes_part(slot) && slot.is_live && slot.copy.revision != target).then_some(order)
        });

        let mut next = None;
        for index in outdated {
            if strategy == Strategy::AllAtOnce || self.has_nothing_to_lose(&self.slots[index]) {
                self.update(index, false);
            } else {
                next.get_or_insert(index);
            }
        }
        let next = next.filter(|index| {
            !self.is_starting_safely(&self.slots[*index]) && self.count(|slot| self.holds_up_the_rest(slot)) == 0
        });
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let is_updating = slot.copy.revision == target && !slot.copy.proven && !is_halted;
            slot.copy.vacating &= is_updating || (may_act && (Some(index) == next || slot.verdict.is_inconclusive()));
        }
        match next {
            Some(index) if strategy == Strategy::Relocate && self.slots[index].verdict.is_ready() => {
                self.relocate(index)
            }
            Some(index) => self.update_with_care(index),
            None => {}
        }
    }

    /// Neither the revision that it has now, nor its replicas, are worth keeping.
    fn has_nothing_to_lose(&self, slot: &Slot<'_>) -> bool {
        let copy = &slot.copy;
        // It is also unsettled while only its capacity changes, and its replicas may then have requests.
        let is_rebuilding = copy.previous.is_some_and(|previous| previous.rebuild != copy.rebuild);
        let is_harmless = !copy.fit || is_rebuilding || !self.restarts(slot.member, copy.revision);
        (self.revisions.good != Some(copy.revision) && !copy.has_served && slot.verdict != Verdict::Idle)
            || (self.goes_back(slot) && !copy.proven && !slot.is_settled() && is_harmless)
            || (self.revisions.good.is_none() && !copy.fit)
    }

    /// The replicas that it had before can run the target revision. After an undo, that one has a new number.
    fn goes_back(&self, slot: &Slot<'_>) -> bool {
        slot.copy.previous.is_some_and(|previous| {
            let is_rebuilding = !slot.copy.proven && previous.rebuild != slot.copy.rebuild;
            previous.revision == self.target_revision()
                || (is_rebuilding && !self.restarts(slot.member, previous.revision))
        })
    }

    /// Whether going from this revision to the target would restart replicas.
    fn restarts(&self, member: &str, from: u32) -> bool {
        let [old, new] = [from, self.target_revision()].map(|revision| self.needs(member, revision).ok());
        old.zip(new).is_none_or(|(old, new)| old.is_disturbed_by(&new))
    }

    /// It is on its way to serving the good revision, perhaps in a failover, which an untried one must not put at risk.
    fn is_starting_safely(&self, slot: &Slot<'_>) -> bool {
        self.revisions.good == Some(slot.copy.revision) && slot.verdict == Verdict::Starting && slot.fault().is_none()
    }

    fn holds_up_the_rest(&self, slot: &Slot<'_>) -> bool {
        let is_updating = self.takes_part(slot) && slot.copy.revision == self.target_revision() && !slot.copy.proven;
        // Going back to a good revision must not wait for a copy that has troubles of its own.
        let is_worth_waiting_for = self.has_trial() || (slot.is_live && slot.copy.troubled_since.is_none());
        slot.copy.relocation.is_some() || (is_updating && is_worth_waiting_for)
    }

    fn obstacle_to_update(&self, member: &str) -> Option<Obstacle> {
        let needs = self.needs(member, self.target_revision());
        needs.map_or_else(Some, |needs| self.lacks(member, &needs).filter(|_| self.has_trial()))
    }

    /// Replicas are restarted only in a copy that has no requests. The only one that serves gets a new RayCluster.
    fn update_with_care(&mut self, index: usize) {
        let slot = &self.slots[index];
        let restarts = self.restarts(slot.member, slot.copy.revision);
        // Even a copy that is failing may answer some requests.
        let is_in_use = slot.copy.fit || (slot.copy.weight > 0 && slot.report().is_some_and(|report| report.serving));
        if !restarts || !is_in_use || self.obstacle_to_update(slot.member).is_some() {
            self.slots[index].copy.vacating = false;
            return self.update(index, false);
        }

        let can_stand_in = |other: &Slot<'_>| {
            let is_able = other.is_live && other.readiness_to_take_over().is_some();
            let may_get_traffic = other.copy.role != Role::Draining && !self.is_rolled_back(other);
            other.member != slot.member
                && may_get_traffic
                && (is_able || (other.holds_active_role() && other.verdict == Verdict::Serving))
        };
        if slot.copy.weight > 0 && self.count(can_stand_in) == 0 {
            self.slots[index].copy.vacating = false;
            if self.needs(self.slots[index].member, self.target_revision()).is_ok_and(|new| new.can_rebuild) {
                return self.update(index, true);
            }
            let message = "the change would restart the replicas of the only serving copy, and upgradeStrategy None or \
                a pinned Redis namespace rules out a second RayCluster. Add a standby, or use another rollout.strategy";
            self.stalled = Some(Refusal::new("WouldRestartOnlyCopy", message));
            return;
        }

        // The last copy of the good revision waits while the new one bears the traffic, so that errors can still show.
        let is_last = self.count(|other| other.copy.fit && other.copy.revision == slot.copy.revision) == 1;
        let wait = if is_last { self.bake_time() } else { Default::default() };

        let slot = &mut self.slots[index];
        slot.copy.vacating = true;
        let gateways_know = self.observed.route_acknowledged && slot.copy.weight == 0;
        if slot.has_drained(gateways_know, &self.desired.spec.traffic, &mut self.timers)
            && slot.copy.drain_started.is_some_and(|since| self.timers.has_passed(since + wait))
        {
            self.update(index, false);
        }
    }

    fn update(&mut self, index: usize, rebuilds: bool) {
        let member = self.slots[index].member;
        if let Some(obstacle) = self.obstacle_to_update(member) {
            self.stalled = Some(Refusal::of(member, &obstacle));
            return;
        }
        let (target, goes_back) = (self.target_revision(), self.goes_back(&self.slots[index]));
        self.slots[index].copy.set_revision(target, self.revisions.good, rebuilds, goes_back);
    }
}
