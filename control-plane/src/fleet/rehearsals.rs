//! Whether a service is protected depends on all the others that would need room at the same time. So the loss of a
//! member is rehearsed, and again whenever something changes that the outcome rested on.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::{self as planner, Catalog, Rehearsal, Role};
use rayfleet_resources::names::ObjectKey;

use super::{Coordinator, service::Service};
use crate::clock;

/// Each set has the members whose loss is rehearsed.
#[derive(Default)]
pub struct Rehearsals {
    /// The present round, and the next.
    round: BTreeSet<String>,
    due: BTreeSet<String>,
    is_all_due: bool,
    /// By a member whose room they counted on.
    relying: BTreeMap<String, BTreeSet<String>>,
    /// They lacked something, which any member may come to have.
    wanting: BTreeSet<String>,
}

impl Rehearsals {
    /// In who they are, or in whether they take copies.
    pub fn note_change_of_members(&mut self) {
        self.is_all_due = true;
    }

    /// In its room, or in a service that has a copy there.
    pub fn note_change_in(&mut self, member: &str) {
        self.due.insert(member.to_owned());
        self.due.extend(self.relying.remove(member).into_iter().flatten());
        self.due.extend(std::mem::take(&mut self.wanting));
    }

    fn next<'a>(&mut self, all: impl Iterator<Item = &'a String>) -> Option<String> {
        if self.round.is_empty() {
            self.round = std::mem::take(&mut self.due);
            if std::mem::take(&mut self.is_all_due) {
                (self.round, self.relying) = (all.cloned().collect(), BTreeMap::new());
            }
        }
        self.round.pop_first().inspect(|member| _ = self.due.remove(member))
    }

    fn note_outcome<'a>(&mut self, lost: &str, counted_on: impl Iterator<Item = &'a String>, is_wanting: bool) {
        counted_on.for_each(|member| _ = self.relying.entry(member.clone()).or_default().insert(lost.to_owned()));
        self.wanting.extend(is_wanting.then(|| lost.to_owned()));
    }
}

impl Service {
    fn is_active_in(&self, member: &str) -> bool {
        self.plan.copies.get(member).is_some_and(|copy| copy.role == Role::Active)
    }

    /// A second copy of a fixed size holds its room already.
    fn competes_for_room(&self, members: &planner::Members) -> bool {
        let grows = |(member, copy): (&String, &planner::PlannedCopy)| {
            let needs = members.get(member).and_then(|it| self.catalog.needs(copy.revision, &it.labels).ok());
            needs.is_some_and(|needs| needs.is_autoscaled)
        };
        let has_finding = self.rehearsed.is_some() || !self.crowded_out.is_empty();
        has_finding || self.record.spec.placement.wanted_copies() == 1 || self.plan.copies.iter().any(grows)
    }
}

impl Coordinator {
    pub(super) fn rehearse(&self, lost: &BTreeSet<String>, keys: &BTreeSet<&ObjectKey>) -> Vec<(ObjectKey, Rehearsal)> {
        let services = keys.iter().filter_map(|key| self.services.get_key_value(*key));
        let services: Vec<_> = (services.filter(|(_, service)| service.record.deleted.is_none()))
            .map(|(key, service)| (service.desired(key), &service.plan, self.observe(key, service)))
            .collect();
        let rehearsals = planner::rehearse(&services, &self.view, lost, clock::now());
        services.iter().map(|(desired, ..)| desired.key.clone()).zip(rehearsals).collect()
    }

    /// One on each tick, which bounds what they cost.
    pub(super) fn rehearse_next(&mut self) {
        while let Some(name) = self.agenda.rehearsals.next(self.members.by_name.keys()) {
            let Some(member) = self.members.by_name.get(&name) else { continue };
            let mut services = member.services.iter().filter_map(|key| self.services.get(key));
            if services.any(|service| service.is_active_in(&name) && service.competes_for_room(&self.view.members)) {
                let outcomes = self.rehearse(&BTreeSet::from([name.clone()]), &member.services.iter().collect());
                return outcomes.into_iter().for_each(|(key, rehearsal)| self.take_rehearsal(&name, key, rehearsal));
            }
        }
    }

    fn take_rehearsal(&mut self, lost: &str, key: ObjectKey, rehearsal: Rehearsal) {
        let Rehearsal { plan, replacement, crowded_out, .. } = rehearsal;
        let Some(service) = self.services.get_mut(&key) else { return };
        let (placement, is_active) = (&service.record.spec.placement, service.is_active_in(lost));
        let replacement = replacement.filter(|_| placement.wanted_copies() == 1);
        let is_wanting = is_active && (crowded_out.is_some() || matches!(replacement, Some(Err(_))));
        self.agenda.rehearsals.note_outcome(lost, plan.copies.keys().chain(&placement.prefer), is_wanting);
        if is_active && (&service.rehearsed, service.crowded_out.get(lost)) != (&replacement, crowded_out.as_ref()) {
            service.rehearsed = replacement;
            service.crowded_out.remove(lost);
            service.crowded_out.extend(crowded_out.map(|refusal| (lost.to_owned(), refusal)));
            self.agenda.stale.extend([key]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_repeats_only_the_rehearsals_that_rested_on_it() {
        let (all, mut rehearsals) = (["a", "b", "c", "d"].map(str::to_owned), Rehearsals::default());
        let repeated =
            |rehearsals: &mut Rehearsals| std::iter::from_fn(|| rehearsals.next(all.iter())).collect::<String>();
        rehearsals.note_change_of_members();
        assert_eq!([repeated(&mut rehearsals), repeated(&mut rehearsals)], ["abcd", ""]);

        rehearsals.note_outcome("a", all[1..2].iter(), false);
        rehearsals.note_outcome("d", all[..0].iter(), true);
        rehearsals.note_change_in("c");
        assert_eq!(repeated(&mut rehearsals), "cd");
        rehearsals.note_change_in("b");
        assert_eq!(repeated(&mut rehearsals), "ab");
    }
}
