//! What losing members would do to a service. The condition `Protected` and `what-if` both get their answer here.

use std::cmp::Reverse;

use rayfleet_resources::names::MemberName;

use super::recovery;
use crate::{
    Condition, Impact, Refusal, Verdict,
    placement::{
        candidates::{self, WithoutRoom},
        dependencies, waiting,
    },
    reasons::{Outage, Protection, Survival, Weakness},
    view::{CopyView, View},
};

/// The worst that the loss of any one member would do.
pub(super) fn protected(view: &View<'_>) -> Condition {
    let members = view
        .copies
        .iter()
        .map(|copy| copy.member)
        .chain(&view.fleet.gateways_in);
    let impacts = members.map(|lost| (lost, impact(view, |member| member == lost)));
    let Some((lost, worst)) =
        impacts.max_by_key(|(_, impact)| (severity(impact), Reverse(impact.recovery().immediate_percent)))
    else {
        return Condition::Protected(Protection::NoCopyServing);
    };
    let lost = lost.clone();
    let protection = match worst {
        Impact::Down(outage) => return Condition::Unprotected { lost, outage },
        Impact::Survives(Survival::Restarted { member, recovery }) => Protection::ColdFailover {
            recovery,
            lost,
            destination: member,
        },
        Impact::Survives(Survival::Woken { standby, recovery }) => Protection::WarmStandby {
            lost,
            standby,
            recovery,
        },
        Impact::Survives(Survival::TakenOver { by, recovery }) => Protection::SecondCopyServing {
            lost,
            survivor: by,
            recovery,
        },
        Impact::Survives(Survival::Unaffected) => Protection::NoCopyServing,
    };
    Condition::Protected(protection)
}

fn severity(impact: &Impact) -> u8 {
    match impact {
        Impact::Survives(Survival::Unaffected) => 0,
        Impact::Survives(Survival::TakenOver { .. }) => 1,
        Impact::Survives(Survival::Woken { .. }) => 2,
        Impact::Survives(Survival::Restarted { .. }) => 3,
        Impact::Down(_) => 4,
    }
}

pub(crate) fn impact(view: &View<'_>, is_lost: impl Fn(&MemberName) -> bool) -> Impact {
    let has_traffic = |copy: &CopyView<'_>| copy.weight > 0 && copy.health.can_serve;
    if !view.any(has_traffic) {
        return Weakness::NoCopyServing.into();
    }
    if let Some(host) = view.fleet.gateways_in.as_ref().filter(|host| is_lost(host)) {
        return Weakness::GatewaysInOneMember { host: host.clone() }.into();
    }
    let Some(lost) = view
        .copies
        .iter()
        .find(|copy| has_traffic(copy) && is_lost(copy.member))
    else {
        return Impact::Survives(Survival::Unaffected);
    };
    // A later revision's rollout has put the copies to a test of its own.
    if let Some(drill) = &view.failovers.failed_drill
        && view.revisions.good == Some(drill.revision)
    {
        let cause = drill.message.clone();
        return Weakness::DrillFailed { cause }.into();
    }
    if let Some(refusal) = view.observed.growth_refusals.get(lost.member) {
        return Impact::Down(Outage::SurvivorBlocked(refusal.clone()));
    }

    let needed = view.ranked(|copy| copy.overflow.filter(|it| it.calm_since.is_none()).map(|it| it.rank));
    if !needed.is_empty() {
        let members = needed.iter().map(|copy| copy.member.clone()).collect();
        return Weakness::UsedByOverflow { members }.into();
    }

    let survivors = view.ranked(|copy| {
        let can_take_over = copy.verdict.answers() || (copy.verdict == Verdict::Idle && copy.is_counted());
        let must_be_woken = !copy.verdict.answers();
        let stays = copy.is_eligible && !copy.is_draining() && !is_lost(copy.member);
        (can_take_over && stays && !copy.runs_failed_revision).then_some(must_be_woken)
    });
    let lost_control_plane = view.fleet.control_plane_in.as_ref().filter(|host| is_lost(host));
    let serving: Vec<_> = survivors
        .iter()
        .copied()
        .filter(|copy| copy.verdict.answers())
        .collect();
    let takeovers = survivors
        .into_iter()
        .map(|survivor| takeover(view, survivor, &serving, lost_control_plane));
    let best = takeovers.min_by_key(|impact| !impact.survives());
    best.unwrap_or_else(|| without_survivor(view, lost_control_plane))
}

