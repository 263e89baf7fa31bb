//! Changes to what users want.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::Presence;
use rayfleet_proto::{AppliedService, ApplyServicesResponse, Route};
use rayfleet_resources::{fleet::FleetService, manifest::Input, names::ObjectKey};
use tonic::Status;

use super::{
    Coordinator, not_found,
    service::{Service, revision_id},
    service_ref,
};
use crate::{
    clock,
    store::{
        Changes,
        records::{RevisionRecord, ServiceRecord, Source},
    },
};

/// A tombstone counts as `before` too: members may still hold its revisions, so the numbers go on.
pub(super) fn next_record(before: Option<&ServiceRecord>, service: FleetService, adopt: bool) -> ServiceRecord {
    let FleetService { labels, annotations, spec, .. } = service;
    let (generation, revision, created) = before.map_or((1, 1, clock::now()), |before| {
        let is_new_generation = before.spec != spec || before.deleted.is_some();
        let is_new_revision = before.spec.revision() != spec.revision();
        (before.generation + u32::from(is_new_generation), before.revision + u32::from(is_new_revision), before.created)
    });
    let paused = before.is_some_and(|before| before.paused && before.deleted.is_none());
    ServiceRecord {
        labels,
        annotations,
        spec,
        generation,
        revision,
        created,
        adopt,
        paused,
        orphan: false,
        deleted: None,
        source: before.map(|before| before.source.clone()).unwrap_or_default(),
        version: before.map_or(0, |before| before.version),
    }
}

/// Who asks for a change, and on what conditions.
#[derive(Default)]
pub struct Claim {
    pub source: Source,
    pub takes_over: bool,
    /// By `NAMESPACE/NAME`. An empty one means that there must be no such service.
    pub expected_versions: BTreeMap<String, String>,
}

impl Claim {
    pub(super) fn check(&self, key: &ObjectKey, existing: Option<&ServiceRecord>) -> Result<(), Status> {
        let version = existing.map(|record| record.version.to_string()).unwrap_or_default();
        match self.expected_versions.get(&key.to_string()).filter(|expected| **expected != version) {
            Some(expected) if expected.is_empty() => {
                return Err(Status::already_exists(format!("{key} exists already")));
            }
            Some(_) => return Err(Status::aborted(format!("{key} has changed since it was read; read it again"))),
            None => {}
        }
        let cause = match (existing.filter(|_| !self.takes_over).map(|record| &record.source), &self.source) {
            (Some(Source::Kubernetes(_)), Source::Api) => {
                "comes from the FleetService object of that name: change that, or pass --take-over"
            }
            (Some(Source::Api), Source::Kubernetes(_)) => {
                "comes from the rayfleet API: change it there, or annotate this object with rayfleet.dev/take-over=true"
            }
            _ => return Ok(()),
        };
        Err(Status::failed_precondition(format!("{key} {cause}")))
    }
}

impl Coordinator {
    pub async fn apply(
        &mut self,
        input: Input,
        claim: Claim,
        adopt: bool,
        is_dry_run: bool,
    ) -> Result<ApplyServicesResponse, Status> {
        let mut response = ApplyServicesResponse { services: Vec::new(), warnings: input.notices };
        let is_in_input = |name: &&String| input.services.iter().any(|it| it.service.key.to_string() == **name);
        if let Some(stranger) = claim.expected_versions.keys().find(|name| !is_in_input(name)) {
            return Err(Status::invalid_argument(format!(
                "expected_versions: {stranger:.140} is not in the manifests"
            )));
        }
        let mut changed = BTreeMap::new();
        for submitted in input.services {
            let key = submitted.service.key.clone();
            let before = self.services.get(&key).map(|service| &*service.record);
            if before.is_some_and(|record| record.orphan) {
                let cause = "is being orphaned: wait until its members have confirmed that, or remove those members";
                return Err(Status::failed_precondition(format!("{key} {cause}")));
            }
            let alive = before.filter(|record| record.deleted.is_none());
            claim.check(&key, alive)?;
            if claim.source != Source::Api {
                self.require_word_of_members(&key)?;
            }
            let service = submitted.merged_into(alive.map(|record| &record.spec));
            service
                .problems()
                .into_result()
                .map_err(|problems| Status::invalid_argument(format!("{key}: {problems}")))?;
            self.check_overrides(&service)?;
            response.warnings.extend(service.warnings());

            let mut record = ServiceRecord { source: claim.source.clone(), ..next_record(before, service, adopt) };
            if before.is_none_or(|before| before.revision != record.revision) {
                record.revision = record.revision.max(self.highest_reported_revision(&key) + 1);
            }
            let is_unchanged = before == Some(&record);
            let outcome = match alive {
                None => "created",
                Some(_) if is_unchanged => "unchanged",
                Some(_) => "configured",
            };
            let generation = record.generation;
            let applied = AppliedService {
                service: service_ref(&key),
                outcome: outcome.into(),
                generation,
                ..Default::default()
            };
            response.services.push(applied);
            if !is_unchanged || is_dry_run {
                changed.insert(key, record);
            }
        }
        self.hosts.check(&changed)?;
        if self.view.is_frozen && claim.source == Source::Api {
            response.warnings.push("the fleet is frozen, so no copy is placed or changed until it is unfrozen".into());
        }
        if is_dry_run {
            self.preview(changed, &mut response.services);
        } else {
            let mut changes = Changes::default();
            for (key, ServiceRecord { generation, revision, .. }) in &changed {
                let message = format!("generation {generation}, with revision {revision}");
                self.record_order(&mut changes, Some(key), "", "Applied", message);
            }
            self.store_services(changes, changed).await?;
        }
        Ok(response)
    }

