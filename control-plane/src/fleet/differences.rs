//! How the members differ from the stored plans, and catching a plan up with them.

use rayfleet_planner::{Plan, PlannedCopy, Presence, Role};
use rayfleet_proto::{Difference, ListDifferencesResponse, Tier};
use rayfleet_resources::names::ObjectKey;

use super::{Coordinator, service_ref};
use crate::store::{Changes, records::ServiceRecord};

impl Coordinator {
    /// The highest that any member runs. One that the store has lost must not lend its number to other contents.
    pub(super) fn highest_reported_revision(&self, key: &ObjectKey) -> u32 {
        let planned =
            self.services.get(key).into_iter().flat_map(|it| it.reports.values()).map(|it| it.report.revision);
        let strays = self.members.by_name.values().filter_map(|member| Some(member.strays.get(key)?.revision));
        planned.chain(strays).max().unwrap_or(0).min(u32::MAX / 2)
    }

    /// For a service that is applied while its copies are ahead of the store. They keep their places, and take what
    /// is applied without going back first.
    pub(super) fn caught_up(&self, key: &ObjectKey, record: &ServiceRecord) -> Option<Plan> {
        let (service, inherited) = (self.services.get(key), self.inherited.get(key));
        if self.review.is_none() && (service.is_some() || (inherited.is_none() && !self.damaged.contains_key(key))) {
            return None;
        }
        let mut plan = service.map(|service| service.plan.clone()).unwrap_or_default();
        for (member, copy) in &mut plan.copies {
            if let Some(ahead) = service?.reports.get(member).filter(|it| it.report.revision > copy.revision) {
                (copy.revision, copy.rebuild) = (record.revision, ahead.rebuild);
            }
        }
        let is_selected = |labels| record.spec.placement.member_selector.matches(labels);
        for (name, member) in self.members.by_name.iter().filter(|(_, member)| is_selected(&member.record.labels)) {
            let Some(stray) = member.strays.get(key) else { continue };
            let backends = inherited.iter().flat_map(|route| &route.backends);
            let mut primaries = backends.filter(|backend| backend.tier() == Tier::Primary).peekable();
            let has_served = stray.backend.is_some();
            let is_active = has_served && (primaries.peek().is_none() || primaries.any(|it| it.member == *name));
            let copy = PlannedCopy {
                role: if is_active { Role::Active } else { Role::Standby },
                revision: record.revision,
                capacity_percent: stray.capacity_percent.min(100),
                address: stray.backend.as_ref().map(|backend| backend.address.clone()),
                rebuild: stray.rebuild,
                has_served,
                proven: true,
                ..PlannedCopy::default()
            };
            plan.copies.entry(name.clone()).or_insert(copy);
        }
        Some(plan)
    }

    /// For the members that had not been heard when their services were applied.
    pub(super) fn catch_up_all(&mut self, changes: &mut Changes) {
        let applied = self.services.iter().filter(|(_, service)| {
            let newest = service.catalog.revisions().get(&service.record.revision);
            newest.is_some_and(|revision| revision.created >= self.root.epoch_began)
        });
        let plans: Vec<_> =
            applied.filter_map(|(key, it)| Some((key.clone(), self.caught_up(key, &it.record)?))).collect();
        for (key, plan) in plans {
            changes.put(&key, &plan);
            self.replace_plan(&key, plan);
        }
    }

    /// Outside the planner, and so with the room that it takes.
    pub(super) fn replace_plan(&mut self, key: &ObjectKey, plan: Plan) {
        let Some(service) = self.services.get_mut(key) else { return };
        self.view.reserve(service.desired(key), &service.plan, &plan);
        service.plan = plan;
    }

    pub fn differences(&self) -> ListDifferencesResponse {
        let mut differences = Vec::new();
        let mut add = |key: Option<&ObjectKey>, member: &str, reason: &str, message: String| {
            let (service, member, reason) = (key.and_then(service_ref), member.to_owned(), reason.to_owned());
            differences.push(Difference { service, member, reason, message });
        };
        for (name, member) in &self.members.by_name {
            if !member.has_reported || self.view.members.get(name).is_some_and(|it| it.presence != Presence::Live) {
                add(None, name, "NotHeard", "what runs there is not known".to_owned());
                continue;
            }
            for (key, stray) in &member.strays {
                add(
                    Some(key),
                    name,
                    "UnknownCopy",
                    format!("revision {} runs there, and is left alone", stray.revision),
                );
            }
            for (key, service) in member.services.iter().filter_map(|key| self.services.get_key_value(key)) {
                let Some(copy) = service.plan.copies.get(name) else { continue };
                let (reason, message) = match service.report(name).filter(|report| report.revision > 0) {
                    Some(_) if copy.removing || copy.role == Role::Draining => {
                        ("ToBeRemoved", "it runs, and the plan is to delete it".to_owned())
                    }
                    None => ("MissingCopy", format!("the plan has it as {}, but it is not there", copy.role.as_str())),
                    Some(it) if it.revision != copy.revision => (
                        "OtherRevision",
                        format!("it runs revision {}, and the plan is for {}", it.revision, copy.revision),
                    ),
                    Some(it) if it.capacity_percent != copy.capacity_percent => (
                        "OtherCapacity",
                        format!("it runs at {}%, and the plan is for {}%", it.capacity_percent, copy.capacity_percent),
                    ),
                    Some(_) => continue,
                };
                add(Some(key), name, reason, message);
            }
        }
        for (_, it) in self.clusters(|_| self.review.is_some()) {
            let order = if it.state == "deleting" {
                "it is deleted if it is still there"
            } else {
                "it is created if it is not there"
            };
            add(
                Some(&ObjectKey::new(it.namespace, it.name).as_pinned()),
                &it.member,
                "PinnedCluster",
                order.to_owned(),
            );
        }
        for (key, route) in &self.inherited {
            for rayfleet_proto::Backend { member, address, .. } in &route.backends {
                add(
                    Some(key),
                    member,
                    "InheritedRoute",
                    format!("{address} stays routed, for {}", route.hosts.join(", ")),
                );
            }
        }
        ListDifferencesResponse { in_review: self.review.is_some(), differences }
    }
}
