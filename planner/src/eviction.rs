//! Replacing a copy that keeps failing, or cannot be scheduled, although its member is there.

use std::time::Duration;

use crate::{
    Fault, Reason, Refusal, Role, Verdict,
    pass::{Pass, Slot},
};

const AVOID_FOR: Duration = Duration::from_secs(30 * 60);

impl Slot<'_> {
    /// It no longer counts, so another is placed. It goes once that one serves.
    pub fn evict(&mut self, reason: Reason) {
        (self.copy.evicted, self.copy.relocation) = (Some(reason), None);
    }

    fn is_being_replaced(&self) -> bool {
        matches!(self.copy.evicted, Some(Reason::ApplicationFailing | Reason::Unschedulable))
            && self.copy.role != Role::Draining
    }
}

impl Pass<'_> {
    pub fn evict(&mut self) {
        let is_short =
            self.count(|slot| slot.counts() && slot.verdict.is_ready()) < self.desired.spec.placement.wanted_copies();
        for slot in self.slots.iter_mut().filter(|slot| is_short && slot.is_being_replaced() && slot.verdict.is_ready())
        {
            (slot.copy.evicted, slot.copy.displaced) = (None, !slot.is_active());
        }

        let patience = self.desired.spec.failover.app_after.duration();
        self.cancel_ordered_move(patience);
        for index in self.ranked(|slot| Some(!slot.is_active())) {
            let Some((reason, since)) = self.complaint(&self.slots[index]).zip(self.slots[index].copy.troubled_since)
            else {
                continue;
            };
            if self.timers.has_passed(since + patience) {
                self.unplaced = self.replace(index, reason).err().or(self.unplaced.take());
            }
        }
    }

    /// An operator's move ends when its new copy does not start, or has no member.
    fn cancel_ordered_move(&mut self, patience: Duration) {
        let is_leaving = |slot: &Slot<'_>| {
            matches!(slot.copy.evicted, Some(Reason::ManualFailover | Reason::FailedBack))
                && slot.copy.role != Role::Draining
        };
        let Some(index) = self.slots.iter().position(is_leaving) else { return };
        let is_short = self.count(Slot::counts) < self.desired.spec.placement.wanted_copies();
        let troubles = self.slots.iter().filter(|slot| slot.counts()).filter_map(|slot| slot.copy.troubled_since);
        if troubles.min().is_some_and(|since| self.timers.has_passed(since + patience))
            || (is_short && self.replacement().is_err_and(|refusal| refusal.awaited.is_none()))
        {
            let slot = &mut self.slots[index];
            (slot.copy.evicted, slot.copy.displaced) = (None, !slot.is_active());
        }
    }

    fn complaint(&self, slot: &Slot<'_>) -> Option<Reason> {
        let is_unschedulable = matches!(slot.fault(), Some((Fault::Unschedulable, _)));
        match () {
            () if !slot.is_live || !(slot.in_service() || slot.copy.relocation.is_some()) => None,
            () if is_unschedulable && !slot.copy.has_served => Some(Reason::Unschedulable),
            // Otherwise the revision may be at fault, and would fail anywhere.
            () if slot.verdict == Verdict::Failing && self.is_vouched_for(slot) => Some(Reason::ApplicationFailing),
            () => None,
        }
    }

    fn replace(&mut self, index: usize, reason: Reason) -> Result<(), Refusal> {
        let member = self.slots[index].member;
        let other = self.slots.iter().find(|slot| slot.is_being_replaced()).map(|slot| slot.member);
        if let Some(other) = other.filter(|_| reason == Reason::ApplicationFailing) {
            let message = format!(
                "{member} is failing while {other} has not been replaced either, so no more copies are started"
            );
            return Err(Refusal::new("ReplacementFailed", message));
        }
        let lead = |refusal: Refusal| Refusal {
            message: format!("the copy in {member} cannot move: {}", refusal.message),
            ..refusal
        };
        self.replacement().map_err(lead)?;

        let was_relocating = self.slots[index].copy.relocation.is_some();
        self.slots[index].evict(reason);
        if reason == Reason::Unschedulable {
            self.avoided.insert(member.to_owned(), self.timers.now + AVOID_FOR);
            // It never ran, and half-scheduled copies must not pile up in every member.
            if other.is_some() || was_relocating {
                self.slots[index].drain(reason);
            }
        }
        Ok(())
    }
}
