//! An operator's commands. Each changes the plan once, and planning then carries that out as safely as ever.

use rayfleet_resources::names::MemberName;

pub use crate::reasons::CommandRefusal;
use crate::{
    CopyReason, Desired, DrillOrder, Eviction, Fleet, Observed, Plan, Time, Verdict,
    decision::{CopyChange, Decisions},
    failover::{drill, start},
    placement::candidates::{self, WithoutRoom},
    reasons::CommandObstacle,
    steps,
    view::{CopyView, View},
};

#[derive(Clone, Debug)]
pub enum Command {
    /// From an active copy to a standby, or to a new copy if there is none. `None` leaves the choice to the planner.
    FailOver {
        from: Option<MemberName>,
        to: Option<MemberName>,
    },
    /// To a member that comes before an active copy's in `prefer`.
    FailBack,
    /// `from` is the member to treat as lost.
    StartDrill {
        from: Option<MemberName>,
        order: DrillOrder,
    },
    StopDrill,
}

/// The plan after the command.
pub fn execute(
    command: &Command,
    desired: Desired<'_>,
    plan: &Plan,
    fleet: &Fleet,
    observed: &Observed,
    now: Time,
) -> Result<Plan, CommandRefusal> {
    if desired.deleting {
        return Err(CommandObstacle::Deleting.into());
    }
    let mut draft = steps::assess(desired, plan, fleet, observed, now);
    let decisions = match command {
        Command::FailOver { from, to } => fail_over(draft.view(), from.as_ref(), to.as_ref())?,
        Command::FailBack => fail_back(draft.view())?,
        Command::StartDrill { from, order } => start::start(draft.view(), from.as_ref(), order.clone())?,
        Command::StopDrill => drill::stop(draft.view())?,
    };
    draft.apply(decisions);
    Ok(draft.into_plan())
}

fn fail_over<'a>(
    view: &View<'a>,
    from: Option<&MemberName>,
    to: Option<&MemberName>,
) -> Result<Decisions<'a>, CommandRefusal> {
    let actives = view.preferred_first(|copy| copy.holds_active_role() && from.is_none_or(|from| from == copy.member));
    let active = match actives[..] {
        [only] => only,
        [] => return Err(CommandObstacle::NotActive.into()),
        _ => return Err(CommandObstacle::SeveralActive.into()),
    };
    if let Some(standby) = ready_standbys(view).find(|copy| to.is_none_or(|to| to == copy.member)) {
        return Ok(swap(active, standby, CopyReason::ManualFailover));
    }
    if let Some(member) = to {
        return Err(CommandObstacle::NoReadyStandby { member: member.clone() }.into());
    }
    candidates::replacement(view, WithoutRoom::Preempt).map_err(CommandRefusal::Placement)?;
    Ok(evict(active, Eviction::ManualFailover))
}

fn fail_back<'a>(view: &View<'a>) -> Result<Decisions<'a>, CommandObstacle> {
    let active = view.least_preferred_active().ok_or(CommandObstacle::NothingPreferred)?;
    let preferred = ready_standbys(view).filter(|copy| copy.preference < active.preference);
    if let Some(standby) = preferred.min_by_key(|copy| copy.preference) {
        return Ok(swap(active, standby, CopyReason::FailedBack));
    }
    // A standby would take the role, and the preferred member only the standby's place.
    let has_standbys = view.desired.spec.placement.standby.count > 0;
    match candidates::replacement(view, WithoutRoom::Preempt) {
        Ok(new) if !has_standbys && view.preference(new.member) < active.preference => {
            Ok(evict(active, Eviction::FailedBack))
        }
        _ => Err(CommandObstacle::NothingPreferred),
    }
}

/// Best first.
fn ready_standbys<'v, 'a>(view: &'v View<'a>) -> impl Iterator<Item = &'v CopyView<'a>> {
    let standbys = view.ranked(CopyView::takeover_readiness).into_iter();
    standbys.filter(|copy| matches!(copy.verdict, Verdict::Serving | Verdict::Idle))
}

fn swap<'a>(active: &CopyView<'a>, standby: &CopyView<'a>, reason: CopyReason) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    decisions.change(standby, CopyChange::Promote(reason));
    decisions.change(standby, CopyChange::EndBackoff);
    decisions.change(active, CopyChange::MakeStandby(reason));
    decisions
}

fn evict<'a>(active: &CopyView<'a>, cause: Eviction) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    decisions.change(active, CopyChange::Evict(cause));
    decisions
}
