//! Questions that the real planner answers without changing anything.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::{self as planner, Fate, Plan, Rehearsal};
use rayfleet_proto::{
    AppliedService, ExplainServiceResponse, ListRevisionsResponse, MemberExplanation, RevisionSummary, ServiceFate,
    WhatIfResponse,
};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::{Coordinator, decisions, not_found, service::Service, service_ref, status};
use crate::{clock, store::records::ServiceRecord};

/// A dry run plans again after assuming the objects that it asked for, which may lead to asking for more.
const PREVIEW_ROUNDS: usize = 3;

impl Coordinator {
    pub fn revisions(&self, key: &ObjectKey) -> Result<ListRevisionsResponse, Status> {
        let Service { record, plan, catalog, .. } = &**self.services.get(key).ok_or_else(|| not_found(key))?;
        let revisions = catalog.revisions().iter().map(|(&revision, stored)| {
            let failure = plan.revisions.failures.get(&revision);
            let failure =
                failure.filter(|failure| revision != record.revision || failure.generation == record.generation);
            let state = match failure {
                Some(_) => "Failed",
                None if plan.revisions.good == Some(revision) => "Good",
                None if revision == record.revision => "Wanted",
                None => "Superseded",
            };
            let members = plan.copies.iter().filter(|(_, copy)| copy.revision == revision);
            RevisionSummary {
                revision,
                create_time: Some(clock::timestamp(stored.created)),
                state: state.to_owned(),
                message: failure.map(|failure| failure.cause.clone()).unwrap_or_default(),
                members: members.map(|(member, _)| member.clone()).collect(),
            }
        });
        Ok(ListRevisionsResponse { revisions: revisions.collect() })
    }

    pub fn explain(&self, key: &ObjectKey) -> Result<ExplainServiceResponse, Status> {
        let (service, now) = (self.services.get(key).ok_or_else(|| not_found(key))?, clock::now());
        let (observed, prefer) = (self.observe(key, service), &service.record.spec.placement.prefer);
        let standing = |member: &String| match prefer.iter().position(|name| name == member) {
            Some(index) => format!("it is number {} in prefer", index + 1),
            None => "it is ranked by spread and load".to_owned(),
        };
        let copies = service.plan.copies.iter().map(|(member, copy)| MemberExplanation {
            member: member.clone(),
            role: copy.role.as_str().to_owned(),
            reason: format!("{:?}", copy.evicted.unwrap_or(copy.reason)),
            message: format!("{}; {}", standing(member), decisions::evidence(member, &observed, &self.view, now)),
        });
        let others = planner::explain(service.desired(key), &service.plan, &self.view, &observed, now).into_iter();
        let others = others.map(|(member, obstacle)| MemberExplanation {
            reason: obstacle.as_ref().map_or("Candidate", planner::Obstacle::reason).to_owned(),
            message: obstacle
                .map_or_else(|| format!("it could take a copy; {}", standing(&member)), |it| it.to_string()),
            role: String::new(),
            member,
        });
        let conditions = self.statuses.get(key).and_then(|shown| Some(shown.status.as_ref()?.conditions.clone()));
        Ok(ExplainServiceResponse {
            members: copies.chain(others).collect(),
            conditions: conditions.unwrap_or_default(),
        })
    }

    pub(super) fn preview(&self, records: BTreeMap<ObjectKey, ServiceRecord>, applied: &mut [AppliedService]) {
        let (mut view, now) = (self.view.clone(), clock::now());
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_cached_key(|(_, record)| planner::turn(&record.spec));
        for (key, record) in records {
            let (mut service, existing) = (Service::new(record), self.services.get(&key));
            service.catalog =
                existing.map_or(&service.catalog, |existing| &existing.catalog).with(&service.record, now);
            service.reports = existing.map(|existing| existing.reports.clone()).unwrap_or_default();
            let before = existing.map(|existing| existing.plan.clone()).unwrap_or_default();
            let mut observed = existing.map(|existing| self.observe(&key, existing)).unwrap_or_default();
            let mut outcome = planner::plan(service.desired(&key), &before, &view, &observed, now);
            for _ in 0..PREVIEW_ROUNDS {
                for (member, asked) in outcome.checks {
                    let known = observed.dependencies.entry(member).or_default();
                    asked.into_iter().for_each(|dependency| _ = known.entry(dependency).or_insert(true));
                }
                outcome = planner::plan(service.desired(&key), &before, &view, &observed, now);
            }
            view.reserve(service.desired(&key), &before, &outcome.plan);
            if let Some(applied) = applied.iter_mut().find(|applied| applied.service == service_ref(&key)) {
                let mut proposed = status::describe(&key, &service, &outcome, &view.rooms, None, now).whole();
                (applied.preview, applied.proposed) = (proposed.status.take(), Some(Box::new(proposed)));
            }
        }
    }

    pub fn what_if(&self, lose: &[String]) -> Result<WhatIfResponse, Status> {
        let mut lost = BTreeSet::new();
        for choice in lose {
            let is_chosen = |(name, member): &(&str, &planner::Member)| match choice.split_once('=') {
                Some((label, value)) => member.labels.get(label).is_some_and(|own| own == value),
                None => name == choice,
            };
            let chosen: Vec<_> = self.view.members.iter().filter(is_chosen).map(|(name, _)| name.to_owned()).collect();
            if chosen.is_empty() {
                return Err(Status::not_found(format!("no member matches {choice:?}")));
            }
            lost.extend(chosen);
        }
        let loses_gateways = self.view.gateways_in.as_ref().is_some_and(|host| lost.contains(host));
        let is_hit =
            |service: &Service| loses_gateways || service.plan.copies.keys().any(|member| lost.contains(member));
        let keys = self.services.iter().filter(|(_, service)| is_hit(service)).map(|(key, _)| key).collect();
        let services = self.rehearse(&lost, &keys).into_iter().map(|(key, rehearsal)| {
            let before = self.services.get(&key).map(|service| &service.plan);
            describe_fate(&key, before.unwrap_or(&Plan::default()), rehearsal)
        });
        Ok(WhatIfResponse { services: services.collect(), lost_members: lost.into_iter().collect() })
    }
}

fn describe_fate(key: &ObjectKey, before: &Plan, Rehearsal { fate, plan, unplaced, .. }: Rehearsal) -> ServiceFate {
    let survives = !matches!(fate, Fate::Down(_));
    let (reason, message) = match fate {
        Fate::Unaffected => ("Unaffected", "its traffic goes elsewhere".to_owned()),
        Fate::TakenOver(member) => ("TakenOver", format!("{member} would serve at once")),
        Fate::Woken(member) => ("Woken", format!("{member} would start its replicas")),
        Fate::Restarted(member) => ("Restarted", format!("a new copy would start in {member}")),
        Fate::Down(refusal) => (refusal.reason, refusal.message),
    };
    ServiceFate {
        service: service_ref(key),
        survives,
        reason: reason.to_owned(),
        message,
        new_copies: plan.copies.into_keys().filter(|member| !before.copies.contains_key(member)).collect(),
        unplaced: unplaced.map(|refusal| refusal.message).unwrap_or_default(),
    }
}
