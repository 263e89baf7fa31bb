//! Which copies get traffic, and how much of it.

use crate::{
    Role, Verdict,
    pass::{Pass, Slot},
};

/// Weights that follow replicas change only by more than this, since every change is a write to the store.
const WEIGHT_TOLERANCE: u32 = 10;

impl Pass<'_> {
    fn can_carry(&self, slot: &Slot<'_>) -> bool {
        let is_known = slot.copy.weight > 0 || !slot.verdict.is_inconclusive() || self.is_source(slot);
        slot.copy.fit && is_known && slot.copy.role != Role::Draining
    }

    /// It can serve, but its traffic should be elsewhere if there is anywhere.
    pub fn is_sidelined(&self, slot: &Slot<'_>) -> bool {
        slot.copy.vacating || slot.copy.rests_until.is_some() || self.is_rolled_back(slot)
    }

    pub fn is_rolled_back(&self, slot: &Slot<'_>) -> bool {
        slot.copy.revision == self.desired.revision && self.target_revision() != slot.copy.revision
    }

    pub fn share_traffic(&mut self) {
        let carriers = self.carriers();
        let weights = self.weights(&carriers);
        self.slots.iter_mut().for_each(|slot| slot.copy.weight = 0);
        for (index, weight) in carriers.into_iter().zip(weights) {
            self.slots[index].copy.weight = weight;
        }
        self.shift_traffic();
        self.slots.iter_mut().filter(|slot| slot.copy.weight > 0).for_each(|slot| slot.copy.drain_started = None);
    }

    fn carriers(&self) -> Vec<usize> {
        let rank = |slot: &Slot<'_>| {
            let has_traffic = slot.copy.weight > 0 || slot.copy.relocation.is_none() && self.is_source(slot);
            // Traffic that is being served moves only to a copy that has finished growing.
            let is_growing = !has_traffic && (!slot.is_settled() || slot.copy.capacity_percent < self.active_share());
            (is_growing, slot.copy.role, !slot.counts(), !has_traffic)
        };
        let is_first_choice = |slot: &Slot<'_>| !self.is_sidelined(slot) && slot.copy.relocation.is_none();
        let mut carriers = self.ranked(|slot| (self.can_carry(slot) && is_first_choice(slot)).then(|| rank(slot)));
        carriers.truncate(self.wanted_actives());

        // A copy gives up its traffic for an update only to others that are ready for all of it.
        let is_ready = |index: &usize| {
            let slot = &self.slots[*index];
            slot.copy.weight > 0 && slot.copy.capacity_percent == 100
                || slot.is_settled() && slot.copy.capacity_percent >= self.active_share()
        };
        if carriers.is_empty() || !carriers.iter().all(is_ready) {
            let leaving = self.ranked(|slot| {
                (self.can_carry(slot) && self.is_sidelined(slot) && slot.copy.weight > 0).then(|| rank(slot))
            });
            if !leaving.is_empty() {
                carriers.retain(|index| self.slots[*index].copy.weight > 0);
                carriers.extend(leaving);
            }
        }
        if carriers.is_empty() {
            carriers = self.ranked(|slot| self.can_carry(slot).then(|| rank(slot)));
        }
        if carriers.is_empty() {
            // With nowhere to go, traffic stays on a failing copy: part of it may still work.
            let may_work = |slot: &Slot<'_>| {
                slot.verdict == Verdict::Failing || (slot.verdict.is_inconclusive() && !slot.copy.given_up)
            };
            carriers = self.ranked(|slot| (slot.copy.weight > 0 && may_work(slot)).then_some(()));
        }
        carriers.truncate(self.wanted_actives());
        let is_wanted = |index: &usize| self.desired.spec.placement.weights.get(self.slots[*index].member) != Some(&0);
        if carriers.iter().any(is_wanted) {
            carriers.retain(is_wanted);
        }
        carriers.sort_by_key(|index| (self.slots[*index].preference, self.slots[*index].member));
        carriers
    }

    /// A relocation is taking its traffic, perhaps all of it.
    fn is_source(&self, slot: &Slot<'_>) -> bool {
        let takes_from_it = |other: &Slot<'_>| other.copy.relocation.as_ref().is_some_and(|it| it.from == slot.member);
        self.count(|other| other.copy.weight > 0 && takes_from_it(other)) > 0
    }

    /// In percent. One about which nothing is known, or said, gets the average.
    fn weights(&self, carriers: &[usize]) -> Vec<u32> {
        let (slots, explicit) =
            (carriers.iter().map(|index| &self.slots[*index]), &self.desired.spec.placement.weights);
        let follows_replicas = slots.clone().all(|slot| !explicit.contains_key(slot.member));
        let score = |slot: &Slot<'_>| match follows_replicas {
            true => slot.seen.report.as_ref().filter(|_| slot.is_live).map(|report| report.ready_replicas.max(1)),
            false => explicit.get(slot.member).copied(),
        };
        let scores: Vec<_> = slots.clone().map(|slot| score(slot).map(|score| u64::from(score.max(1)))).collect();
        let known = scores.iter().flatten();
        let average = known.clone().sum::<u64>().checked_div(known.count() as u64).unwrap_or(1);
        let weights = percentages(&scores.iter().map(|score| score.unwrap_or(average)).collect::<Vec<_>>());

        let before: Vec<_> = slots.map(|slot| slot.copy.weight).collect();
        let is_close = before.iter().zip(&weights).all(|(old, new)| old.abs_diff(*new) <= WEIGHT_TOLERANCE);
        let are_the_same_copies = !before.contains(&0) && before.iter().sum::<u32>() == 100;
        if follows_replicas && are_the_same_copies && (is_close || scores.contains(&None)) { before } else { weights }
    }
}

/// Each is at least 1, and for up to a hundred they add up to 100.
fn percentages(scores: &[u64]) -> Vec<u32> {
    let total = scores.iter().sum::<u64>().max(1);
    let mut weights: Vec<u32> =
        scores.iter().map(|score| u32::try_from(score * 100 / total).unwrap_or(100).max(1)).collect();
    let missing = 100usize.saturating_sub(weights.iter().sum::<u32>() as usize);
    weights.iter_mut().take(missing).for_each(|weight| *weight += 1);
    while weights.iter().sum::<u32>() > 100
        && let Some(largest) = weights.iter_mut().max().filter(|largest| **largest > 1)
    {
        *largest -= 1;
    }
    weights
}
