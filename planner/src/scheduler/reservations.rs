//! Records in the fleet what each service has taken, so that nothing is given out twice.

use std::sync::Arc;

use rayfleet_resources::{
    names::{MemberName, ObjectKey},
    ray::Requirements,
};

use crate::{
    Desired, Fleet, Outcome, Plan,
    fleet::{
        PendingPlacement, Reservation,
        preemption::{Preemptible, Preemption},
    },
    reasons::FailoverStep,
};

/// `None` unless the service is in a member's drill, and its traffic has not moved yet.
fn member_being_left(plan: &Plan) -> Option<&MemberName> {
    let drill = plan.failovers.running_drill()?;
    (drill.order.as_ref()?.is_of_member && drill.step != FailoverStep::Hold).then_some(&drill.lost)
}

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
        let mut has_changed = self.record_drill(desired.key, previous, plan);
        for member in previous
            .copies
            .keys()
            .filter(|member| !plan.copies.contains_key(*member))
        {
            has_changed |= self.set_reservation(member, desired.key, None);
            has_changed |= self.set_preemption(member, desired, &[]);
        }
        for (name, copy) in &plan.copies {
            let requirements = match self.members.get(name) {
                Some(member) if !copy.is_removing() => desired.catalog.requirements(copy.revision, &member.labels).ok(),
                _ => None,
            };
            let reservation = requirements.map(|requirements| Reservation {
                requirements,
                preemptible: Preemptible::of(
                    &desired.spec.placement,
                    copy,
                    plan.copies.iter().map(|(member, copy)| (member, &**copy)),
                ),
            });
            has_changed |= self.set_reservation(name, desired.key, reservation);
            has_changed |= self.set_preemption(name, desired, &copy.preempts);
        }
        has_changed
    }

    /// Returns whether the last service of a member's drill has now left that member.
    fn record_drill(&mut self, key: &ObjectKey, previous: &Plan, plan: &Plan) -> bool {
        if let Some(member) = member_being_left(plan) {
            self.leaving_in_drill
                .entry(member.clone())
                .or_default()
                .insert(key.clone());
        } else if let Some(member) = member_being_left(previous)
            && let Some(services) = self.leaving_in_drill.get_mut(member)
            && services.remove(key)
            && services.is_empty()
        {
            return self.leaving_in_drill.remove(member).is_some();
        }
        false
    }

    /// Reserves capacity for a pinned cluster. `None` releases it.
    pub fn reserve_for_pinned(&mut self, member: &MemberName, key: &ObjectKey, requirements: Option<Requirements>) {
        self.set_reservation(member, &key.pinned_cluster_key(), requirements.map(Reservation::from));
    }

    /// `None` releases the reservation. Returns whether anything changed.
    pub(super) fn set_reservation(
        &mut self,
        member: &MemberName,
        key: &ObjectKey,
        reservation: Option<Reservation>,
    ) -> bool {
        let before = self.capacity.reservation(member, key);
        // Comparing pointers first spares the deep comparison in the usual case.
        let is_shared = before.zip(reservation.as_ref()).is_some_and(|(before, after)| {
            Arc::ptr_eq(&before.requirements, &after.requirements) && before.preemptible == after.preemptible
        });
        if is_shared || before == reservation.as_ref() {
            return false;
        }
        let more_load = isize::from(reservation.is_some()) - isize::from(before.is_some());
        self.members.add_load(member, more_load);
        self.capacity.reserve(member, key, reservation);
        true
    }

    /// Returns whether anything changed.
    pub(super) fn set_preemption(&mut self, member: &MemberName, desired: Desired<'_>, victims: &[ObjectKey]) -> bool {
        let preemption = (!victims.is_empty()).then(|| Preemption {
            priority: desired.spec.placement.priority,
            victims: victims.to_vec(),
        });
        if self.preemptions.get(member).and_then(|all| all.get(desired.key)) == preemption.as_ref() {
            return false;
        }
        let mut all = self.preemptions.remove(member).unwrap_or_default();
        all.remove(desired.key);
        all.extend(preemption.map(|preemption| (desired.key.clone(), preemption)));
        if !all.is_empty() {
            self.preemptions.insert(member.clone(), all);
        }
        true
    }

    /// Returns whether anything changed.
    fn set_pending(&mut self, key: &ObjectKey, pending: Option<PendingPlacement>) -> bool {
        let before = self.pending.remove(key);
        let has_changed = before != pending;
        if let Some(before) = before {
            self.members.add_load(&before.member, -1);
            let waiting = self.pending_by_member.entry(before.member.clone()).or_default();
            waiting.remove(&(before.priority, key.clone()));
            if waiting.is_empty() {
                self.pending_by_member.remove(&before.member);
            }
        }
        if let Some(pending) = pending {
            self.members.add_load(&pending.member, 1);
            let waiting = self.pending_by_member.entry(pending.member.clone()).or_default();
            waiting.insert((pending.priority, key.clone()));
            self.pending.insert(key.clone(), pending);
        }
        has_changed
    }
}
