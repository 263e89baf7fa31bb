//! The objects that a spec names: whether a member has them, and which agents are asked to look.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_resources::{
    names::{MemberName, RevisionNumber},
    ray::{Dependency, Requirements},
};

use super::{candidates, ranking};
use crate::{Obstacle, reasons::AgentWait, view::View};

/// Dependencies are checked ahead in this many members that could take the next copy.
const SHORTLIST: usize = 2;

/// `None` if the member is known to have every dependency.
pub fn obstacle(view: &View<'_>, member: &str, requirements: &Requirements) -> Option<Obstacle> {
    let exists = |dependency: &Dependency| view.observed.dependencies.get(member)?.get(dependency).copied();
    let dependencies = &requirements.dependencies;
    let missing: Vec<_> = dependencies
        .iter()
        .filter(|dependency| exists(dependency) == Some(false))
        // The keys of an object that is missing need no mention.
        .filter(|dependency| dependency.key.is_none() || exists(&dependency.object()) != Some(false))
        .cloned()
        .collect();
    if !missing.is_empty() {
        Some(Obstacle::MissingDependency { missing })
    } else if dependencies.iter().any(|dependency| exists(dependency).is_none()) {
        Some(Obstacle::waiting(AgentWait::Dependencies))
    } else {
        None
    }
}

/// What each agent should look for: in the members that have a copy, and in those where the next would go.
pub fn checks(view: &View<'_>) -> BTreeMap<MemberName, BTreeSet<Dependency>> {
    let mut checks = BTreeMap::<_, BTreeSet<_>>::new();
    let mut check = |member: &MemberName, revision: RevisionNumber| {
        if let Ok(requirements) = view.requirements(member, revision)
            && !requirements.dependencies.is_empty()
        {
            checks
                .entry(member.clone())
                .or_default()
                .extend(requirements.dependencies.iter().cloned());
        }
    };
    let revisions = BTreeSet::from([view.safe_revision(), view.target_revision()]);
    for copy in view.copies.iter().filter(|copy| !copy.is_draining()) {
        for &revision in &revisions {
            check(copy.member, revision);
        }
        if !revisions.contains(&copy.revision) {
            check(copy.member, copy.revision);
        }
    }
    for revision in revisions {
        if !view.desired.deleting && view.desired.catalog.may_have_dependencies(revision) {
            for member in likely_destinations(view, revision) {
                check(member, revision);
            }
        }
    }
    checks
}

fn likely_destinations<'v>(view: &'v View<'_>, revision: RevisionNumber) -> Vec<&'v MemberName> {
    let is_promising = |obstacle: &Obstacle| {
        matches!(
            obstacle,
            Obstacle::WaitingForAgent {
                wait: AgentWait::Dependencies | AgentWait::HigherPriority
            }
        )
    };
    let lacks_room = |obstacle: &Obstacle| matches!(obstacle, Obstacle::NoRoom { .. });
    let mut members = Vec::new();
    // Before any agent has connected, every service would look through the whole fleet in vain.
    if view.fleet.members.has_live() {
        let promising = ranking::free_members(view).filter(|member| {
            candidates::obstacle(view, member, revision)
                .as_ref()
                .is_none_or(is_promising)
        });
        members.extend(promising.take(SHORTLIST));
    }
    // What has kept a copy out, or let it wait for room, must stay known, or it would be asked for again and again.
    let has_no_room_anywhere = members.is_empty() || matches!(view.observed.simulated_replacement, Some(Err(_)));
    for (member, found) in &view.observed.dependencies {
        if (found.values().all(|exists| *exists) && !has_no_room_anywhere) || view.copy_in(member).is_some() {
            continue;
        }
        let obstacle = candidates::obstacle(view, member, revision);
        if obstacle
            .is_none_or(|it| is_promising(&it) || lacks_room(&it) || matches!(it, Obstacle::MissingDependency { .. }))
        {
            members.push(member);
        }
    }
    // Other services may fill the shortlist's members first.
    match &view.observed.simulated_replacement {
        Some(Ok(member)) => members.push(member),
        Some(Err(refusal)) => members.extend(refusal.awaited_member()),
        None => {}
    }
    members.extend(view.awaited_member());
    members
}
