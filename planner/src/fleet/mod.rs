//! What all services share: the members, and their capacity.

mod capacity;
mod inventory;
mod members;
mod packing;
pub(crate) mod preemption;
mod quota;

use std::collections::{BTreeMap, BTreeSet};

pub use capacity::Capacity;
pub(crate) use capacity::Reservation;
pub use inventory::Inventory;
pub(crate) use members::Expense;
pub use members::{Member, Members, Presence};
pub use quota::Quota;
use rayfleet_resources::names::{MemberName, ObjectKey};

#[derive(Clone, Default)]
pub struct Fleet {
    pub members: Members,
    pub capacity: Capacity,
    /// No copy is placed, changed or deleted.
    pub is_frozen: bool,
    /// The member that the control plane is known to run in.
    pub control_plane_in: Option<MemberName>,
    /// The member that every gateway is known to run in.
    pub gateways_in: Option<MemberName>,
    /// The services whose next copy waits for a report from a member's agent.
    pub pending: BTreeMap<ObjectKey, PendingPlacement>,
    /// The same, by member and priority.
    pub(crate) pending_by_member: BTreeMap<MemberName, BTreeSet<(i32, ObjectKey)>>,
    pub(crate) preemptions: preemption::Preemptions,
    /// For each member that is being drilled: the services whose traffic has not left it yet.
    pub(crate) leaving_in_drill: BTreeMap<MemberName, BTreeSet<ObjectKey>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PendingPlacement {
    pub member: MemberName,
    /// The service's `placement.priority`.
    pub priority: i32,
}

impl Fleet {
    pub(crate) fn is_still_being_left(&self, member: &MemberName) -> bool {
        self.leaving_in_drill.contains_key(member)
    }

    /// Whether a service with a priority above `priority` waits for this member.
    pub(crate) fn has_pending_above(&self, member: &MemberName, priority: i32) -> bool {
        let highest = self.pending_by_member.get(member).and_then(BTreeSet::last);
        highest.is_some_and(|(highest, _)| *highest > priority)
    }
}
