//! Records in the fleet what each service has taken, so that nothing is given out twice.

use std::sync::Arc;

use rayfleet_resources::{
    names::{MemberName, ObjectKey},
    ray::Requirements,
};

use crate::{Desired, Fleet, Outcome, Plan, fleet::PendingPlacement};

impl Fleet {
    /// Reserves capacity for the planned copies, and notes which member the service waits for. Returns whether
    /// anything changed.
    pub fn record_outcome(&mut self, desired: Desired<'_>, previous: &Plan, outcome: &Outcome) -> bool {
        let priority = desired.spec.placement.priority;
        let pending = outcome
            .awaited
            .clone()
            .map(|member| PendingPlacement { member, priority });
        let has_pending_changed = self.set_pending(desired.key, pending);
        let have_reservations_changed = self.reserve(desired, previous, &outcome.plan);
        has_pending_changed || have_reservations_changed
    }

    /// Reserves capacity for the copies in `plan`, and releases that of the others in `previous`. Returns whether
    /// anything changed.
    pub fn reserve(&mut self, desired: Desired<'_>, previous: &Plan, plan: &Plan) -> bool {
        let mut has_changed = false;
        for member in previous
            .copies
            .keys()
            .filter(|member| !plan.copies.contains_key(*member))
        {
            has_changed |= self.set_reservation(member, desired.key, None);
        }
        for (name, copy) in &plan.copies {
            let requirements = match self.members.get(name) {
                Some(member) if !copy.is_removing() => desired.catalog.requirements(copy.revision, &member.labels).ok(),
                _ => None,
            };
            has_changed |= self.set_reservation(name, desired.key, requirements);
        }
        has_changed
    }

    /// Reserves capacity for a pinned cluster. `None` releases it.
    pub fn reserve_for_pinned(&mut self, member: &MemberName, key: &ObjectKey, requirements: Option<Requirements>) {
        self.set_reservation(member, &key.pinned_cluster_key(), requirements.map(Arc::new));
    }

    /// `None` releases the reservation. Returns whether anything changed.
    pub(super) fn set_reservation(
        &mut self,
        member: &MemberName,
        key: &ObjectKey,
        requirements: Option<Arc<Requirements>>,
    ) -> bool {
        let before = self.capacity.reservation(member, key);
        // Comparing pointers first spares the deep comparison in the usual case.
        if before.map(Arc::as_ptr) == requirements.as_ref().map(Arc::as_ptr) || before == requirements.as_ref() {
            return false;
        }
        let more_load = isize::from(requirements.is_some()) - isize::from(before.is_some());
        self.members.add_load(member, more_load);
        self.capacity.reserve(member, key, requirements);
        true
    }

    /// Returns whether anything changed.
    fn set_pending(&mut self, key: &ObjectKey, pending: Option<PendingPlacement>) -> bool {
        let before = self.pending.remove(key);
        let has_changed = before != pending;
        if let Some(before) = before {
            self.members.add_load(&before.member, -1);
        }
        if let Some(pending) = pending {
            self.members.add_load(&pending.member, 1);
            self.pending.insert(key.clone(), pending);
        }
        has_changed
    }
}
