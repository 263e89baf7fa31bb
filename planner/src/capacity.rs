//! How much of the Serve config's replicas each copy runs.

use rayfleet_resources::fleet::{Capacity, Failback};

use crate::{
    Role, Verdict,
    pass::{Pass, Slot},
};

impl<'a> Pass<'a> {
    /// An active copy whose part the others must play.
    fn is_impaired(&self, slot: &Slot<'_>) -> bool {
        slot.is_active()
            && (matches!(slot.verdict, Verdict::Failing | Verdict::Lost | Verdict::Held) || self.is_sidelined(slot))
    }

    /// What an active copy runs. Shared capacity is divided among those that can be relied on at the moment.
    pub fn active_share(&self) -> u32 {
        if self.desired.spec.placement.capacity == Capacity::Full {
            return 100;
        }
        let is_missed = |slot: &Slot<'_>| self.is_impaired(slot) || (slot.copy.displaced && !slot.copy.fit);
        let sharers = match self.count(is_missed) {
            0 => self.count(Slot::holds_active_role),
            _ => self
                .count(|slot| slot.copy.fit && !self.is_sidelined(slot) && (slot.is_active() || slot.copy.weight > 0)),
        };
        100u32.div_ceil(u32::try_from(sharers.clamp(1, self.wanted_actives().max(1))).unwrap_or(1))
    }

    fn wanted_capacity(&self, slot: &Slot<'a>, stands_in: bool) -> u32 {
        let (spec, share) = (self.desired.spec, self.active_share());
        let awaits_failback = spec.failover.failback == Failback::Automatic && self.failback_target(slot).is_some();
        // Explicit weights may give it more than an equal part of the traffic.
        let full = if spec.placement.weights.is_empty() { share } else { share.max(slot.copy.weight) };
        match () {
            () if slot.copy.relocation.is_some() => 100,
            () if slot.is_active() => full,
            () if stands_in || awaits_failback || slot.copy.weight > 0 || self.is_tried_on(slot) => {
                full.max(spec.placement.standby.capacity_percent)
            }
            () => spec.placement.standby.capacity_percent,
        }
    }

    pub fn set_capacities(&mut self) {
        let mut stand_ins =
            self.ranked(|slot| slot.readiness_to_take_over().filter(|_| slot.in_service() && !self.is_sidelined(slot)));
        stand_ins.truncate(self.count(|slot| self.is_impaired(slot)));
        let is_short = |slot: &Slot<'_>| {
            slot.is_active() && !(slot.verdict.answers() && slot.copy.capacity_percent >= self.active_share())
        };
        let is_growing = |slot: &Slot<'_>| {
            slot.is_active() && slot.report().is_some_and(|it| it.capacity_percent < slot.copy.capacity_percent)
        };
        let may_shrink = !self.fleet.is_frozen && self.count(|slot| is_short(slot) || is_growing(slot)) == 0;
        let traffic = &self.desired.spec.traffic;
        let wanted: Vec<_> = (self.slots.iter().enumerate())
            .map(|(index, slot)| self.wanted_capacity(slot, stand_ins.contains(&index)))
            .collect();

        for (slot, wanted) in self.slots.iter_mut().zip(wanted) {
            if !slot.is_live || slot.copy.role == Role::Draining {
                continue;
            }
            // One that is on its way out is drained once, and then deleted.
            let shrinks = may_shrink && wanted < slot.copy.capacity_percent && slot.counts() && !slot.copy.vacating;
            let has_traffic = slot.copy.weight > 0;
            let gateways_know = self.observed.route_acknowledged && slot.before.is_some_and(|copy| copy.weight == 0);
            if wanted > slot.copy.capacity_percent
                || (shrinks && (has_traffic || slot.has_drained(gateways_know, traffic, &mut self.timers)))
            {
                slot.copy.capacity_percent = wanted;
                slot.copy.has_served &= wanted > 0;
                slot.copy.fit &= wanted > 0;
                slot.copy.drain_started = None;
            } else if has_traffic || !(shrinks || slot.copy.vacating) {
                slot.copy.drain_started = None;
            }
        }
    }
}
