//! Where the copies are, and which of them are active.

use rayfleet_resources::fleet::Failback;

use crate::{
    PlannedCopy, Reason, Refusal, Role, Verdict,
    pass::{Pass, Slot},
};

impl Slot<'_> {
    pub fn assign(&mut self, role: Role, reason: Reason) {
        (self.copy.role, self.copy.reason) = (role, reason);
        (self.copy.steady_since, self.copy.drain_started) = (None, None);
        self.copy.displaced &= role != Role::Active;
    }

    pub fn why_unwanted(&self, otherwise: Reason) -> Reason {
        self.copy.evicted.unwrap_or(if self.is_eligible { otherwise } else { Reason::MemberUnwanted })
    }

    /// How soon it could take an active copy's traffic, or nothing if it cannot be relied on to.
    pub fn readiness_to_take_over(&self) -> Option<u8> {
        let soon = match self.verdict {
            Verdict::Serving => 0,
            // Its agent cannot be told to grow it.
            Verdict::ManagementFault if self.copy.capacity_percent == 100 => 1,
            // It is already growing.
            Verdict::Starting if self.copy.capacity_percent == 100 => 2,
            Verdict::Idle => 3,
            Verdict::Starting => 4,
            _ => return None,
        };
        (self.counts() && !self.is_active()).then_some(soon)
    }
}

impl<'a> Pass<'a> {
    pub fn fill_active_roles(&mut self) {
        let vacancies = self.wanted_actives().saturating_sub(self.count(Slot::holds_active_role));
        for index in self.ranked(Slot::readiness_to_take_over).into_iter().take(vacancies) {
            self.slots[index].assign(Role::Active, Reason::Promoted);
        }

        let unfinished = self.ranked(|slot| (slot.holds_active_role() && !slot.copy.has_served).then_some(()));
        let returned = self.ranked(|slot| (slot.copy.displaced && slot.readiness_to_take_over()? == 0).then_some(()));
        for (unfinished, returned) in unfinished.into_iter().zip(returned) {
            self.slots[unfinished].assign(Role::Standby, Reason::Superseded);
            self.slots[returned].assign(Role::Active, Reason::MoveCancelled);
        }
    }

    /// The active copy whose role this one will get back, if it stays well or an operator says so.
    pub fn failback_target(&self, slot: &Slot<'_>) -> Option<usize> {
        let may_fail_back = self.desired.spec.failover.failback != Failback::Never;
        let has_claim = may_fail_back && slot.copy.displaced && slot.counts() && slot.copy.role == Role::Standby;
        let least_preferred = self.ranked(|other| other.holds_active_role().then_some(())).pop()?;
        (has_claim && slot.preference < self.slots[least_preferred].preference).then_some(least_preferred)
    }

    pub fn fail_back(&mut self) {
        let failover = &self.desired.spec.failover;
        let is_automatic = failover.failback == Failback::Automatic;
        for index in self.ranked(|slot| (!slot.verdict.is_inconclusive()).then_some(())) {
            let flaps = self.flaps.get(self.slots[index].member).copied().unwrap_or_default();
            let steady_for = flaps.stretch(failover.failback_after.duration());
            let target = self.failback_target(&self.slots[index]);
            let slot = &mut self.slots[index];
            let Some(target) = target.filter(|_| is_automatic && slot.verdict == Verdict::Serving) else {
                slot.copy.steady_since = None;
                continue;
            };
            if self.timers.has_passed(*slot.copy.steady_since.get_or_insert(self.timers.now) + steady_for) {
                slot.assign(Role::Active, Reason::FailedBack);
                self.slots[target].assign(Role::Standby, Reason::Superseded);
            }
        }
    }

    pub fn place_missing_copies(&mut self) {
        let placement = &self.desired.spec.placement;
        while self.count(Slot::counts) < placement.wanted_copies() {
            let (member, revision, reason) = match self.next_place() {
                Ok(place) => place,
                Err(refusal) => return self.unplaced = Some(refusal),
            };
            // A lost copy keeps its role until `memberAfter`, even if this copy happens to be placed sooner.
            let needs_active = self.count(|slot| slot.is_active() && slot.counts()) < self.wanted_actives();
            let (role, capacity_percent) =
                if needs_active { (Role::Active, 0) } else { (Role::Standby, placement.standby.capacity_percent) };
            let proven = revision == self.safe_revision();
            let copy = PlannedCopy { role, reason, revision, capacity_percent, proven, ..PlannedCopy::default() };
            self.slots.push(self.slot(member, copy));
        }
    }

    fn next_place(&self) -> Result<(&'a str, u32, Reason), Refusal> {
        let is_leaving = |slot: &Slot<'_>| slot.copy.given_up || slot.copy.evicted.is_some() || !slot.is_eligible;
        let is_replacement = self.count(|slot| is_leaving(slot) && slot.copy.role != Role::Draining) > 0;
        if is_replacement || self.desired.paused || !self.has_trial() {
            let reason = if is_replacement { Reason::Replacement } else { Reason::Placed };
            return self.replacement().map(|(member, revision)| (member, revision, reason));
        }
        // Nothing depends on an added copy, so it may as well try the new revision.
        self.destination(self.desired.revision).map(|member| (member, self.desired.revision, Reason::Placed))
    }

    /// An active copy keeps its role until another has taken it, however bad its state.
    pub fn demote_excess_actives(&mut self) {
        let actives = self.ranked(|slot| slot.is_active().then_some((!slot.holds_active_role(), !slot.copy.fit)));
        for index in actives.into_iter().skip(self.wanted_actives()) {
            let slot = &mut self.slots[index];
            let is_lost = slot.verdict == Verdict::Lost || slot.copy.given_up;
            slot.assign(
                Role::Standby,
                if is_lost { Reason::MemberLost } else { slot.why_unwanted(Reason::Superseded) },
            );
            slot.copy.displaced |= is_lost;
        }
    }
}
