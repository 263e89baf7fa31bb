//! How a copy goes: out of the route table, then drained, then deleted, then confirmed gone.

use rayfleet_resources::fleet::Traffic;

use crate::{
    Reason, Role,
    pass::{Pass, Slot, Timers},
};

impl Slot<'_> {
    pub fn drain(&mut self, reason: Reason) {
        if self.copy.role != Role::Draining {
            self.assign(Role::Draining, reason);
            (self.copy.weight, self.copy.vacating, self.copy.relocation) = (0, false, None);
        }
    }

    /// Whether it is safe to let another copy go on its account. A standby that has just been promoted is not.
    fn can_be_relied_on(&self) -> bool {
        let can_play_its_role = if self.is_active() { self.verdict.answers() } else { self.verdict.is_ready() };
        self.is_live
            && can_play_its_role
            && self.copy.proven
            && self.report().is_some_and(|it| it.capacity_percent >= self.copy.capacity_percent)
    }

    /// Whether no gateway sends it requests, and those in flight have ended or have had their time.
    pub fn has_drained(&mut self, gateways_know: bool, traffic: &Traffic, timers: &mut Timers) -> bool {
        gateways_know && {
            let started = *self.copy.drain_started.get_or_insert(timers.now);
            (!self.copy.has_served || timers.has_passed(started + traffic.min_drain.duration()))
                && (!self.seen.has_requests || timers.has_passed(started + traffic.drain.duration()))
        }
    }
}

impl Pass<'_> {
    pub fn drain_all(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.drain(Reason::ServiceDeleted));
    }

    /// Even a copy that `memberSelector` no longer wants is better than none.
    pub fn recall_if_nothing_else_serves(&mut self) {
        if self.count(|slot| slot.copy.fit && slot.copy.role != Role::Draining) == 0 {
            for slot in self.slots.iter_mut().filter(|slot| slot.copy.fit && !slot.copy.removing) {
                slot.assign(Role::Standby, Reason::MoveCancelled);
            }
        }
    }

    pub fn drain_surplus(&mut self) {
        let wanted = self.desired.spec.placement.wanted_copies();
        // A copy that waits for failback is kept on top of the others, unless it is needed as one of them.
        let is_waiting = |slot: &Slot<'_>| self.failback_target(slot).is_some();
        let mut keepers = self.ranked(|slot| {
            let is_draining = slot.copy.role == Role::Draining;
            let is_doubtful = !slot.verdict.is_ready() && !slot.verdict.is_inconclusive();
            slot.counts().then_some((
                !slot.is_active(),
                is_waiting(slot),
                is_doubtful,
                is_draining,
                slot.copy.displaced,
            ))
        });
        keepers.truncate(wanted);
        // A copy in a silent member stays as it is: what it is worth shows only when the member is back.
        let others = self.ranked(|slot| {
            ((slot.is_live || slot.is_orphan) && slot.copy.relocation.is_none() && !is_waiting(slot)).then_some(())
        });

        for &index in &keepers {
            let has_claim = self.failback_target(&self.slots[index]).is_some();
            let slot = &mut self.slots[index];
            if slot.copy.role == Role::Draining {
                slot.assign(Role::Standby, Reason::MoveCancelled);
            }
            slot.copy.displaced &= has_claim || !slot.verdict.is_ready();
        }
        if !self.fleet.is_frozen
            && keepers.len() == wanted
            && keepers.iter().all(|index| self.slots[*index].can_be_relied_on())
        {
            for index in others.into_iter().filter(|index| !keepers.contains(index)) {
                let slot = &mut self.slots[index];
                slot.drain(slot.why_unwanted(Reason::Surplus));
            }
        }
    }

    pub fn finish_drains(&mut self) {
        // The copy in a removed member is left running. It is forgotten once no traffic depends on it.
        self.slots.retain(|slot| match slot.is_orphan {
            true => slot.copy.fit && slot.copy.role != Role::Draining,
            false => !(slot.copy.removing && slot.seen.report.as_ref().is_some_and(|report| report.gone)),
        });

        let reliable = self.count(|slot| slot.is_active() && slot.can_be_relied_on());
        let is_safe = self.desired.deleting || (reliable > 0 && reliable == self.count(Slot::is_active));
        for slot in self.slots.iter_mut().filter(|slot| slot.copy.role == Role::Draining && !slot.copy.removing) {
            let gateways_know =
                self.observed.route_acknowledged && slot.before.is_some_and(|copy| copy.role == Role::Draining);
            let may_delete = !self.fleet.is_frozen
                && (is_safe || slot.copy.reason == Reason::Unschedulable && !slot.copy.has_served);
            slot.copy.removing =
                slot.has_drained(gateways_know, &self.desired.spec.traffic, &mut self.timers) && may_delete;
        }
    }
}
