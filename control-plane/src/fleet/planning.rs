//! Runs the planner on the services that need it, stores what changed, and publishes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use rayfleet_planner::{self as planner, Outcome, Plan, Role, Time};
use rayfleet_probe::Prober;
use rayfleet_resources::names::ObjectKey;

use super::{
    Coordinator,
    agenda::Queue,
    decisions,
    service::{Service, revision_id},
    status,
    trace::Traced,
};
use crate::{
    clock,
    store::{
        self, Changes,
        records::{RevisionRecord, ServiceRecord},
    },
};

/// So many of a service's newest revisions are kept, beside those that are in use.
const HISTORY: u32 = 10;
const SLICE: Duration = Duration::from_millis(200);

fn include<K: Ord + Clone>(set: &mut BTreeSet<K>, key: &K, is_included: bool) {
    if is_included {
        set.insert(key.clone());
    } else {
        set.remove(key);
    }
}

impl Service {
    fn is_finished(&self, plan: &Plan) -> bool {
        self.record.deleted.is_some() && plan.copies.is_empty()
    }

    fn needs_revision(&self, plan: &Plan, number: u32) -> bool {
        !self.is_finished(plan)
            && (number + HISTORY > self.record.revision || self.revisions_in_use(plan).contains(&number))
    }

    fn stage(&self, key: &ObjectKey, plan: &Plan, changes: &mut Changes) {
        if self.is_finished(plan) {
            changes.delete::<ServiceRecord>(key);
            changes.delete::<Plan>(key);
        } else if *plan != self.plan {
            changes.put(key, plan);
        }
        for number in self.catalog.revisions().keys().filter(|number| !self.needs_revision(plan, **number)) {
            changes.delete::<RevisionRecord>(revision_id(key, *number));
        }
    }
}

impl Coordinator {
    pub(super) fn note_change_for_all(&self) {
        self.agenda.stale.extend(self.services.keys().cloned());
    }

    /// All that are stale.
    pub(super) async fn replan(&mut self) -> Result<(), store::Error> {
        self.replan_while(|_| true).await
    }

    /// These, and those whose turn comes before theirs.
    pub(super) async fn replan_through(&mut self, mut keys: Vec<ObjectKey>) -> Result<(), store::Error> {
        for (key, service) in keys.iter().filter_map(|key| self.services.get_key_value(key)) {
            self.agenda.queue.push_ahead(key.clone(), planner::turn(&service.record.spec));
        }
        self.replan_while(|queue| {
            while keys.pop_if(|key| !queue.contains(key)).is_some() {}
            !keys.is_empty()
        })
        .await
    }

    /// Until heartbeats and calls must have their turn.
    pub(super) async fn replan_a_slice(&mut self) -> Result<(), store::Error> {
        let started = Instant::now();
        self.replan_while(|_| started.elapsed() < SLICE).await
    }

    /// They share one transaction, so that a member's death costs one disk sync and not hundreds.
    async fn replan_while(&mut self, mut goes_on: impl FnMut(&Queue) -> bool) -> Result<(), store::Error> {
        self.agenda.line_up(|key| self.services.get(key).map(|service| planner::turn(&service.record.spec)));
        if self.agenda.queue.is_empty() {
            return Ok(());
        }
        let now = clock::now();
        let mut changes = Changes::default();
        let (mut outcomes, mut spans) = (Vec::new(), Vec::new());
        while goes_on(&self.agenda.queue)
            && let Some(key) = self.agenda.queue.pop()
        {
            self.aim_probers(&key);
            let Some(service) = self.services.get(&key) else { continue };
            let (desired, observed) = (service.desired(&key), self.observe(&key, service));
            let outcome = planner::plan(desired, &service.plan, &self.view, &observed, now);
            let has_moved_room = self.view.take_in(desired, &service.plan, &outcome);
            if has_moved_room {
                self.agenda.note_change_of_room();
            }
            if has_moved_room || outcome.plan != service.plan {
                let members = service.plan.copies.keys().chain(outcome.plan.copies.keys());
                members.for_each(|member| self.agenda.rehearsals.note_change_in(member));
            }
            let decisions = decisions::between(&key, &service.plan, &outcome, &observed, &self.view, now);
            service.stage(&key, &outcome.plan, &mut changes);
            let trace = self.services.get_mut(&key).map(|service| &mut service.trace);
            spans.extend(trace.and_then(|trace| trace.note(&key, &decisions, outcome.summary.phase, now)));
            decisions.into_iter().for_each(|event| self.events.stage(&mut changes, event));
            outcomes.push((key, outcome));
        }
        if !self.agenda.queue.is_empty() {
            self.agenda.stale.added.notify_one();
        }
        self.writer.commit(changes).await?;
        self.publish(outcomes, now);
        Ok(())
    }

