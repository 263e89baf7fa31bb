//! Rolling out by starting the new revision in another member, so that none needs room for two RayClusters.

use crate::{PlannedCopy, Reason, Refusal, Role, Verdict, pass::Pass, plan::Relocation};

impl Pass<'_> {
    pub fn relocate(&mut self, source: usize) {
        let revision = self.target_revision();
        match self.destination(revision) {
            Ok(member) => {
                let relocation = Some(Relocation { from: self.slots[source].member.to_owned(), step: 0 });
                let (role, reason, capacity_percent) = (Role::Standby, Reason::Relocating, 100);
                let copy =
                    PlannedCopy { role, reason, revision, capacity_percent, relocation, ..PlannedCopy::default() };
                self.slots.push(self.slot(member, copy));
            }
            Err(refusal) => {
                let message = format!("no member can take the new revision: {}", refusal.message);
                self.stalled = Some(Refusal { message, ..refusal });
            }
        }
    }

    /// Ends a relocation that has passed its last step, or has lost its point.
    pub fn follow_relocation(&mut self) {
        let Some(index) = self.slots.iter().position(|slot| slot.copy.relocation.is_some()) else { return };
        let slot = &self.slots[index];
        let source = slot.copy.relocation.as_ref().and_then(|relocation| self.find(&relocation.from));
        let source = source.filter(|it| self.takes_part(&self.slots[*it]) && self.slots[*it].verdict != Verdict::Lost);
        let is_pointless = slot.copy.revision != self.target_revision() || slot.copy.given_up || !slot.is_eligible;
        match source {
            _ if is_pointless => self.slots[index].evict(Reason::RelocationAbandoned),
            // It is an ordinary copy now, and one that is needed.
            None => self.slots[index].copy.relocation = None,
            Some(source) if slot.copy.proven && slot.verdict == Verdict::Serving => {
                let role = self.slots[source].copy.role;
                self.slots[source].evict(Reason::Relocated);
                self.slots[index].assign(role, Reason::Relocated);
                self.slots[index].copy.relocation = None;
            }
            Some(_) => {}
        }
    }

    /// Gives a relocation's new copy its step's part of the old one's traffic.
    pub fn shift_traffic(&mut self) {
        let Some(index) = self.slots.iter().position(|slot| slot.copy.relocation.is_some()) else { return };
        let (copy, steps) = (&self.slots[index].copy, &self.desired.spec.rollout.steps);
        let relocation = copy.relocation.as_ref().filter(|_| copy.fit && (copy.baking_since.is_some() || copy.proven));
        let Some((source, percent)) =
            relocation.and_then(|it| Some((self.find(&it.from)?, *steps.get(it.step).or(steps.last())?)))
        else {
            return;
        };
        let moved = (self.slots[source].copy.weight * percent).div_ceil(100);
        self.slots[source].copy.weight -= moved;
        self.slots[index].copy.weight += moved;
    }
}
