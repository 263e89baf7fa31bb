//! Plans services as if some members had died. The condition `Protected` and `what-if` both rest on this.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rayfleet_resources::{
    fleet::Capacity,
    names::{MemberName, ObjectKey},
    ray::{Requirements, labels::HEAD_GROUP},
};

use super::PlanningOrder;
use crate::{
    Desired, Fleet, Impact, Member, Observed, Plan, Presence, Probe, Refusal, Time, fleet::preemption::Claimant,
    placement::preemption, status, steps,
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
    let mut after = fleet.clone();
    after.pending.clear();
    after.pending_by_member.clear();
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
        let unplaced = draft.view().unplaced.clone().map(|refusal| match refusal {
            Refusal::AwaitsRoom { cause, .. } => *cause,
            other => other,
        });
        let mut plan = draft.into_plan();
        after.reserve(desired, before, &plan);
        let growth_refusal = reserve_growth(&mut after, desired, before, &mut plan, lost).err();
        // Room that is only hoped for protects nothing.
        let mut added = plan
            .copies
            .iter()
            .filter(|(member, _)| !before.copies.contains_key(*member));
        let replacement = match added.find(|(_, copy)| !copy.awaits_room() || !copy.preempts.is_empty()) {
            Some((member, _)) => Some(Ok(member.clone())),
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

/// Reserves capacity for the workers that Ray's autoscaler would add to the copies that take over from the lost ones.
/// If copies of lower priority would have to give way for that, they are noted in `plan`.
fn reserve_growth(
    fleet: &mut Fleet,
    desired: Desired<'_>,
    before: &Plan,
    plan: &mut Plan,
    lost: &BTreeSet<MemberName>,
) -> Result<(), Refusal> {
    let was_active = |member: &MemberName| before.copies.get(member).is_some_and(|copy| copy.is_active());
    let lost_actives: Vec<_> = lost.iter().filter(|member| was_active(member)).collect();
    let actives = plan
        .copies
        .iter()
        .filter(|(member, copy)| copy.is_active() && !lost.contains(*member));
    let (stayed, promoted): (Vec<_>, Vec<_>) = actives.map(|(member, _)| member.clone()).partition(was_active);

    let mut growing: Vec<_> = promoted
        .iter()
        .zip(&lost_actives)
        .map(|(member, lost)| (member, Growth::Like(lost)))
        .collect();
    // Copies that share the capacity make up for a lost one until a new copy has started.
    let has_standby = promoted.iter().any(|member| before.copies.contains_key(member));
    if desired.spec.placement.capacity == Capacity::Shared && !has_standby && !lost_actives.is_empty() {
        let share = Growth::ShareOf(&lost_actives, stayed.len() as u64);
        growing.extend(stayed.iter().map(|member| (member, share)));
    }
    for (name, growth) in growing {
        let (Some(member), Some(copy)) = (fleet.members.get(name), plan.copies.get_mut(name)) else {
            continue;
        };
        let Ok(requirements) = desired.catalog.requirements(copy.revision, &member.labels) else {
            continue;
        };
        if !requirements.is_autoscaled {
            continue;
        }
        let grown = growth.of(&requirements, fleet, name, desired.key);
        let mut obstacle = fleet.capacity.obstacle_to_growth(name, desired.key, &grown);
        let claimant = Claimant {
            member: name,
            key: desired.key,
            priority: desired.spec.placement.priority,
            requirements: &grown,
            chosen: &copy.preempts,
        };
        if obstacle.is_some()
            && preemption::may_take_room(copy)
            && let Some(victims) = fleet.victims_for(&claimant)
        {
            copy.preempts = victims.services;
            obstacle = None;
        }
        fleet.set_preemption(name, desired, &copy.preempts);
        fleet.set_reservation(name, desired.key, Some(grown.into()));
        if let Some(obstacle) = obstacle {
            return Err(Refusal::by(name, obstacle));
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Growth<'a> {
    /// To the size of the copy in this member.
    Like(&'a MemberName),
    /// By the workers of the copies in these members, divided among so many survivors.
    ShareOf(&'a [&'a MemberName], u64),
}

impl Growth<'_> {
    fn of(self, requirements: &Requirements, fleet: &Fleet, member: &str, key: &ObjectKey) -> Requirements {
        let (lost, survivors) = match self {
            Self::Like(lost) => return fleet.capacity.scaled_like(requirements, lost, key, u64::MAX),
            Self::ShareOf(lost, survivors) => (lost, survivors),
        };
        let mut grown = fleet.capacity.scaled_like(requirements, member, key, u64::MAX);
        for group in grown.groups.iter_mut().filter(|group| group.name != HEAD_GROUP) {
            let lost_pods = lost
                .iter()
                .map(|lost| fleet.capacity.bound_pods(lost, key, &group.name));
            let more = lost_pods.fold(0, u64::saturating_add).div_ceil(survivors);
            group.pods = group.pods.saturating_add(more);
        }
        grown
    }
}
