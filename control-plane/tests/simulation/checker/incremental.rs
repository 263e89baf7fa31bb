//! The rules for a copy that takes its revision in steps.

use rayfleet_planner::{Incremental, PlannedCopy};
use rayfleet_proto::Split;

use super::plans::PlanCheck;

impl PlanCheck<'_> {
    pub(super) fn check_incremental(&self, member: &str, copy: &PlannedCopy) {
        let before = self.before.copies.get(member);
        let earlier = before.and_then(|before| before.incremental.as_deref());
        let is_same_revision = before.is_some_and(|before| before.revision == copy.revision);
        if earlier.is_some_and(|it| !it.split.may_switch) && !is_same_revision && !self.is_catching_up(member) {
            let entry = &self.world.gateway.entries[self.index];
            let limit = self.record.spec.traffic.drain.duration();
            let requests = entry.new_cluster_requests.get(member);
            let is_drained =
                requests.is_none_or(|(last, end)| *end <= self.world.now || *last + limit <= self.world.now);
            self.require(is_drained, "a new RayCluster is drained before it is given up");
        }
        let Some(update) = copy.incremental.as_deref() else {
            return;
        };
        let (split, rollout) = (update.split, &self.record.spec.rollout);
        self.require(
            split.old_percent + split.new_percent <= 100 + rollout.max_surge_percent,
            "an update keeps within its surge",
        );
        self.require(update.traffic_percent <= split.new_percent, "traffic follows capacity");
        let is_rolled_back = rollout.auto_rollback
            && copy.revision == self.record.revision
            && self.after.revisions.failures.contains_key(&copy.revision);
        self.require(
            !is_rolled_back || update.traffic_percent == 0 || split.may_switch,
            "traffic leaves a failed RayCluster at once",
        );
        if let Some(earlier) = earlier.filter(|_| is_same_revision) {
            self.check_step(member, earlier, update);
        }
    }

    fn check_step(&self, member: &str, before: &Incremental, after: &Incremental) {
        let reached = self.report(member).and_then(|report| report.split.as_ref()?.split);
        let is_reached = reached.is_some_and(
            |Split {
                 old_percent,
                 new_percent,
                 ..
             }| { (old_percent, new_percent) == (before.split.old_percent, before.split.new_percent) },
        );
        self.require(
            is_reached
                || (after.traffic_percent <= before.traffic_percent
                    && after.split.new_percent <= before.split.new_percent),
            "a new RayCluster gets more only once the step before has been reached",
        );
        self.require(
            after.split.old_percent >= before.split.old_percent
                || after.split.old_percent + before.traffic_percent >= 100,
            "the old RayCluster shrinks only after its traffic has",
        );
        self.require(
            after.split == before.split || !self.world.store.is_frozen,
            "a freeze stops the steps",
        );
    }
}
