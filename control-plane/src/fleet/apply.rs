//! Changes to what users want.

use std::collections::BTreeMap;

use rayfleet_proto::{AppliedService, ApplyServicesResponse};
use rayfleet_resources::{
    fleet::{FleetService, FleetServiceSpec},
    manifest::Input,
    names::ObjectKey,
};
use tonic::Status;

use super::{
    Coordinator,
    service::{Service, revision_id},
    service_ref,
};
use crate::{
    clock,
    store::{
        Changes,
        records::{RevisionRecord, ServiceRecord},
    },
};

fn revision_of(spec: &FleetServiceSpec) -> RevisionRecord {
    RevisionRecord { ray_service: spec.ray_service.json.clone(), config_maps: spec.config_maps.clone() }
}

/// A tombstone counts as `before` too: members may still hold its revisions, so the numbers go on.
fn next_record(before: Option<&ServiceRecord>, service: FleetService, adopt: bool) -> ServiceRecord {
    let FleetService { labels, annotations, spec, .. } = service;
    let (generation, revision, created) = before.map_or((1, 1, clock::now()), |before| {
        let is_new_generation = before.spec != spec || before.deleted.is_some();
        let is_new_revision = revision_of(&before.spec) != revision_of(&spec);
        (before.generation + u32::from(is_new_generation), before.revision + u32::from(is_new_revision), before.created)
    });
    ServiceRecord { labels, annotations, spec, generation, revision, created, adopt, deleted: None }
}

impl Coordinator {
    pub async fn apply(&mut self, input: Input, adopt: bool) -> Result<ApplyServicesResponse, Status> {
        let mut response = ApplyServicesResponse { services: Vec::new(), warnings: input.notices };
        let mut changed = BTreeMap::new();
        let mut changes = Changes::default();
        for submitted in input.services {
            let key = submitted.service.key.clone();
            let before = self.services.get(&key).map(|service| &service.record);
            let alive = before.filter(|record| record.deleted.is_none());
            let service = submitted.merged_into(alive.map(|record| &record.spec));
            service
                .problems()
                .into_result()
                .map_err(|problems| Status::invalid_argument(format!("{key}: {problems}")))?;
            response.warnings.extend(service.warnings());

            let record = next_record(before, service, adopt);
            let is_unchanged = before == Some(&record);
            let outcome = match alive {
                None => "created",
                Some(_) if is_unchanged => "unchanged",
                Some(_) => "configured",
            };
            let generation = record.generation;
            response.services.push(AppliedService { service: service_ref(&key), outcome: outcome.into(), generation });
            if !is_unchanged {
                changes.put(&key, &record);
                if before.is_none_or(|before| before.revision != record.revision) {
                    changes.put(revision_id(&key, record.revision), &revision_of(&record.spec));
                }
                changed.insert(key, record);
            }
        }
        self.check_hosts(&changed)?;
        self.store_services(changes, changed).await?;
        Ok(response)
    }

    pub async fn delete(&mut self, key: ObjectKey) -> Result<(), Status> {
        let service = self.services.get(&key).ok_or_else(|| Status::not_found(format!("there is no service {key}")))?;
        if service.record.deleted.is_some() {
            return Ok(());
        }
        let tombstone = ServiceRecord { deleted: Some(clock::now()), ..service.record.clone() };
        let mut changes = Changes::default();
        changes.put(&key, &tombstone);
        self.store_services(changes, BTreeMap::from([(key, tombstone)])).await
    }

    async fn store_services(
        &mut self,
        changes: Changes,
        records: BTreeMap<ObjectKey, ServiceRecord>,
    ) -> Result<(), Status> {
        self.writer.commit(changes).await?;
        for (key, record) in records {
            tracing::info!(service = %key, record.generation, deleted = record.deleted.is_some(), "stored");
            let service = self.services.entry(key.clone()).or_insert_with(|| Service::new(record.clone()));
            service.revisions.entry(record.revision).or_insert_with(|| revision_of(&record.spec));
            service.record = record;
            self.agenda.stale.extend([key]);
        }
        // Before answering, so that the caller can read what it wrote.
        Ok(self.replan().await?)
    }

    fn check_hosts(&self, changed: &BTreeMap<ObjectKey, ServiceRecord>) -> Result<(), Status> {
        let mut claims = BTreeMap::new();
        let others = (self.services.iter().map(|(key, service)| (key, &service.record)))
            .filter(|(key, record)| record.deleted.is_none() && !changed.contains_key(key));
        for (key, record) in others.chain(changed) {
            for host in record.spec.hosts(key) {
                if let Some(owner) = claims.insert(host.clone(), key).filter(|owner| *owner != key) {
                    let message = format!("{key}: spec.traffic.hosts: {host} already belongs to {owner}");
                    return Err(Status::invalid_argument(message));
                }
            }
        }
        Ok(())
    }
}
