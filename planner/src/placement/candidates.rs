//! Which member a new copy goes to, and why not to the others.

use std::sync::Arc;

use rayfleet_resources::{
    names::{MemberName, RevisionNumber},
    ray::Requirements,
};

use super::{dependencies, ranking};
use crate::{
    Obstacle, Presence, Refusal, Room,
    fleet::preemption::{Claimant, Loss},
    reasons::{AgentWait, Blocked, BlockedMembers, ServiceObstacle},
    view::View,
};

/// A refusal names this many members, and counts the rest.
const NAMED_IN_REFUSAL: usize = 3;

/// Where a new copy goes, and what it runs.
pub struct Destination<'a> {
    pub member: &'a MemberName,
    pub revision: RevisionNumber,
    pub room: Room,
}

/// What a new copy may do when no member has room for it.
#[derive(Clone, Copy, PartialEq)]
pub enum WithoutRoom {
    Refuse,
    /// Its pods wait in a member, so that a node autoscaler can see them.
    Wait,
    /// It goes where copies of lower priority can give way, and otherwise waits.
    Preempt,
}

/// Why a member cannot take a new copy now. `None` if it can.
pub fn obstacle(view: &View<'_>, name: &MemberName, revision: RevisionNumber) -> Option<Obstacle> {
    admit(view, name, revision).err()
}

fn admit(view: &View<'_>, name: &MemberName, revision: RevisionNumber) -> Result<Room, Obstacle> {
    obstacle_to_any_revision(view, name).map_or(Ok(()), Err)?;
    let room = room(view, name, revision)?;
    obstacle_besides_room(view, name, revision).map_or(Ok(room), Err)
}

/// Where the pods of a copy would fit, whether the member has that copy already or not.
pub fn room(view: &View<'_>, name: &MemberName, revision: RevisionNumber) -> Result<Room, Obstacle> {
    // An autoscaled group may start with no pod, but a member that could never run one is of no use.
    let needed = grown(view, name, revision, 1)?;
    view.fleet.capacity.room(name, view.desired.key, &needed)
}

/// What a copy needs once Ray's autoscaler has given each group as many pods as the largest copy has, up to `limit`.
pub fn grown(
    view: &View<'_>,
    name: &MemberName,
    revision: RevisionNumber,
    limit: u64,
) -> Result<Arc<Requirements>, Obstacle> {
    let requirements = view.requirements(name, revision)?;
    match largest_copy(view) {
        Some(largest) if requirements.is_autoscaled => Ok(view
            .fleet
            .capacity
            .scaled_like(&requirements, largest, view.desired.key, limit)
            .into()),
        _ => Ok(requirements),
    }
}

/// For a member that [`obstacle`] finds without room.
pub fn obstacle_besides_room(view: &View<'_>, name: &MemberName, revision: RevisionNumber) -> Option<Obstacle> {
    let requirements = view.requirements(name, revision).ok()?;
    dependencies::obstacle(view, name, &requirements).or_else(|| {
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
    } else if let Some(priority) = view.fleet.preemptor_of(name, view.desired.key) {
        Some(Obstacle::Preempted { priority })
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
    match grown(view, member, revision, u64::MAX) {
        Ok(grown) if grown.is_autoscaled => view
            .fleet
            .capacity
            .obstacle_to_growth(member, view.desired.key, &grown)
            .is_none(),
        _ => true,
    }
}

/// The best member for a new copy. A copy stays where it is put, so this waits for a better member's agent.
pub fn destination<'a>(
    view: &View<'a>,
    revision: RevisionNumber,
    without_room: WithoutRoom,
) -> Result<Destination<'a>, Refusal> {
    if view.fleet.is_frozen {
        return Err(Refusal::Service(ServiceObstacle::Frozen));
    }
    let mut blocked = Vec::new();
    let mut full = Vec::new();
    let mut too_small_to_grow = None;
    for member in ranking::free_members(view) {
        match admit(view, member, revision) {
            Ok(room) if can_grow_in(view, member, revision) => return Ok(Destination { member, revision, room }),
            Ok(room) => too_small_to_grow = too_small_to_grow.or(Some(Destination { member, revision, room })),
            Err(obstacle) if obstacle.is_transient() => return Err(Refusal::by(member, obstacle)),
            Err(Obstacle::NotSelected) => {}
            Err(obstacle) => {
                if matches!(obstacle, Obstacle::NoRoom { .. }) {
                    full.push(member);
                }
                blocked.push(Blocked {
                    member: member.clone(),
                    obstacle,
                });
            }
        }
    }
    // Some of the replicas are better than none.
    if let Some(destination) = too_small_to_grow {
        return Ok(destination);
    }
    for member in worth_waiting_in(view, revision, full, without_room) {
        match obstacle_besides_room(view, member, revision) {
            None => {
                let room = Room::Awaited;
                return Ok(Destination { member, revision, room });
            }
            Some(obstacle) if obstacle.is_transient() => return Err(Refusal::by(member, obstacle)),
            Some(_) => {}
        }
    }
    Err(refusal(blocked))
}

/// Of the members without room, those in which a copy may wait for it, best first.
fn worth_waiting_in<'a>(
    view: &View<'a>,
    revision: RevisionNumber,
    full: Vec<&'a MemberName>,
    without_room: WithoutRoom,
) -> Vec<&'a MemberName> {
    let loss_in = |member: &MemberName| -> Option<Loss> {
        let claimant = Claimant {
            member,
            key: view.desired.key,
            priority: view.desired.spec.placement.priority,
            requirements: &*grown(view, member, revision, 1).ok()?,
            chosen: &[],
        };
        Some(view.fleet.victims_for(&claimant)?.loss)
    };
    let mut ranked = Vec::new();
    for member in full {
        let loss = match without_room {
            WithoutRoom::Refuse => break,
            WithoutRoom::Wait => None,
            WithoutRoom::Preempt => loss_in(member),
        };
        if loss.is_some() || !view.tried.contains(member) {
            ranked.push((loss, member));
        }
    }
    ranked.sort_by_key(|(loss, _)| (loss.is_none(), *loss));
    ranked.into_iter().map(|(_, member)| member).collect()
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
pub fn replacement<'a>(view: &View<'a>, without_room: WithoutRoom) -> Result<Destination<'a>, Refusal> {
    let safe = destination(view, view.safe_revision(), without_room);
    match &safe {
        Err(refusal) if view.has_trial() && refusal.awaited_member().is_none() => {
            destination(view, view.desired.revision, without_room)
        }
        Ok(Destination {
            room: Room::Awaited, ..
        }) if view.has_trial() => match destination(view, view.desired.revision, WithoutRoom::Refuse) {
            Err(refusal) if refusal.awaited_member().is_none() => safe,
            newest => newest,
        },
        _ => safe,
    }
}
