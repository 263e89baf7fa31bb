//! Which copies get traffic, and how much capacity each runs.

use crate::{
    Role, Verdict,
    pass::{Pass, Slot},
};

impl Pass<'_> {
    pub fn share_traffic(&mut self) {
        let mut carriers = self.ranked(|slot| {
            let has_traffic = slot.copy.weight > 0;
            let can_carry = slot.copy.fit && (has_traffic || !slot.verdict.is_inconclusive());
            (can_carry && slot.copy.role != Role::Draining).then_some((slot.copy.role, !has_traffic))
        });
        if carriers.is_empty() {
            // With nowhere to go, traffic stays on a failing copy: part of it may still work.
            carriers = self.ranked(|slot| (slot.copy.weight > 0 && slot.verdict == Verdict::Failing).then_some(()));
        }
        carriers.truncate(self.wanted_actives());

        self.slots.iter_mut().for_each(|slot| slot.copy.weight = 0);
        let count = u32::try_from(carriers.len()).unwrap_or(u32::MAX);
        for (position, index) in (0..).zip(carriers) {
            self.slots[index].copy.weight = (100 / count + u32::from(position < 100 % count)).max(1);
        }
    }

    pub fn set_capacities(&mut self) {
        let impaired = self
            .count(|slot| slot.is_active() && matches!(slot.verdict, Verdict::Failing | Verdict::Lost | Verdict::Held));
        let mut stand_ins = self.ranked(Slot::readiness_to_take_over);
        stand_ins.truncate(impaired);
        let actives_answer = self.count(|slot| slot.is_active() && !slot.verdict.answers()) == 0;
        let drain_limit = self.desired.spec.traffic.drain.duration();
        let standby_percent = self.desired.spec.placement.standby.capacity_percent;

        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            if !slot.is_live || slot.copy.role == Role::Draining {
                continue;
            }
            let needs_all = slot.is_active() || stand_ins.contains(&index) || self.failback_target(slot).is_some();
            let wanted = if needs_all { 100 } else { standby_percent };
            let slot = &mut self.slots[index];
            let may_shrink = wanted < slot.copy.capacity_percent && actives_answer && slot.copy.weight == 0;
            let gateways_know = self.route_acknowledged && slot.before.is_some_and(|copy| copy.weight == 0);
            if !may_shrink || slot.has_drained(gateways_know, drain_limit, &mut self.timers) {
                slot.copy.drain_started = None;
                if may_shrink || wanted > slot.copy.capacity_percent {
                    slot.copy.capacity_percent = wanted;
                    slot.copy.has_served &= wanted > 0;
                }
            }
        }
    }
}