    /// The control plane probes only an address that nobody has reached yet, and the copies of a late member.
    fn aim_probers(&mut self, key: &ObjectKey) {
        let Some(service) = self.services.get_mut(key) else { return };
        let mut running = mem::take(&mut service.probers);
        for (member, copy) in &service.plan.copies {
            let known = self.members.by_name.get(member);
            let is_late = known.is_some_and(|member| member.is_late);
            let Some(address) = copy.serving_address().filter(|_| is_late || !copy.reached) else { continue };
            let prober = running.remove(member).filter(|(probed, _)| probed == address).or_else(|| {
                let (stale, key) = (self.agenda.stale.clone(), key.clone());
                let neighbours = known.map(|member| member.neighbours.clone()).unwrap_or_default();
                let prober = Prober::start(self.dialer.clone(), address.parse().ok()?, neighbours, move || {
                    stale.extend([key.clone()])
                });
                Some((address.to_owned(), prober))
            });
            service.probers.extend(prober.map(|prober| (member.clone(), prober)));
        }
    }

    fn publish(&mut self, outcomes: Vec<(ObjectKey, Outcome)>, now: Time) {
        let generation = self.writer.latest_revision();
        let mut instructions = BTreeMap::<String, Vec<_>>::new();
        let (mut routes, mut statuses) = (Vec::new(), Vec::new());
        for (key, outcome) in outcomes {
            let Some(mut service) = self.services.remove(&key) else { continue };
            let mut concerned: BTreeSet<_> = service.plan.copies.keys().chain(service.checks.keys()).cloned().collect();
            self.adopt(&key, &mut service, &outcome);
            concerned.extend(service.plan.copies.keys().chain(service.checks.keys()).cloned());
            for name in concerned {
                let Some(member) = self.members.get_mut(&name) else { continue };
                include(&mut member.services, &key, service.plan.copies.contains_key(&name));
                // What a restored store would order may long have been overtaken.
                let order = service.order(&name, &member.record.labels).filter(|_| self.review.is_none());
                let order = order.map(|value| Traced { value, traceparent: service.trace.latest.clone() });
                instructions.entry(name).or_default().push((key.clone(), order));
            }
            let exists = !service.is_finished(&service.plan);
            let shown = self.statuses.get(&key);
            routes.push(key.clone());
            statuses.push((
                key.clone(),
                exists.then(|| status::describe(&key, &service, &outcome, &self.view.rooms, shown.as_deref(), now)),
            ));
            if exists {
                self.services.insert(key, service);
            }
        }

        self.post_routes(routes);
        self.note_stray_news();
        for (name, changes) in instructions {
            let Some(member) = self.members.get_mut(&name) else { continue };
            member.instructions.post(generation, changes);
        }
        self.statuses.post(generation, statuses);
    }

    /// Takes a stored plan into memory, and lets go of what it no longer needs.
    fn adopt(&mut self, key: &ObjectKey, service: &mut Service, outcome: &Outcome) {
        let plan = &outcome.plan;
        if *plan != service.plan {
            let keeps_revision = |member: &String| {
                plan.copies.get(member).map(|it| it.revision) == service.plan.copies.get(member).map(|it| it.revision)
            };
            service
                .tallies
                .retain(|member, _| keeps_revision(member) && plan.revisions.good == service.plan.revisions.good);
            service.plan = plan.clone();
            self.agenda.stale.extend([key.clone()]);
        }
        let obsolete: Vec<_> =
            service.catalog.revisions().keys().copied().filter(|it| !service.needs_revision(plan, *it)).collect();
        obsolete.into_iter().for_each(|number| service.catalog.remove(number));
        let in_use = service.revisions_in_use(plan);
        service.catalog.forget_variants(|number| in_use.contains(&number));
        service.checks =
            outcome.checks.iter().map(|(member, asked)| (member.clone(), asked.iter().cloned().collect())).collect();
        service.dependencies.retain(|member, found| {
            let asked = outcome.checks.get(member);
            found.retain(|dependency, _| asked.is_some_and(|asked| asked.contains(dependency)));
            !found.is_empty()
        });
        service.reports.retain(|member, _| plan.copies.contains_key(member));
        service.crowded_out.retain(|member, _| plan.copies.get(member).is_some_and(|copy| copy.role == Role::Active));
        self.gateways.keep_probes(key, |member| plan.copies.get(member).is_some_and(|copy| copy.route().is_some()));

        let agenda = &mut self.agenda;
        if let Some(at) = mem::replace(&mut service.replan_at, outcome.replan_at) {
            agenda.timers.remove(&(at, key.clone()));
        }
        agenda.timers.extend(outcome.replan_at.map(|at| (at, key.clone())));
        let exists = !service.is_finished(plan);
        include(&mut agenda.waiting_for_members, key, exists && outcome.waits_for_members);
        let awaited = (service.route_generation, key.clone());
        include(&mut agenda.waiting_for_gateways, &awaited, exists && !self.gateways.all_acknowledged(awaited.0));
    }
}
