//! Which copies give way when a service of higher priority has no room in their member.

use std::collections::BTreeMap;

use rayfleet_resources::{
    fleet::{self, Placement},
    names::{MemberName, ObjectKey},
    ray::Requirements,
};

use super::{Fleet, Presence};
use crate::PlannedCopy;

/// A search tries the member's room once for each copy that it looks at.
const MAX_VICTIMS: usize = 64;

/// On what terms a copy gives way. Lower goes first, and the first field that differs decides.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Preemptible {
    loss: Loss,
    priority: i32,
    /// The copy may go only while this member, which serves in its stead, is in contact.
    relies_on: Option<MemberName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loss {
    /// The copy is going anyway.
    Nothing,
    Standby,
    ServingCopy,
}

impl Preemptible {
    /// `None` if the service does not let the copy go. `copies` are all of the service's.
    pub fn of<'a>(
        placement: &Placement,
        copy: &PlannedCopy,
        mut copies: impl Iterator<Item = (&'a MemberName, &'a PlannedCopy)>,
    ) -> Option<Self> {
        let serving = copies.find(|(_, other)| other.weight > 0 && other.health.can_serve);
        let is_spare = !copy.is_active() && copy.weight == 0 && copy.overflow.is_none();
        let (loss, relies_on) = match (placement.preemptible, serving) {
            (fleet::Preemptible::Nothing, _) => return None,
            _ if copy.is_draining() => (Loss::Nothing, None),
            (fleet::Preemptible::Standbys, Some((member, _))) if is_spare => (Loss::Standby, Some(member.clone())),
            (fleet::Preemptible::Standbys, _) => return None,
            (fleet::Preemptible::Everything, Some(_)) if is_spare => (Loss::Standby, None),
            (fleet::Preemptible::Everything, _) => (Loss::ServingCopy, None),
        };
        Some(Self {
            loss,
            priority: placement.priority,
            relies_on,
        })
    }

    pub fn gives_way_to(&self, priority: i32, fleet: &Fleet) -> bool {
        let is_live = |member: &MemberName| {
            fleet
                .members
                .get(member)
                .is_some_and(|it| it.presence == Presence::Live)
        };
        self.priority < priority && self.relies_on.as_ref().is_none_or(is_live)
    }
}

/// One copy's claim on the room of others in its member.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Preemption {
    pub priority: i32,
    pub victims: Vec<ObjectKey>,
}

/// By member, and then by the service that takes the room.
pub(crate) type Preemptions = BTreeMap<MemberName, BTreeMap<ObjectKey, Preemption>>;

/// A copy that has no room.
pub(crate) struct Claimant<'a> {
    pub member: &'a MemberName,
    pub key: &'a ObjectKey,
    pub priority: i32,
    pub requirements: &'a Requirements,
    /// The victims that it has so far.
    pub chosen: &'a [ObjectKey],
}

pub(crate) struct Victims {
    pub services: Vec<ObjectKey>,
    /// The worst that any of them loses.
    pub loss: Loss,
}

impl Fleet {
    /// The priority of the service to which this service's copy must give way. `None` if there is none.
    pub(crate) fn preemptor_of(&self, member: &str, key: &ObjectKey) -> Option<i32> {
        let preemptions = self.preemptions.get(member)?.values();
        preemptions
            .filter(|it| it.victims.contains(key))
            .map(|it| it.priority)
            .max()
    }

    /// The fewest copies whose going lets the claimant fit, with the least loss. `None` if no copy can give way,
    /// or no choice is enough.
    pub(crate) fn victims_for(&self, claimant: &Claimant<'_>) -> Option<Victims> {
        let &Claimant {
            member,
            key,
            priority,
            requirements,
            chosen,
        } = claimant;
        let capacity = self.capacity.member(member)?;
        let mut candidates: Vec<_> = capacity
            .reservations
            .iter()
            .filter_map(|(other, reservation)| Some((reservation.preemptible.as_ref()?, other)))
            .filter(|(terms, other)| *other != key && terms.gives_way_to(priority, self))
            .collect();
        // The choice must not change while the first victims are leaving.
        candidates.sort_by_key(|&(terms, other)| (!chosen.contains(other), terms));
        candidates.truncate(MAX_VICTIMS);

        // A victim loses its reservation when its deletion begins, and its pods only later.
        let inventory = capacity.inventory.as_ref()?;
        let is_being_deleted =
            |it: &&ObjectKey| !capacity.reservations.contains_key(it) && inventory.held.contains_key(it);
        let deleted: Vec<_> = chosen.iter().filter(is_being_deleted).cloned().collect();
        let services = |candidates: &[(&Preemptible, &ObjectKey)]| -> Vec<_> {
            let candidates = candidates.iter().map(|(_, key)| (*key).clone());
            deleted.iter().cloned().chain(candidates).collect()
        };
        let fits = |candidates: &[_]| {
            self.capacity
                .room_if_gone(member, key, requirements, &services(candidates))
                .is_ok()
        };
        if (candidates.is_empty() && deleted.is_empty()) || !fits(&candidates) {
            return None;
        }
        for index in (0..candidates.len()).rev() {
            let spared = candidates.remove(index);
            if !fits(&candidates) {
                candidates.insert(index, spared);
            }
        }
        let mut services = services(&candidates);
        services.sort();
        Some(Victims {
            services,
            loss: candidates
                .iter()
                .map(|(terms, _)| terms.loss)
                .max()
                .unwrap_or(Loss::Nothing),
        })
    }
}
