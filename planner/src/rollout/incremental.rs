//! Moves a copy's capacity and traffic from its old RayCluster to a new one in steps, or back again.
//!
//! In either direction a RayCluster grows first, then gets traffic, and only then does the other one shrink.

use rayfleet_resources::fleet::Strategy;

use super::{
    evidence::{self, Judgement},
    updates,
};
use crate::{
    Incremental, NewCluster, Verdict,
    decision::{CopyChange, Decision, Decisions},
    traffic::canary::CANARY_PERCENT,
    view::{CopyView, View},
};

/// `None` unless the rollout is incremental. A RayService spec may ask for that in KubeRay's words.
fn surge(view: &View<'_>, copy: &CopyView<'_>) -> Option<u32> {
    let rollout = &view.desired.spec.rollout;
    let requirements = view.requirements(copy.member, view.target_revision()).ok()?;
    match rollout.strategy {
        _ if !requirements.can_rebuild => None,
        Strategy::Incremental => Some(rollout.max_surge_percent),
        Strategy::MemberByMember => requirements.max_surge_percent,
        Strategy::Relocate | Strategy::AllAtOnce => None,
    }
}

/// `None` if the copy is to take its next revision in one step, as one does that has nothing to keep serving.
pub(super) fn surge_for_start(view: &View<'_>, copy: &CopyView<'_>) -> Option<u32> {
    let is_able = copy.verdict.is_ready() && copy.live_report().is_some_and(|report| report.can_split);
    if is_able { surge(view, copy) } else { None }
}

pub fn take_steps<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        if let Some(update) = &copy.incremental {
            take_step(view, copy, update, &mut decisions);
        }
    }
    decisions
}

fn take_step<'a>(view: &View<'a>, copy: &CopyView<'a>, update: &Incremental, decisions: &mut Decisions<'a>) {
    let may_step = updates::may_update(view) && copy.is_live() && view.is_in_rollout(copy);
    let goes_forward = goes_forward(view, copy, update);
    // A copy also settles when it turns out to need no second RayCluster.
    let has_settled = copy.is_live() && copy.report_at_capacity().is_some_and(|report| report.settled);
    if has_settled || (update.split.may_switch && !goes_forward && may_step) {
        decisions.change(copy, CopyChange::SetIncremental(None));
        if has_settled && update.split.may_switch && !has_failed(view, copy) {
            decisions.change(copy, CopyChange::StartBake);
            decisions.change(copy, CopyChange::Prove);
        }
        return;
    }
    if update.split.may_switch {
        return;
    }

    let mut step = Step {
        view,
        copy,
        next: update.clone(),
        is_reached: false,
        decisions,
    };
    step.take_in_report();
    if view.awaits_rollback(copy) {
        step.next.traffic_percent = 0;
    }
    if !goes_forward || (!step.is_reached && !copy.verdict.is_inconclusive()) {
        step.decisions.change(copy, CopyChange::ResetBake);
    }
    match (may_step, goes_forward) {
        (true, true) => step.forward(),
        (true, false) => step.back(),
        (false, _) => step.save(),
    }
}

fn has_failed(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    view.revisions.failures.contains_key(&copy.revision)
}

/// An update that is no longer wanted goes on only if the old RayCluster is no place to go back to.
fn goes_forward(view: &View<'_>, copy: &CopyView<'_>, update: &Incremental) -> bool {
    let is_old_bad = view.revisions.failures.contains_key(&update.old.revision) || copy.verdict == Verdict::Failing;
    copy.revision == view.target_revision() || (is_old_bad && !has_failed(view, copy) && copy.fault().is_none())
}

/// One copy's next step, while it is being worked out.
struct Step<'s, 'a> {
    view: &'s View<'a>,
    copy: &'s CopyView<'a>,
    next: Incremental,
    /// Both RayClusters have the sizes of the step before.
    is_reached: bool,
    decisions: &'s mut Decisions<'a>,
}

impl Step<'_, '_> {
    fn take_in_report(&mut self) {
        let report = self.copy.report_at_capacity().filter(|_| self.copy.is_live());
        let reached = report.and_then(|report| report.split.as_ref());
        if let Some(reached) = reached.filter(|reached| reached.split == self.next.split) {
            self.next.new_cluster = Some(NewCluster::clone(&reached.new_cluster));
            self.is_reached = true;
        }
    }

