//! Plans services as if some members had died. The condition `Protected` and `what-if` both rest on this.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rayfleet_resources::names::MemberName;

use super::PlanningOrder;
use crate::{
    Desired, Fleet, Impact, Member, Observed, Plan, PlannedCopy, Presence, Probe, Refusal, Time, status, steps,
};

/// Long enough for every timer to have run out.
const SIMULATED_SILENCE: Duration = Duration::from_secs(31 * 24 * 3600);

pub struct FailureSimulation {
    pub impact: Impact,
    /// What the planner would decide.
    pub plan: Plan,
    /// Why a copy would not be replaced.
    pub unplaced: Option<Refusal>,
    /// Where the service's first new copy would go. `None` if it needs none.
    pub replacement: Option<Result<MemberName, Refusal>>,
    /// Why the copy that takes over could not grow to the size of the one that is lost.
    pub growth_refusal: Option<Refusal>,
}

/// Plans `services` as if the `lost` members had died, in their planning order, so that no capacity counts twice.
/// The results are in the order of `services`.
pub fn simulate_failure(
    services: &[(Desired<'_>, &Plan, Observed)],
    fleet: &Fleet,
    lost: &BTreeSet<MemberName>,
    now: Time,
) -> Vec<FailureSimulation> {
    let mut after = Fleet {
        pending: BTreeMap::new(),
        ..fleet.clone()
    };
    for name in lost {
        if let Some(member) = fleet.members.get(name) {
            let presence = Presence::Silent {
                since: now - SIMULATED_SILENCE,
            };
            after.members.insert(
                name.clone(),
                Member {
                    presence,
                    ..member.clone()
                },
            );
        }
    }
    let mut ordered: Vec<_> = services.iter().enumerate().collect();
    ordered.sort_by_key(|(_, (desired, ..))| (PlanningOrder::of(desired.spec), desired.key));

    let mut results = Vec::new();
    for (index, &(desired, before, ref observed)) in ordered {
        let failing = with_failing_probes(observed, before, lost);
        let mut draft = steps::assess(desired, before, &after, &failing, now);
        steps::decide(&mut draft);
        let unplaced = draft.view().unplaced.clone();
        let plan = draft.into_plan();
        after.reserve(desired, before, &plan);
        let growth_refusal = reserve_growth(&mut after, desired, before, &plan, lost).err();
        let replacement = match plan.copies.keys().find(|member| !before.copies.contains_key(*member)) {
            Some(added) => Some(Ok(added.clone())),
            None => unplaced.clone().map(Err),
        };

        let mut informed = observed.clone();
        informed.simulated_replacement = replacement.clone();
        informed.growth_refusals = match &growth_refusal {
            Some(refusal) => lost.iter().map(|member| (member.clone(), refusal.clone())).collect(),
            None => BTreeMap::new(),
        };
        let today = steps::assess(desired, before, fleet, &informed, now);
        let impact = status::impact(today.view(), |member| lost.contains(member));
        results.push((
            index,
            FailureSimulation {
                impact,
                plan,
                unplaced,
                replacement,
                growth_refusal,
            },
        ));
    }
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn with_failing_probes(observed: &Observed, plan: &Plan, lost: &BTreeSet<MemberName>) -> Observed {
    let mut observed = observed.clone();
    for member in lost.iter().filter(|member| plan.copies.contains_key(*member)) {
        let failing = Probe {
            by_gateway: true,
            answers: Some(false),
            ever_answered: true,
            fails_requests: false,
        };
        observed.copies.entry(member.clone()).or_default().probes = vec![failing];
    }
    observed
}

/// Reserves capacity for the workers that Ray's autoscaler would add to each copy that takes over from a lost one.
fn reserve_growth(
    fleet: &mut Fleet,
    desired: Desired<'_>,
    before: &Plan,
    plan: &Plan,
    lost: &BTreeSet<MemberName>,
) -> Result<(), Refusal> {
    let was_active = |member: &MemberName| before.copies.get(member).is_some_and(PlannedCopy::is_active);
    let promoted = plan
        .copies
        .iter()
        .filter(|(member, copy)| copy.is_active() && !was_active(member));
    let lost_actives = lost.iter().filter(|member| was_active(member));
    for ((name, copy), reference) in promoted.zip(lost_actives) {
        let Some(member) = fleet.members.get(name) else {
            continue;
        };
        let Ok(requirements) = desired.catalog.requirements(copy.revision, &member.labels) else {
            continue;
        };
        if !requirements.is_autoscaled {
            continue;
        }
        let obstacle = fleet
            .capacity
            .obstacle_to_growth(name, reference, desired.key, &requirements);
        let grown = fleet
            .capacity
            .scaled_like(&requirements, reference, desired.key, u64::MAX);
        fleet.set_reservation(name, desired.key, Some(grown.into()));
        if let Some(obstacle) = obstacle {
            return Err(Refusal::by(name, obstacle));
        }
    }
    Ok(())
}
