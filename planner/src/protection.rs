//! What losing members would do to a service. The condition `Protected` and `what-if` both get their answer here.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    Desired, Fleet, Member, Observed, Plan, Presence, Probe, Refusal, Role, Time, Verdict,
    pass::{Pass, Slot},
    turn,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// None of its traffic goes to a member that is lost.
    Unaffected,
    /// This member's copy serves already.
    TakenOver(String),
    /// This member's standby starts its replicas.
    Woken(String),
    /// A new copy starts in this member.
    Restarted(String),
    Down(Refusal),
}

pub struct Rehearsal {
    pub fate: Fate,
    /// What the planner would decide.
    pub plan: Plan,
    /// Why a copy would not be replaced.
    pub unplaced: Option<Refusal>,
    /// Where its first new copy would go. Nothing if it needs none.
    pub replacement: Option<Result<String, Refusal>>,
    /// Why the copy that takes over could not grow to the size of the one that is lost.
    pub crowded_out: Option<Refusal>,
}

/// Plans `services` as if the `lost` members had died, each in its turn, so that no room is counted twice.
/// The results are in the order of `services`.
pub fn rehearse(
    services: &[(Desired<'_>, &Plan, Observed)],
    fleet: &Fleet,
    lost: &BTreeSet<String>,
    now: Time,
) -> Vec<Rehearsal> {
    let mut after = Fleet { queue: Default::default(), ..fleet.clone() };
    for (name, member) in lost.iter().filter_map(|name| Some((name, fleet.members.get(name)?))) {
        // Long enough ago for every timer to have run out.
        let since = now - Duration::from_secs(31 * 24 * 3600);
        after.members.insert(name, Member { presence: Presence::Silent { since }, ..member.clone() });
    }
    let mut order: Vec<_> = services.iter().enumerate().collect();
    order.sort_by_key(|(_, (desired, ..))| (turn(desired.spec), desired.key));
    let mut rehearsals = Vec::new();
    for (index, &(desired, before, ref observed)) in order {
        let mut seen = observed.clone();
        for member in lost.iter().filter(|member| before.copies.contains_key(*member)) {
            let failing = Probe { by_gateway: true, answers: Some(false), ever_answered: true };
            seen.copies.entry(member.clone()).or_default().probes = vec![failing];
        }
        let mut pass = Pass::judge(desired, before, &after, &seen, now);
        pass.decide();
        let (unplaced, plan) = (pass.unplaced.clone(), pass.into_plan());
        after.reserve(desired, before, &plan);

        let crowded_out = grow(&mut after, desired, before, &plan, lost).err();

        let added = plan.copies.keys().find(|member| !before.copies.contains_key(*member));
        let replacement = added.cloned().map(Ok).or(unplaced.clone().map(Err));
        let mut seen = Observed { rehearsed: replacement.clone(), crowded_out: Default::default(), ..observed.clone() };
        seen.crowded_out.extend(lost.iter().filter_map(|member| Some((member.clone(), crowded_out.clone()?))));
        let fate = Pass::judge(desired, before, fleet, &seen, now).fate(|member| lost.contains(member));
        rehearsals.push((index, Rehearsal { fate, plan, unplaced, replacement, crowded_out }));
    }
    rehearsals.sort_by_key(|(index, _)| *index);
    rehearsals.into_iter().map(|(_, rehearsal)| rehearsal).collect()
}

/// Keeps room for the workers that Ray's autoscaler would add to each copy that takes over from a lost one.
fn grow(
    after: &mut Fleet,
    desired: Desired<'_>,
    before: &Plan,
    plan: &Plan,
    lost: &BTreeSet<String>,
) -> Result<(), Refusal> {
    let was_active = |member: &&String| before.copies.get(*member).is_some_and(|copy| copy.role == Role::Active);
    let heirs = plan.copies.iter().filter(|(member, copy)| copy.role == Role::Active && !was_active(member));
    for ((member, copy), model) in heirs.zip(lost.iter().filter(was_active)) {
        let needs = after.members.get(member).and_then(|it| desired.catalog.needs(copy.revision, &it.labels).ok());
        let Some(needs) = needs.filter(|needs| needs.is_autoscaled) else { continue };
        let obstacle = after.rooms.obstacle_to_growth(member, model, desired.key, &needs);
        let grown = after.rooms.grown(&needs, model, desired.key, u64::MAX);
        after.promise(member, desired.key, Some(grown.into()));
        obstacle.map_or(Ok(()), |obstacle| Err(Refusal::of(member, &obstacle)))?;
    }
    Ok(())
}

impl Pass<'_> {
    pub fn fate(&self, is_lost: impl Fn(&str) -> bool) -> Fate {
        let down = |reason, message: String| Fate::Down(Refusal::new(reason, message));
        let carries = |slot: &&Slot<'_>| slot.copy.weight > 0 && slot.copy.fit;
        if !self.slots.iter().any(|slot| carries(&slot)) {
            return down("NoCopyServing", "no copy can answer requests even now".to_owned());
        }
        if let Some(host) = self.fleet.gateways_in.as_deref().filter(|host| is_lost(host)) {
            return down("GatewaysInOneMember", format!("every gateway lives in {host}"));
        }
        let Some(busiest) = self.slots.iter().filter(carries).find(|slot| is_lost(slot.member)) else {
            return Fate::Unaffected;
        };

        if let Some(refusal) = self.observed.crowded_out.get(busiest.member) {
            return Fate::Down(refusal.clone());
        }

        let survivors = self.ranked(|slot| {
            let can_take_over = slot.verdict.answers() || (slot.verdict == Verdict::Idle && slot.counts());
            (can_take_over && slot.copy.role != Role::Draining && !is_lost(slot.member))
                .then_some(!slot.verdict.answers())
        });
        let host = self.fleet.control_plane_in.as_deref().filter(|host| is_lost(host));
        let fates = survivors.into_iter().map(|index| &self.slots[index]).map(|slot| {
            let must_grow = slot.copy.capacity_percent < 100;
            match (self.weakness(slot, must_grow), host) {
                (Some(refusal), _) => Fate::Down(refusal),
                (None, _) if slot.verdict.answers() => Fate::TakenOver(slot.member.to_owned()),
                (None, Some(host)) if slot.copy.sleeper().is_none() => down(
                    "ControlPlaneInMember",
                    format!("the control plane lives in {host}, and would have to wake {}", slot.member),
                ),
                (None, _) => Fate::Woken(slot.member.to_owned()),
            }
        });
        if let Some(best) = fates.min_by_key(|fate| matches!(fate, Fate::Down(_))) {
            return best;
        }

        match (&self.observed.rehearsed, host) {
            _ if self.desired.spec.placement.wanted_copies() > 1 => {
                match &self.unplaced.clone().or_else(|| self.vacancy()) {
                    Some(refusal) => down(refusal.reason, format!("no other copy is ready: {}", refusal.message)),
                    None => down("NoSecondCopyReady", "no other copy is ready".to_owned()),
                }
            }
            (_, Some(host)) => down(
                "ControlPlaneInMember",
                format!("the control plane lives in {host}, and would have to place a new copy"),
            ),
            (Some(Ok(member)), _) => Fate::Restarted(member.clone()),
            (Some(Err(refusal)), _) => {
                down(refusal.reason, format!("no member could take a new copy: {}", refusal.message))
            }
            (None, _) => down("NoSecondCopyReady", "it is not known yet where a new copy would go".to_owned()),
        }
    }

    fn vacancy(&self) -> Option<Refusal> {
        (self.count(Slot::counts) < self.desired.spec.placement.wanted_copies()).then(|| self.replacement().err())?
    }

    /// What would keep a ready copy from bearing all the traffic.
    fn weakness(&self, slot: &Slot<'_>, must_grow: bool) -> Option<Refusal> {
        let member = slot.member;
        let obstacle = self.lacks(member, &*self.needs(member, slot.copy.revision).ok()?);
        let ignored = slot.report().and_then(|report| report.ignored.as_ref());
        match obstacle.filter(|obstacle| !obstacle.is_passing()) {
            Some(obstacle) => Some(Refusal::of(member, &obstacle)),
            None if must_grow && !slot.is_live => {
                Some(Refusal::new("MemberSilent", format!("{member} cannot be told to grow")))
            }
            None => ignored.map(|what| Refusal::new("IgnoredByKubeRay", format!("{member}: {what}"))),
        }
    }
}
