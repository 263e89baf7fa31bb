//! Runs the planner on the services that need it, stores what changed, and publishes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use rayfleet_planner::{self as planner, Desired, Observed, ObservedCopy, Outcome, Plan, Probe, Report, Time};
use rayfleet_probe::{Address, Prober};
use rayfleet_proto::{CopyReport, Instruction};
use rayfleet_resources::names::ObjectKey;

use super::{
    Coordinator, Stale,
    service::{Service, revision_id},
    status,
};
use crate::{
    clock,
    store::{
        self, Changes,
        records::{RevisionRecord, ServiceRecord},
    },
};

/// What each service waits for, so that an event leads only to the services that it concerns.
#[derive(Default)]
pub struct Agenda {
    pub(super) stale: Arc<Stale>,
    pub waiting_for_members: BTreeSet<ObjectKey>,
    pub waiting_for_gateways: BTreeSet<ObjectKey>,
    timers: BTreeSet<(Time, ObjectKey)>,
}

impl Agenda {
    pub fn fire_timers(&mut self, now: Time) {
        while self.timers.first().is_some_and(|(at, _)| *at <= now) {
            self.stale.extend(self.timers.pop_first().map(|(_, key)| key));
        }
    }
}

fn include(set: &mut BTreeSet<ObjectKey>, key: &ObjectKey, is_included: bool) {
    if is_included {
        set.insert(key.clone());
    } else {
        set.remove(key);
    }
}