/// What would happen if `survivor` had to bear the traffic, with the other survivors that are `serving`.
fn takeover(
    view: &View<'_>,
    survivor: &CopyView<'_>,
    serving: &[&CopyView<'_>],
    lost_control_plane: Option<&MemberName>,
) -> Impact {
    let member = survivor.member.clone();
    if let Some(outage) = obstacle_to_takeover(view, survivor) {
        Impact::Down(outage)
    } else if survivor.verdict.answers() {
        Impact::Survives(Survival::TakenOver {
            by: member,
            recovery: recovery::by_serving(view, serving),
        })
    } else if let (Some(host), None) = (lost_control_plane, survivor.warm_standby()) {
        Weakness::ControlPlaneInMember {
            host: host.clone(),
            standby: Some(member),
        }
        .into()
    } else {
        Impact::Survives(Survival::Woken {
            standby: member,
            recovery: recovery::after(view.startup.replica),
        })
    }
}

fn obstacle_to_takeover(view: &View<'_>, survivor: &CopyView<'_>) -> Option<Outage> {
    let member = survivor.member;
    let requirements = view.requirements(member, survivor.revision).ok()?;
    if let Some(obstacle) = dependencies::obstacle(view, member, &requirements)
        && !obstacle.is_transient()
    {
        return Some(Outage::SurvivorBlocked(Refusal::by(member, obstacle)));
    }
    if survivor.capacity_percent < 100 && !survivor.is_live() {
        return Some(Outage::Weakness(Weakness::SurvivorSilent { member: member.clone() }));
    }
    let report = survivor.report()?;
    if let Some(fault) = report.fault.as_ref().filter(|_| report.is_refused) {
        return Some(Outage::Weakness(Weakness::CopyDiffers {
            member: member.clone(),
            cause: fault.message.clone(),
        }));
    }
    let ignored = report.ignored.clone()?;
    Some(Outage::Weakness(Weakness::IgnoredByKubeRay {
        member: member.clone(),
        ignored,
    }))
}

fn without_survivor(view: &View<'_>, lost_control_plane: Option<&MemberName>) -> Impact {
    if view.desired.spec.placement.wanted_copies() > 1 {
        return match why_a_copy_is_missing(view) {
            Some(refusal) => Impact::Down(Outage::SecondCopyUnplaced(refusal)),
            None => Weakness::NoSecondCopyReady { has_one_copy: false }.into(),
        };
    }
    if let Some(host) = lost_control_plane {
        return Weakness::ControlPlaneInMember {
            host: host.clone(),
            standby: None,
        }
        .into();
    }
    match &view.observed.simulated_replacement {
        Some(Ok(member)) => Impact::Survives(Survival::Restarted {
            member: member.clone(),
            recovery: recovery::after(view.startup.copy),
        }),
        Some(Err(refusal)) => Impact::Down(Outage::NoReplacement(refusal.clone())),
        None => Weakness::NoSecondCopyReady { has_one_copy: true }.into(),
    }
}

/// A failure simulation's view has not been through placement, so it has no `unplaced`.
fn why_a_copy_is_missing(view: &View<'_>) -> Option<Refusal> {
    match &view.unplaced {
        Some(refusal) => Some(refusal.clone()),
        None if view.lacks_copies() => candidates::replacement(view, WithoutRoom::Refuse).err(),
        None => view.copies.iter().find_map(|copy| waiting::refusal(view, copy)),
    }
}
