//! An operator's orders.

use std::collections::BTreeMap;

use rayfleet_planner::command::{self, Command};
use rayfleet_proto::{RemoveMemberResponse, UndoRolloutResponse};
use rayfleet_resources::{fleet::FleetService, names::ObjectKey};
use tonic::Status;

use super::{
    Coordinator,
    apply::{Claim, next_record},
    members::no_member,
    not_found,
    service::Service,
    service_ref,
};
use crate::{
    clock,
    store::records::{MemberRecord, MemberUse, ServiceRecord, SettingsRecord},
};

impl Coordinator {
    fn living(&self, key: &ObjectKey) -> Result<&Service, Status> {
        match self.services.get(key) {
            Some(service) if service.record.deleted.is_none() => Ok(service),
            Some(_) => Err(Status::failed_precondition(format!("{key} is being deleted"))),
            None => Err(not_found(key)),
        }
    }

    pub async fn set_member_use(&mut self, name: String, usage: MemberUse) -> Result<(), Status> {
        let record =
            MemberRecord { usage, ..self.members.get_mut(&name).ok_or_else(|| no_member(&name))?.record.clone() };
        let mut changes = self.order(None, &name, &format!("Member{usage:?}"), "");
        changes.put(&name, &record);
        self.writer.commit(changes).await?;
        self.members.get_mut(&name).into_iter().for_each(|member| member.record.usage = usage);
        self.refresh_member(&name);
        Ok(self.replan().await?)
    }

    pub async fn remove_member(&mut self, name: String) -> Result<RemoveMemberResponse, Status> {
        self.has_ended = self.unreadable_members.contains(&name);
        if !self.has_ended {
            self.members.get_mut(&name).ok_or_else(|| no_member(&name))?;
        }
        let mut changes = self.order(None, &name, "MemberRemoved", "");
        changes.delete::<MemberRecord>(&name);
        self.forget_clusters_in(&name, &mut changes);
        self.change_trust(changes, self.credentials_of(&name), None).await?;
        let services = self.members.by_name.remove(&name).map(|member| member.services).unwrap_or_default();
        self.view.members.remove(&name);
        self.view.rooms.forget(&name);
        // It may have been among those whose silence held every service back.
        self.note_change_for_all();
        self.agenda.note_change_of_members();
        self.replan().await?;
        Ok(RemoveMemberResponse { left_running: services.iter().filter_map(service_ref).collect() })
    }

    pub async fn set_frozen(&mut self, frozen: bool) -> Result<(), Status> {
        let mut changes = self.order(None, "", if frozen { "Frozen" } else { "Unfrozen" }, "");
        if !frozen && self.review.is_some() {
            self.catch_up_all(&mut changes);
            self.review = None;
        }
        changes.put("fleet", &SettingsRecord { frozen, review: self.review });
        self.writer.commit(changes).await?;
        self.view.is_frozen = frozen;
        self.post_all_clusters();
        self.note_change_for_all();
        self.agenda.note_change_of_members();
        Ok(self.replan().await?)
    }

    pub async fn obey(&mut self, key: ObjectKey, command: Command) -> Result<(), Status> {
        let service = self.living(&key)?;
        let (desired, observed) = (service.desired(&key), self.observe(&key, service));
        let plan = command::obey(&command, desired, &service.plan, &self.view, &observed, clock::now())
            .map_err(|refusal| Status::failed_precondition(format!("{key} cannot move: {}", refusal.message)))?;
        let reason = if matches!(command, Command::FailBack) { "FailbackOrdered" } else { "FailoverOrdered" };
        let mut changes = self.order(Some(&key), "", reason, "");
        changes.put(&key, &plan);
        self.writer.commit(changes).await?;
        self.services.entry(key.clone()).and_modify(|service| {
            service.plan = plan;
            service.trace.begin();
        });
        Ok(self.replan_through(vec![key]).await?)
    }

    pub async fn set_paused(&mut self, key: ObjectKey, paused: bool) -> Result<(), Status> {
        let record = ServiceRecord { paused, ..ServiceRecord::clone(&self.living(&key)?.record) };
        let changes = self.order(Some(&key), "", if paused { "RolloutPaused" } else { "RolloutResumed" }, "");
        self.store_services(changes, BTreeMap::from([(key, record)])).await
    }

    pub async fn undo(&mut self, key: ObjectKey, asked: u32) -> Result<UndoRolloutResponse, Status> {
        let Service { record, plan, catalog, .. } = self.living(&key)?;
        Claim::default().check(&key, Some(record))?;
        let is_fallback = |number: &u32| *number < record.revision && !plan.revisions.failures.contains_key(number);
        let number = (Some(asked).filter(|asked| *asked > 0))
            .or(plan.revisions.good.filter(|good| *good != record.revision))
            .or_else(|| catalog.revisions().keys().copied().rfind(is_fallback))
            .ok_or_else(|| Status::failed_precondition(format!("{key} has no earlier revision that did not fail")))?;
        let revision = catalog.revisions().get(&number);
        let revision = revision.ok_or_else(|| Status::not_found(format!("revision {number} of {key} is not kept")))?;

        let ServiceRecord { labels, annotations, mut spec, .. } = ServiceRecord::clone(record);
        spec.set_revision(revision.contents.clone());
        let service = FleetService { key: key.clone(), labels, annotations, spec };
        service
            .problems()
            .into_result()
            .map_err(|problems| Status::failed_precondition(format!("{key}: {problems}")))?;
        // A paused rollout would never bring it back.
        let record = ServiceRecord { paused: false, ..next_record(Some(record), service, record.adopt) };
        let response = UndoRolloutResponse { restored_revision: number, generation: record.generation };
        let changes = self.order(Some(&key), "", "RolloutUndone", format!("to the contents of revision {number}"));
        self.store_services(changes, BTreeMap::from([(key, record)])).await?;
        Ok(response)
    }
}
