//! What ends a drill before its time.

use std::time::Duration;

use crate::{
    Eviction, Failover, FaultKind, Verdict,
    decision::Decisions,
    reasons::{DrillEnd, FailoverStep},
    rollout::evidence,
    view::{CopyView, View},
};

/// A stand-in that stays full for this long has left requests to the copy that is meant to be lost.
const FULL_FOR: Duration = Duration::from_secs(5);

/// `None` if the drill may go on.
pub(super) fn find<'a>(view: &View<'a>, drill: &Failover, decisions: &mut Decisions<'a>) -> Option<DrillEnd> {
    if let Some(end) = interruption(view, drill) {
        return Some(end);
    }
    for member in &drill.stand_ins {
        let end = match view.copy_in(member) {
            Some(copy) => of_stand_in(view, drill, copy, decisions),
            None => Some(DrillEnd::CopyDisturbed { member: member.clone() }),
        };
        if end.is_some() {
            return end;
        }
    }
    // A service that fails requests anyway is judged only by the stand-ins' rate of errors.
    let failed = view.observed.requests_in_drill.failed;
    (failed > 0 && view.observed.baseline.errors == 0).then_some(match drill.step {
        FailoverStep::Start => DrillEnd::RequestsFailedBefore,
        _ => DrillEnd::RequestsFailed { failed },
    })
}

/// A drill gives way to anything that really happens.
fn interruption(view: &View<'_>, drill: &Failover) -> Option<DrillEnd> {
    let can_take_back =
        |copy: &CopyView<'_>| copy.holds_active_role() && copy.verdict == Verdict::Serving && !copy.is_disrupted();
    if view.desired.deleting || view.target_revision() != drill.revision {
        Some(DrillEnd::ServiceChanged)
    } else if view.fleet.is_frozen {
        Some(DrillEnd::Frozen)
    } else if super::has_restarted(view) {
        Some(DrillEnd::ControlPlaneRestarted)
    } else if !view.copy_in(&drill.lost).is_some_and(can_take_back) {
        Some(DrillEnd::CopyDisturbed {
            member: drill.lost.clone(),
        })
    } else {
        let is_bystander = |copy: &&CopyView<'_>| *copy.member != drill.lost && !drill.stand_ins.contains(copy.member);
        let other = view.copies.iter().filter(is_bystander).find(|copy| copy.weight > 0)?;
        Some(DrillEnd::TrafficWentElsewhere {
            member: other.member.clone(),
        })
    }
}

fn of_stand_in<'a>(
    view: &View<'a>,
    drill: &Failover,
    copy: &CopyView<'a>,
    decisions: &mut Decisions<'a>,
) -> Option<DrillEnd> {
    let member = copy.member.clone();
    let fault = copy.fault().map(|fault| fault.message.clone());
    let is_given_up = matches!(
        copy.eviction(),
        Some(Eviction::Unschedulable | Eviction::ApplicationFailing)
    );
    if is_given_up || (copy.is_live() && !copy.is_disrupted() && is_broken(view, drill, copy, decisions)) {
        return Some(DrillEnd::StandInFailed { member, fault });
    }
    if !copy.is_live() || !copy.in_service() || copy.is_disrupted() {
        return Some(DrillEnd::CopyDisturbed { member });
    }
    if let Some(symptom) = evidence::first_harm(view, copy) {
        return Some(DrillEnd::Responses { member, symptom });
    }
    let full = copy
        .observed
        .saturation
        .full
        .filter(|_| drill.step == FailoverStep::Hold);
    let stays_full = full.is_some_and(|(first, last)| first.max(drill.since()) + FULL_FOR <= last);
    stays_full.then_some(DrillEnd::StandInFull { member })
}

/// A copy that is still starting harms nobody, so it has as long as it would have in a real failover. A standby that
/// fails is scaled down again, which would hide its fault.
fn is_broken<'a>(view: &View<'a>, drill: &Failover, copy: &CopyView<'a>, decisions: &mut Decisions<'a>) -> bool {
    let spec = view.desired.spec;
    let kind = copy.fault().map(|fault| fault.kind);
    if drill.step != FailoverStep::Start {
        return copy.verdict != Verdict::Serving || kind.is_some();
    }
    let unhealthy_since = copy
        .health
        .unhealthy_since
        .filter(|_| kind != Some(FaultKind::Unschedulable));
    let is_starting = !super::drill::is_ready(view, copy);
    let is_failing = copy.verdict == Verdict::Failing && kind.is_some_and(|kind| kind != FaultKind::Unschedulable);
    is_failing
        || kind == Some(FaultKind::Rejected)
        || unhealthy_since
            .is_some_and(|since| decisions.wait_until(since + spec.failover.app_after.duration(), view.now))
        || (is_starting && decisions.wait_until(drill.began + spec.health.startup_deadline.duration(), view.now))
}
