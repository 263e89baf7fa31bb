//! Where a pinned cluster goes. It is placed once, and never moved.

use rayfleet_resources::{
    names::{MemberName, ObjectKey},
    ray::Requirements,
};

use crate::{
    Fleet, Member, Obstacle, Presence, Refusal,
    fleet::Expense,
    reasons::{AgentWait, ServiceObstacle},
};

/// Lower is better, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PinnedRank {
    has_obstacle: bool,
    /// A lack of capacity is the most useful obstacle to report.
    has_other_obstacle_than_capacity: bool,
    expense: Expense,
}

/// A `requested` member takes the cluster with or without capacity, as its own API server would.
pub fn place_pinned_cluster(
    fleet: &Fleet,
    key: &ObjectKey,
    requirements: &Requirements,
    requested: Option<&str>,
) -> Result<MemberName, Refusal> {
    if fleet.is_frozen {
        return Err(Refusal::Service(ServiceObstacle::Frozen));
    }
    let obstacle = |name: &MemberName, member: &Member| {
        if member.is_cordoned {
            return Some(Obstacle::Cordoned);
        }
        match member.presence {
            Presence::Silent { .. } => Some(Obstacle::MemberSilent),
            Presence::Awaited => Some(Obstacle::waiting(AgentWait::Connection)),
            Presence::Live if !member.namespaces.allows(&key.namespace) => Some(Obstacle::NamespaceRefused),
            Presence::Live if requested.is_some() => None,
            Presence::Live => fleet.capacity.room(name, &key.pinned_cluster_key(), requirements).err(),
        }
    };
    let members = fleet
        .members
        .iter()
        .filter(|(name, _)| requested.is_none_or(|requested| requested == name.as_str()));
    let best = members
        .map(|(name, member)| (name, obstacle(name, member)))
        .min_by_key(|(name, obstacle)| PinnedRank {
            has_obstacle: obstacle.is_some(),
            has_other_obstacle_than_capacity: !matches!(obstacle, None | Some(Obstacle::NoRoom { .. })),
            expense: fleet.members.expense(name),
        });
    match best {
        Some((name, None)) => Ok(name.clone()),
        Some((name, Some(obstacle))) => Err(Refusal::by(name, obstacle)),
        None => Err(Refusal::NoSuchMember),
    }
}
