//! Where the copies are, and which of them are active.

use rayfleet_resources::fleet::Failback;

use crate::{
    PlannedCopy, Presence, Reason, Role, Verdict,
    pass::{Pass, Slot},
};

/// How good a member is for a new copy. Fields are compared in order, and lower is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Suitability<'a> {
    preference: usize,
    /// The service's copies that share this member's value of the `spreadBy` label.
    neighbours: usize,
    member: &'a str,
}

impl Slot<'_> {
    pub fn assign(&mut self, role: Role, reason: Reason) {
        (self.copy.role, self.copy.reason) = (role, reason);
        (self.copy.steady_since, self.copy.drain_started) = (None, None);
        self.copy.displaced &= role != Role::Active;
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

    /// The active copy whose role this one will get back, if it stays well.
    pub fn failback_target(&self, slot: &Slot<'_>) -> Option<usize> {
        let is_automatic = self.desired.spec.failover.failback == Failback::Automatic;
        let has_claim = is_automatic && slot.copy.displaced && slot.counts() && slot.copy.role == Role::Standby;
        let least_preferred = self.ranked(|other| other.holds_active_role().then_some(())).pop()?;
        (has_claim && slot.preference < self.slots[least_preferred].preference).then_some(least_preferred)
    }

    pub fn fail_back(&mut self) {
        let steady_for = self.desired.spec.failover.failback_after.duration();
        for index in self.ranked(|slot| (!slot.verdict.is_inconclusive()).then_some(())) {
            let target = self.failback_target(&self.slots[index]);
            let slot = &mut self.slots[index];
            let Some(target) = target.filter(|_| slot.verdict == Verdict::Serving) else {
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
        let reason = if self.count(|slot| slot.copy.given_up) > 0 { Reason::Replacement } else { Reason::Placed };
        while self.count(Slot::counts) < placement.wanted_copies() {
            let Some(member) = self.best_free_member() else { return };
            // A lost copy keeps its role until `memberAfter`, even if this copy happens to be placed sooner.
            let needs_active = self.count(|slot| slot.is_active() && slot.counts()) < self.wanted_actives();
            let (role, capacity_percent) =
                if needs_active { (Role::Active, 100) } else { (Role::Standby, placement.standby.capacity_percent) };
            let revision = self.desired.revision;
            let copy = PlannedCopy { role, reason, revision, capacity_percent, ..PlannedCopy::default() };
            self.slots.push(self.slot(member, copy));
        }
    }

    fn best_free_member(&self) -> Option<&'a str> {
        let spread_by = &self.desired.spec.placement.spread_by;
        let domain = |name| self.members.get(name).and_then(|member| member.labels.get(spread_by));
        let (presence, best) = (self.members.iter())
            .filter(|(_, member)| !matches!(member.presence, Presence::Silent { .. }))
            .filter(|(name, _)| self.slots.iter().all(|slot| slot.member != *name))
            .map(|(name, member)| (member.presence, self.slot(name, PlannedCopy::default())))
            .filter(|(_, candidate)| candidate.is_eligible)
            .map(|(presence, Slot { member, preference, .. })| {
                let home = domain(member);
                let neighbours = self.count(|slot| slot.counts() && home.is_some() && domain(slot.member) == home);
                (presence, Suitability { preference, neighbours, member })
            })
            .min_by(|(_, a), (_, b)| a.cmp(b))?;
        // Placements last, so the best member is waited for rather than passed over for connecting a second late.
        (presence == Presence::Live).then_some(best.member)
    }

    /// An active copy keeps its role until another has taken it, however bad its state.
    pub fn demote_excess_actives(&mut self) {
        let actives = self.ranked(|slot| slot.is_active().then_some((!slot.holds_active_role(), !slot.copy.fit)));
        for index in actives.into_iter().skip(self.wanted_actives()) {
            let slot = &mut self.slots[index];
            let is_lost = slot.verdict == Verdict::Lost || slot.copy.given_up;
            slot.assign(Role::Standby, if is_lost { Reason::MemberLost } else { Reason::Superseded });
            slot.copy.displaced |= is_lost;
        }
    }
}