    fn save(self) {
        if self.copy.incremental.as_deref() != Some(&self.next) {
            let change = CopyChange::SetIncremental(Some(self.next.into()));
            self.decisions.change(self.copy, change);
        }
    }

    /// Whether every gateway routes by the step as it stands.
    fn gateways_know(&self) -> bool {
        let before = self.copy.before.and_then(|before| before.incremental.as_deref());
        self.view.observed.route_acknowledged && before == Some(&self.next)
    }

    /// The most that one RayCluster may have beside another of this size.
    fn room_beside(&self, percent: u32) -> u32 {
        let surge = surge(self.view, self.copy).unwrap_or(self.view.desired.spec.rollout.max_surge_percent);
        (100 + surge).saturating_sub(percent).min(100)
    }

    fn forward(mut self) {
        self.next.drain_started = None;
        if self.is_reached && self.gateways_know() {
            self.advance();
        }
        self.save();
    }

    fn advance(&mut self) {
        let (view, copy) = (self.view, self.copy);
        let room = self.room_beside(self.next.split.old_percent);
        let size = self.next.split.new_percent;
        let is_canary = view.is_untried(copy) && view.revisions.proof_of(copy.revision).is_none();
        let traffic = if is_canary { size.min(CANARY_PERCENT) } else { size };
        if size < room {
            self.next.split.new_percent = room;
            self.decisions.change(copy, CopyChange::ResetBake);
        } else if copy.observed.new_cluster.is_missed {
            self.decisions.change(copy, CopyChange::ResetBake);
        } else if self.next.traffic_percent < traffic || copy.baking_since().is_none() {
            self.next.traffic_percent = traffic.max(self.next.traffic_percent);
            self.decisions.change(copy, CopyChange::StartBake);
        } else if self.has_baked() && self.next.traffic_percent >= size {
            if size < 100 {
                self.next.split.old_percent = 100 - size;
                self.decisions.change(copy, CopyChange::ResetBake);
            } else {
                self.next.split.may_switch = true;
            }
        }
    }

    fn has_baked(&mut self) -> bool {
        let (view, copy) = (self.view, self.copy);
        if !view.is_untried(copy) {
            return true;
        }
        let Judgement::Passed(proof) = evidence::judge(view, copy, copy.baking_since(), self.decisions) else {
            return false;
        };
        // A rising count of answers would otherwise be written again at each plan.
        if !evidence::has_enough(view) {
            self.decisions.push(Decision::AddProof(copy.revision, proof));
        }
        true
    }

    /// Traffic leaves a new RayCluster that has failed at once, and any other as the old one grows.
    fn back(mut self) {
        let split = self.next.split;
        if has_failed(self.view, self.copy) || self.copy.fault().is_some() {
            self.next.traffic_percent = 0;
        } else if self.is_reached {
            self.next.traffic_percent = self.next.traffic_percent.min(100u32.saturating_sub(split.old_percent));
        }
        let traffic = self.next.traffic_percent;
        if traffic == 0 {
            self.next.split.old_percent = self.room_beside(split.new_percent).max(split.old_percent);
            return self.give_up();
        }
        if traffic < split.new_percent {
            if self.gateways_know() {
                self.next.split.new_percent = traffic;
            }
        } else if self.is_reached {
            self.next.split.old_percent = self.room_beside(split.new_percent).max(split.old_percent);
        }
        self.save();
    }

    /// Ends the update once the new RayCluster's requests have ended, or have had their time.
    fn give_up(mut self) {
        let (view, copy) = (self.view, self.copy);
        let mut is_drained = self.next.new_cluster.is_none();
        if self.gateways_know() {
            let started = *self.next.drain_started.get_or_insert(view.now);
            let deadline = started + view.desired.spec.traffic.drain.duration();
            is_drained |= !copy.observed.has_requests || self.decisions.wait_until(deadline, view.now);
        }
        if is_drained {
            self.decisions.push(updates::start_over(view, copy, self.next.old));
        } else {
            self.save();
        }
    }
}
