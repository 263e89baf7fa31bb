//! How a copy goes: out of the route table, then drained, then deleted, then confirmed gone.

use crate::{
    Reason, Role,
    pass::{Pass, Slot},
};

impl Slot<'_> {
    fn drain(&mut self, reason: Reason) {
        if self.copy.role != Role::Draining {
            self.assign(Role::Draining, reason);
            self.copy.weight = 0;
        }
    }
}

impl Pass<'_> {
    pub fn drain_all(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.drain(Reason::ServiceDeleted));
    }

    pub fn drain_surplus(&mut self) {
        let wanted = self.desired.spec.placement.wanted_copies();
        // A copy that waits for failback is kept on top of the others, so it is neither a keeper nor surplus.
        let is_waiting = |slot: &Slot<'_>| self.failback_target(slot).is_some();
        let mut keepers = self.ranked(|slot| {
            let is_draining = slot.copy.role == Role::Draining;
            let is_doubtful = !slot.verdict.is_ready() && !slot.verdict.is_inconclusive();
            (slot.counts() && !is_waiting(slot)).then_some((
                !slot.is_active(),
                is_doubtful,
                is_draining,
                slot.copy.displaced,
            ))
        });
        keepers.truncate(wanted);
        // A copy in a silent member stays as it is: what it is worth shows only when the member is back.
        let others = self.ranked(|slot| (slot.is_live && !is_waiting(slot)).then_some(()));

        for &index in &keepers {
            let slot = &mut self.slots[index];
            if slot.copy.role == Role::Draining {
                slot.assign(Role::Standby, Reason::MoveCancelled);
            }
            slot.copy.displaced &= !slot.verdict.is_ready();
        }
        let is_ready = |index: &usize| self.slots[*index].is_live && self.slots[*index].verdict.is_ready();
        if keepers.len() == wanted && keepers.iter().all(is_ready) {
            for index in others.into_iter().filter(|index| !keepers.contains(index)) {
                self.slots[index].drain(Reason::Surplus);
            }
        }
    }

    pub fn finish_drains(&mut self) {
        self.slots.retain(|slot| !(slot.copy.removing && slot.seen.report.as_ref().is_some_and(|report| report.gone)));

        let limit = self.desired.spec.traffic.drain.duration();
        let stays_well = |slot: &Slot<'_>| slot.is_live && slot.verdict.is_ready();
        let may_delete = self.desired.deleting || self.count(|slot| slot.is_active() && !stays_well(slot)) == 0;
        for slot in self.slots.iter_mut().filter(|slot| slot.copy.role == Role::Draining && !slot.copy.removing) {
            if self.route_acknowledged && slot.before.is_some_and(|copy| copy.role == Role::Draining) {
                let started = *slot.copy.drain_started.get_or_insert(self.timers.now);
                let is_drained = !slot.seen.has_requests || self.timers.has_passed(started + limit);
                slot.copy.removing = is_drained && may_delete;
            }
        }
    }
}
