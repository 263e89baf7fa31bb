//! Which member a new copy goes to, and why not to the others.

use rayfleet_resources::names::{MemberName, RevisionNumber};

use super::{dependencies, ranking};
use crate::{
    Obstacle, Presence, Refusal,
    reasons::{AgentWait, Blocked, BlockedMembers, ServiceObstacle},
    view::View,
};

/// A refusal names this many members, and counts the rest.
const NAMED_IN_REFUSAL: usize = 3;

/// Where a new copy goes, and what it runs.
pub struct Destination<'a> {
    pub member: &'a MemberName,
    pub revision: RevisionNumber,
}

/// Why a member cannot take a new copy. `None` if it can.
pub fn obstacle(view: &View<'_>, name: &MemberName, revision: RevisionNumber) -> Option<Obstacle> {
    if let Some(obstacle) = obstacle_to_any_revision(view, name) {
        return Some(obstacle);
    }
    let requirements = match view.requirements(name, revision) {
        Ok(requirements) => requirements,
        Err(obstacle) => return Some(obstacle),
    };
    let capacity = &view.fleet.capacity;
    let key = view.desired.key;
    // An autoscaled group may start with no pod, but a member that could never run one is of no use.
    let shortage = if requirements.is_autoscaled
        && let Some(largest) = largest_copy(view)
    {
        capacity.obstacle(name, key, &capacity.scaled_like(&requirements, largest, key, 1))
    } else {
        capacity.obstacle(name, key, &requirements)
    };
    shortage
        .or_else(|| dependencies::obstacle(view, name, &requirements))
        .or_else(|| {
            let must_wait = view.fleet.has_pending_above(name, view.desired.spec.placement.priority);
            must_wait.then_some(Obstacle::waiting(AgentWait::HigherPriority))
        })
}

fn obstacle_to_any_revision(view: &View<'_>, name: &MemberName) -> Option<Obstacle> {
    let Some(member) = view.fleet.members.get(name) else {
        return Some(Obstacle::MemberSilent);
    };
    if !view.desired.spec.placement.member_selector.matches(&member.labels) {
        Some(Obstacle::NotSelected)
    } else if member.is_cordoned || member.is_draining {
        Some(Obstacle::Cordoned)
    } else if !member.namespaces.allows(&view.desired.key.namespace) {
        Some(Obstacle::NamespaceRefused)
    } else if view.avoided.contains_key(name) {
        Some(Obstacle::RecentlyFailed)
    } else {
        match member.presence {
            Presence::Silent { .. } => Some(Obstacle::MemberSilent),
            Presence::Awaited => Some(Obstacle::waiting(AgentWait::Connection)),
            Presence::Live => None,
        }
    }
}

/// The member of the copy whose size a new one is likely to reach.
fn largest_copy<'a>(view: &View<'a>) -> Option<&'a MemberName> {
    let members = view.copies.iter().map(|copy| copy.member);
    members.max_by_key(|member| view.fleet.capacity.total_bound_pods(member, view.desired.key))
}

fn can_grow_in(view: &View<'_>, member: &MemberName, revision: RevisionNumber) -> bool {
    if let Ok(requirements) = view.requirements(member, revision)
        && requirements.is_autoscaled
        && let Some(largest) = largest_copy(view)
    {
        return view
            .fleet
            .capacity
            .obstacle_to_growth(member, largest, view.desired.key, &requirements)
            .is_none();
    }
    true
}

/// The best member for a new copy. A copy stays where it is put, so this waits for a better member's agent.
pub fn destination<'a>(view: &View<'a>, revision: RevisionNumber) -> Result<Destination<'a>, Refusal> {
    if view.fleet.is_frozen {
        return Err(Refusal::Service(ServiceObstacle::Frozen));
    }
    let mut blocked = Vec::new();
    let mut too_small_to_grow = None;
    for member in ranking::free_members(view) {
        match obstacle(view, member, revision) {
            None if can_grow_in(view, member, revision) => return Ok(Destination { member, revision }),
            None => too_small_to_grow = too_small_to_grow.or(Some(member)),
            Some(obstacle) if obstacle.is_transient() => return Err(Refusal::by(member, obstacle)),
            Some(Obstacle::NotSelected) => {}
            Some(obstacle) => blocked.push(Blocked {
                member: member.clone(),
                obstacle,
            }),
        }
    }
    match too_small_to_grow {
        // Some of the replicas are better than none.
        Some(member) => Ok(Destination { member, revision }),
        None => Err(refusal(blocked)),
    }
}

/// The members that are there to be used come first, since their obstacles say the most.
fn refusal(mut blocked: Vec<Blocked>) -> Refusal {
    let is_unavailable = |blocked: &Blocked| matches!(blocked.obstacle, Obstacle::MemberSilent | Obstacle::Cordoned);
    blocked.sort_by_key(is_unavailable);
    let unnamed = blocked.len().saturating_sub(NAMED_IN_REFUSAL);
    let mut named = blocked.into_iter().take(NAMED_IN_REFUSAL);
    let Some(best) = named.next() else {
        return Refusal::Service(ServiceObstacle::NotEnoughMembers { unavailable: None });
    };
    // Collecting would keep the allocation for all members, and refusals are kept for long.
    let mut next = Vec::with_capacity(named.len());
    next.extend(named);
    let members = Box::new(BlockedMembers { best, next, unnamed });
    if is_unavailable(&members.best) {
        Refusal::Service(ServiceObstacle::NotEnoughMembers {
            unavailable: Some(members),
        })
    } else {
        Refusal::Members(members)
    }
}

/// For a copy that takes another's place. It runs the last good revision, unless only the newest can run anywhere.
pub fn replacement<'a>(view: &View<'a>) -> Result<Destination<'a>, Refusal> {
    match destination(view, view.safe_revision()) {
        Err(refusal) if view.has_trial() && refusal.awaited_member().is_none() => {
            destination(view, view.desired.revision)
        }
        result => result,
    }
}