fn read_report(report: &CopyReport) -> Report {
    let was_refused =
        report.conditions.iter().any(|condition| condition.r#type == "Applied" && condition.status == "False");
    let has_failed = report.applications.values().any(|app| matches!(&*app.status, "DEPLOY_FAILED" | "UNHEALTHY"));
    Report {
        gone: report.gone,
        revision: report.revision,
        capacity_percent: report.capacity_percent,
        settled: report.settled,
        serving: report.serving,
        failed: was_refused || has_failed,
        address: report.address.parse::<Address>().ok().map(|address| address.to_string()),
    }
}

impl Service {
    fn is_finished(&self, plan: &Plan) -> bool {
        self.record.deleted.is_some() && plan.copies.is_empty()
    }

    fn needs_revision(&self, plan: &Plan, number: u32) -> bool {
        !self.is_finished(plan)
            && (number == self.record.revision || plan.copies.values().any(|copy| copy.revision == number))
    }

    fn stage(&self, key: &ObjectKey, plan: &Plan, changes: &mut Changes) {
        if self.is_finished(plan) {
            changes.delete::<ServiceRecord>(key);
            changes.delete::<Plan>(key);
        } else if *plan != self.plan {
            changes.put(key, plan);
        }
        for number in self.revisions.keys().filter(|number| !self.needs_revision(plan, **number)) {
            changes.delete::<RevisionRecord>(revision_id(key, *number));
        }
    }
}

impl Coordinator {
    /// All stale services share one transaction, so that a member's death costs one disk sync and not hundreds.
    pub(super) async fn replan(&mut self) -> Result<(), store::Error> {
        let stale = mem::take(&mut *self.agenda.stale.keys.lock());
        if stale.is_empty() {
            return Ok(());
        }
        let now = clock::now();
        let mut changes = Changes::default();
        let mut outcomes = Vec::new();
        for key in stale {
            self.aim_probers(&key);
            let Some(service) = self.services.get(&key) else { continue };
            let record = &service.record;
            let desired = Desired { spec: &record.spec, revision: record.revision, deleting: record.deleted.is_some() };
            let outcome = planner::plan(desired, &service.plan, &self.members.view, &self.observe(&key, service), now);
            service.stage(&key, &outcome.plan, &mut changes);
            outcomes.push((key, outcome));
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
            let is_late = self.members.get_mut(member).is_some_and(|member| member.is_late);
            let Some(address) = copy.serving_address().filter(|_| is_late || !copy.reached) else { continue };
            let prober = running.remove(member).filter(|(probed, _)| probed == address).or_else(|| {
                let (stale, key) = (self.agenda.stale.clone(), key.clone());
                let prober = Prober::start(self.dialer, address.parse().ok()?, move || stale.extend([key.clone()]));
                Some((address.to_owned(), prober))
            });
            service.probers.extend(prober.map(|prober| (member.clone(), prober)));
        }
    }

    fn observe(&self, key: &ObjectKey, service: &Service) -> Observed {
        let copies = service.plan.copies.iter().map(|(member, copy)| {
            let mut probes = self.gateways.probes_of(key, member, copy.serving_address());
            probes.extend(service.probers.get(member).map(|(_, prober)| {
                let liveness = prober.liveness();
                Probe { by_gateway: false, answers: liveness.answers(), ever_answered: liveness.ever_answered }
            }));
            let report = service.reports.get(member).map(read_report);
            (member.clone(), ObservedCopy { report, probes, has_requests: self.gateways.have_requests_on(key, member) })
        });
        Observed {
            copies: copies.collect(),
            route_acknowledged: self.gateways.all_acknowledged(service.route_generation),
        }
    }

    fn publish(&mut self, outcomes: Vec<(ObjectKey, Outcome)>, now: Time) {
        let generation = self.writer.latest_revision();
        let mut instructions: BTreeMap<String, Vec<(ObjectKey, Option<Instruction>)>> = BTreeMap::new();
        let (mut routes, mut statuses) = (Vec::new(), Vec::new());
        for (key, outcome) in outcomes {
            let Some(mut service) = self.services.remove(&key) else { continue };
            for member in service.plan.copies.keys().chain(outcome.plan.copies.keys()).collect::<BTreeSet<_>>() {
                let instruction = outcome.plan.copies.get(member).and_then(|copy| service.instruction(&key, copy));
                instructions.entry(member.clone()).or_default().push((key.clone(), instruction));
            }
            self.adopt(&key, &mut service, &outcome);
            let exists = !service.is_finished(&service.plan);
            let shown = self.statuses.get(&key);
            routes.push((key.clone(), exists.then(|| service.route(&key))));
            statuses
                .push((key.clone(), exists.then(|| status::describe(&key, &service, &outcome, shown.as_deref(), now))));
            if exists {
                self.services.insert(key, service);
            }
        }

        for key in self.routes.post(generation, routes) {
            if let Some(service) = self.services.get_mut(&key) {
                service.route_generation = generation;
                self.agenda.stale.extend([key]);
            }
        }
        for (name, changes) in instructions {
            let Some(member) = self.members.get_mut(&name) else { continue };
            changes.iter().for_each(|(key, instruction)| include(&mut member.services, key, instruction.is_some()));
            member.instructions.post(generation, changes);
        }
        self.statuses.post(generation, statuses);
    }

    /// Takes a stored plan into memory, and lets go of what it no longer needs.
    fn adopt(&mut self, key: &ObjectKey, service: &mut Service, outcome: &Outcome) {
        let plan = &outcome.plan;
        if *plan != service.plan {
            status::log_decisions(key, &service.plan, outcome);
            service.plan = plan.clone();
            self.agenda.stale.extend([key.clone()]);
        }
        let mut revisions = mem::take(&mut service.revisions);
        revisions.retain(|number, _| service.needs_revision(plan, *number));
        service.revisions = revisions;
        service.reports.retain(|member, _| plan.copies.contains_key(member));
        self.gateways.keep_probes(key, |member| plan.copies.get(member).is_some_and(|copy| copy.route().is_some()));

        let agenda = &mut self.agenda;
        if let Some(at) = mem::replace(&mut service.replan_at, outcome.replan_at) {
            agenda.timers.remove(&(at, key.clone()));
        }
        agenda.timers.extend(outcome.replan_at.map(|at| (at, key.clone())));
        let exists = !service.is_finished(plan);
        include(&mut agenda.waiting_for_members, key, exists && !outcome.summary.placed.holds);
        include(
            &mut agenda.waiting_for_gateways,
            key,
            exists && !self.gateways.all_acknowledged(service.route_generation),
        );
    }
}
