//! Which revision each copy runs.

use rayfleet_resources::fleet::Strategy;

use crate::pass::{Pass, Slot};

impl Slot<'_> {
    /// Its agent has confirmed that Ray runs what the plan says.
    pub fn is_settled(&self) -> bool {
        self.seen.report.as_ref().is_some_and(|report| {
            report.settled
                && (report.revision, report.capacity_percent) == (self.copy.revision, self.copy.capacity_percent)
        })
    }
}

impl Pass<'_> {
    /// One member at a time, those without traffic first. A revision that does not settle goes no further.
    pub fn roll_out(&mut self) {
        let revision = self.desired.revision;
        let outdated = self.ranked(|slot| {
            (slot.in_service() && slot.is_live && slot.copy.revision != revision).then_some(slot.copy.weight > 0)
        });
        let unproven = self.count(|slot| slot.in_service() && slot.copy.revision == revision && !slot.is_settled());
        let all_at_once = self.desired.spec.rollout.strategy == Strategy::AllAtOnce;

        for (position, index) in outdated.into_iter().enumerate() {
            let copy = &mut self.slots[index].copy;
            let has_nothing_to_lose = copy.capacity_percent > 0 && !copy.has_served;
            if all_at_once || has_nothing_to_lose || (position == 0 && unproven == 0) {
                copy.revision = revision;
            }
        }
    }
}