    /// Where the store cannot be relied on, the copies say which revisions there are. A person can wait for that, but
    /// objects are applied as soon as a term begins.
    fn require_word_of_members(&self, key: &ObjectKey) -> Result<(), Status> {
        let is_damaged = self.damaged.contains_key(key);
        if !is_damaged && self.review.is_none() {
            return Ok(());
        }
        let is_silent =
            |name| self.view.members.get(name).is_some_and(|it| matches!(it.presence, Presence::Silent { .. }));
        let unheard = self.members.by_name.iter().filter(|(name, member)| !member.has_reported && !is_silent(name));
        match unheard.map(|(name, _)| name).chain(self.unreadable_members.iter().filter(|_| is_damaged)).next() {
            Some(name) => {
                Err(Status::failed_precondition(format!("{key} waits to hear what runs in the member {name}")))
            }
            None => Ok(()),
        }
    }

    fn check_overrides(&self, service: &FleetService) -> Result<(), Status> {
        if service.spec.overrides.is_empty() {
            return Ok(());
        }
        let (revision, mut checked) = (service.spec.revision(), BTreeSet::from([Vec::new()]));
        for (name, member) in
            self.view.members.iter().filter(|(_, it)| service.spec.placement.member_selector.matches(&it.labels))
        {
            let overrides = revision.overrides_for(&member.labels);
            if checked.insert(overrides.clone())
                && let Err(problems) = revision.variant(&overrides, &service.annotations)
            {
                return Err(Status::invalid_argument(format!(
                    "{}: in the member {name}: spec.{problems}",
                    service.key
                )));
            }
        }
        Ok(())
    }

    pub async fn delete(&mut self, key: ObjectKey, claim: Claim, orphan: bool) -> Result<(), Status> {
        if let Some(cause) = self.damaged.get(&key) {
            return Err(Status::failed_precondition(cause));
        }
        if !self.services.contains_key(&key) && self.inherited.contains_key(&key) && self.review.is_none() {
            let changes = self.order(Some(&key), "", "RouteDeleted", "its copies are left running");
            return Ok(self.store_inherited(changes, [(key, None)].into()).await?);
        }
        let record = &*self.services.get(&key).ok_or_else(|| not_found(&key))?.record;
        claim.check(&key, Some(record))?;
        match record.deleted {
            Some(_) if record.orphan == orphan => return Ok(()),
            Some(_) => {
                return Err(Status::failed_precondition(format!(
                    "{key} is already being deleted, and in the other way"
                )));
            }
            None if self.view.is_frozen => {
                return Err(Status::failed_precondition("the fleet is frozen: unfreeze it first"));
            }
            None => {}
        }
        let tombstone = ServiceRecord { deleted: Some(clock::now()), orphan, ..record.clone() };
        let mut changes = self.order(Some(&key), "", if orphan { "Orphaned" } else { "Deleted" }, "");
        self.inherited.remove(&key).iter().for_each(|_| changes.delete::<Route>(&key));
        self.store_services(changes, BTreeMap::from([(key, tombstone)])).await
    }

    /// For a FleetService object that is being deleted. `keeps_running` leaves its service as it is, but without a source.
    pub async fn lose_object(&mut self, key: ObjectKey, uid: String, keeps_running: bool) -> Result<(), Status> {
        let source = Source::Kubernetes(uid);
        if let Some(cause) = self.damaged.get(&key).filter(|_| !keeps_running) {
            return Err(Status::failed_precondition(cause));
        }
        let record = self.services.get(&key).map(|service| &*service.record);
        let Some(record) = record.filter(|it| it.source == source && it.deleted.is_none()).cloned() else {
            return Ok(());
        };
        if !keeps_running {
            return self.delete(key, Claim { source, ..Claim::default() }, false).await;
        }
        let changes =
            self.order(Some(&key), "", "SourceLost", "its object went with its namespace or its CRD; it keeps running");
        self.store_services(changes, BTreeMap::from([(key, ServiceRecord { source: Source::Orphaned, ..record })]))
            .await
    }

    pub(super) async fn store_services(
        &mut self,
        mut changes: Changes,
        mut records: BTreeMap<ObjectKey, ServiceRecord>,
    ) -> Result<(), Status> {
        let (now, mut plans) = (clock::now(), BTreeMap::new());
        for (key, record) in &mut records {
            // The epoch keeps a restored store from giving out a version a second time.
            record.version = (self.root.epoch << 32).wrapping_add(self.writer.latest_revision() + 1);
            changes.put(key, record);
            if let Some(plan) = self.caught_up(key, record) {
                changes.put(key, &plan);
                plans.insert(key.clone(), plan);
            }
            self.damaged.remove(key);
            if self.services.get(key).is_none_or(|before| before.record.revision != record.revision) {
                changes.put(
                    revision_id(key, record.revision),
                    &RevisionRecord { contents: record.spec.revision(), created: now },
                );
            }
        }
        self.writer.commit(changes).await?;
        let keys = records.keys().cloned().collect();
        for (key, record) in records {
            tracing::info!(service = %key, generation = record.generation, deleted = record.deleted.is_some(), "stored");
            self.hosts.replace(&key, self.services.get(&key).map(|before| &*before.record), &record);
            let service = self.services.entry(key.clone()).or_insert_with(|| Service::new(record.clone()).into());
            service.catalog = service.catalog.with(&record, now);
            // A revision that is tried again starts with a clean slate.
            service.tallies.retain(|_, _| service.record.generation == record.generation);
            service.record = record.into();
            service.plan.copies.keys().for_each(|member| self.agenda.rehearsals.note_change_in(member));
            service.trace.begin();
            plans.remove(&key).into_iter().for_each(|plan| self.replace_plan(&key, plan));
        }
        // Before answering, so that the caller can read what it wrote.
        Ok(self.replan_through(keys).await?)
    }
}
