//! Whether the newest revision is good or bad.

use std::time::Duration;

use rayfleet_resources::fleet::Period;

use crate::{
    Failure, Fault, Role, Tally, Verdict,
    pass::{Pass, Slot},
};

/// Fewer errors than this are never a trend.
const ERRORS_NEEDED: u64 = 10;
/// Errors count against a revision at this many points above twice the last good one's rate.
const ERROR_MARGIN_PERCENT: u64 = 5;

impl Slot<'_> {
    /// Ray runs its revision with replicas. One that no probe can reach still shows that the revision works.
    pub fn shows_revision_works(&self) -> bool {
        self.is_settled() && matches!(self.verdict, Verdict::Serving | Verdict::Unreachable)
    }
}

impl Pass<'_> {
    /// The newest revision has failed, and the spec has not changed since.
    pub fn has_failed(&self) -> bool {
        self.revisions.failure(self.desired).is_some()
    }

    /// The one that every copy should come to run.
    pub fn target_revision(&self) -> u32 {
        let rolls_back = self.has_failed() && self.desired.spec.rollout.auto_rollback;
        self.revisions.good.filter(|_| rolls_back).unwrap_or(self.desired.revision)
    }

    /// The one that a failover can rely on.
    pub fn safe_revision(&self) -> u32 {
        self.revisions.good.unwrap_or(self.desired.revision)
    }

    /// The newest revision is taking the place of a good one, and has neither passed nor failed.
    pub fn has_trial(&self) -> bool {
        self.safe_revision() != self.desired.revision && !self.has_failed()
    }

    pub fn is_tried_on(&self, slot: &Slot<'_>) -> bool {
        self.has_trial() && slot.copy.revision == self.desired.revision && slot.copy.role != Role::Draining
    }

    pub fn bake_time(&self) -> Duration {
        if self.has_trial() { self.desired.spec.rollout.bake.duration() } else { Duration::ZERO }
    }

    pub fn judge_revision(&mut self) {
        if self.revisions.good.is_none() {
            let working = self.slots.iter().filter(|slot| slot.shows_revision_works());
            self.revisions.good = working.map(|slot| slot.copy.revision).max();
            // They were placed with the newest only because none was good yet.
            for slot in
                self.slots.iter_mut().filter(|slot| self.revisions.good.is_some_and(|good| slot.copy.revision > good))
            {
                slot.copy.proven = false;
            }
        }
        let usual = self.revisions.usual_error_percent.unwrap_or(self.observed.baseline.error_percent());
        self.revisions.usual_error_percent = self.has_trial().then_some(usual);
        if let Some(cause) = (0..self.slots.len()).find_map(|index| self.cause_of_failure(index)) {
            self.revisions.note_failure(self.desired.revision, Failure { generation: self.desired.generation, cause });
        }
        (0..self.slots.len()).for_each(|index| self.bake(index));

        let is_behind = |slot: &Slot<'_>| {
            slot.copy.relocation.is_some()
                || (self.takes_part(slot) && slot.is_live && !(self.is_tried_on(slot) && slot.copy.proven))
        };
        let has_all_spoken = self.count(|slot| slot.verdict == Verdict::Unknown && !slot.copy.given_up) == 0;
        let has_passed = self.count(|slot| self.is_tried_on(slot) && slot.copy.proven) > 0;
        if has_passed && has_all_spoken && self.count(is_behind) == 0 {
            self.revisions.good = Some(self.desired.revision);
            self.revisions.failures.remove(&self.desired.revision);
        }
    }

    /// Another copy shows that the revision can work, so this one's trouble is its member's.
    pub fn is_vouched_for(&self, slot: &Slot<'_>) -> bool {
        let vouches = |other: &Slot<'_>| {
            other.member != slot.member
                && other.copy.proven
                && other.shows_revision_works()
                && other.copy.revision == slot.copy.revision
        };
        self.revisions.good == Some(slot.copy.revision) || self.count(vouches) > 0
    }

    fn cause_of_failure(&mut self, index: usize) -> Option<String> {
        let slot = Some(&self.slots[index]).filter(|slot| self.is_tried_on(slot) && slot.is_live)?;
        let (member, Tally { answers, errors }) = (slot.member, slot.seen.tally);
        let before = self.observed.baseline.error_percent().max(self.revisions.usual_error_percent.unwrap_or(0));
        if errors >= ERRORS_NEEDED && slot.seen.tally.error_percent() > 2 * before + ERROR_MARGIN_PERCENT {
            return Some(format!("in {member}, {errors} of {answers} answers were errors, against {before}% before"));
        }
        let (fault, words) = slot.fault().map_or((None, "it does not answer"), |(fault, words)| (Some(*fault), words));
        let patience = self.desired.spec.failover.app_after;
        match (fault, slot.copy.troubled_since) {
            (Some(Fault::Rejected), _) => Some(format!("in {member}: {words}")),
            (Some(Fault::Unschedulable), _) | (_, None) => None,
            (_, Some(_)) if self.is_vouched_for(slot) => None,
            (_, Some(since)) => (self.timers.has_passed(since + Period::duration(patience)))
                .then(|| format!("in {member}, for {patience}: {words}")),
        }
    }

    /// A copy proves its revision by running it for `bake` without a break, and in a relocation for each step.
    fn bake(&mut self, index: usize) {
        let (slot, bake) = (&self.slots[index], self.bake_time());
        let is_on_trial = self.is_tried_on(slot);
        let may_go_on = !self.fleet.is_frozen && (!self.desired.paused || !is_on_trial);
        let has_steps = |from: &str| self.find(from).is_some_and(|source| self.slots[source].is_active());
        let steps = slot
            .copy
            .relocation
            .as_ref()
            .filter(|it| has_steps(&it.from))
            .map_or(1, |_| self.desired.spec.rollout.steps.len());
        let is_suspect = self.has_failed() && slot.copy.revision == self.desired.revision;
        // Also a copy that is draining, since it may be recalled.
        let is_untried = self.has_trial() && slot.copy.revision == self.desired.revision;
        let slot = &mut self.slots[index];
        if slot.copy.proven || slot.verdict.is_inconclusive() {
            return;
        }
        let is_well = slot.shows_revision_works() || (!is_untried && slot.is_settled() && slot.verdict.is_ready());
        slot.copy.baking_since = (is_well && !is_suspect).then(|| slot.copy.baking_since.unwrap_or(self.timers.now));
        if slot.copy.baking_since.is_some_and(|since| self.timers.has_passed(since + bake)) {
            match &mut slot.copy.relocation {
                Some(_) if !may_go_on => {}
                Some(relocation) if relocation.step + 1 < steps && is_on_trial => {
                    (relocation.step, slot.copy.baking_since) = (relocation.step + 1, Some(self.timers.now));
                }
                _ => (slot.copy.proven, slot.copy.baking_since) = (true, None),
            }
        }
    }
}
