//! The rules for drills.

use rayfleet_planner::reasons::FailoverResult;

use super::plans::PlanCheck;

impl PlanCheck<'_> {
    pub(super) fn check_drill(&self) {
        if let Some(drill) = self.after.failovers.running_drill() {
            let lost = self.after.copies.get(&drill.lost);
            self.require(
                lost.is_some_and(|lost| lost.capacity_percent > 0 && lost.route().is_some()),
                "a drill keeps the copy that it treats as lost ready for its traffic",
            );
            self.require(
                !self.world.store.is_frozen || self.before == self.after,
                "a freeze ends a drill",
            );
        }
        let Some(before) = self.before.failovers.running_drill() else {
            return;
        };
        if self
            .after
            .failovers
            .drill
            .as_ref()
            .is_some_and(|it| it.result == FailoverResult::Passed)
        {
            let has_taken_over = |member: &str| {
                self.before.copies[member].weight > 0 && self.report(member).is_some_and(|report| report.serving)
            };
            self.require(
                self.before.copies[&before.lost].weight == 0 && before.stand_ins.iter().all(|it| has_taken_over(it)),
                "a drill passes only while its stand-ins bear all the traffic",
            );
        }
    }
}
