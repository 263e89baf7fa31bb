//! An operator's commands for one service: failover, failback, and those of `rayfleet rollout`.

use rayfleet_planner::{
    Catalog,
    command::{self, Command, CommandRefusal},
};
use rayfleet_proto::UndoRolloutResponse;
use rayfleet_resources::{
    fleet::FleetService,
    names::{ObjectKey, RevisionNumber},
};

use super::apply::{
    check_overrides, check_quotas, next_record, plan_for_caller, put_record, skip_reported_revisions, store_record,
};
use crate::{
    core::{
        FleetData, Preconditions, Reply, Service,
        services::check_hosts,
        step::{Step, Subject},
        work_queue::Change,
    },
    error::{Error, Result},
    reasons::Action,
    store::records::{RevisionRecord, ServiceRecord},
};

fn require_undeleted<'a>(data: &'a FleetData, key: &ObjectKey) -> Result<&'a Service> {
    let service = data.services.require(key)?;
    if service.record.deleted.is_some() {
        return Err(Error::Precondition(format!("{key} is being deleted")));
    }
    Ok(service)
}

/// Carries out one of the planner's commands, and records who gave it.
pub(super) fn execute(
    data: &mut FleetData,
    key: &ObjectKey,
    command: &Command,
    step: &mut Step,
) -> Result<std::result::Result<(), CommandRefusal>> {
    let service = require_undeleted(data, key)?;
    let observed = data.observed(key, service);
    let plan = match command::execute(
        command,
        service.desired(key),
        &service.plan,
        &data.fleet,
        &observed,
        step.now,
    ) {
        Ok(plan) => plan,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let action = match command {
        Command::FailOver { .. } => Action::FailoverOrdered,
        Command::FailBack => Action::FailbackOrdered,
        Command::StartDrill { .. } => Action::DrillOrdered,
        Command::StopDrill => Action::DrillStopped,
    };
    step.record(Subject::Service(key), action);
    // Other services may be waiting for this one's drill.
    step.changes.extend(
        plan.failovers
            .drill
            .as_ref()
            .map(|drill| Change::Reservation(drill.lost.clone())),
    );
    data.replace_plan(key, plan, step);
    plan_for_caller(data, key.clone(), step);
    Ok(Ok(()))
}

pub fn move_traffic(data: &mut FleetData, key: ObjectKey, command: &Command, step: &mut Step) -> Result<()> {
    execute(data, &key, command, step)?.map_err(|refusal| Error::Precondition(format!("{key} cannot move: {refusal}")))
}

pub fn set_paused(data: &mut FleetData, key: ObjectKey, paused: bool, step: &mut Step) -> Result<()> {
    let record = ServiceRecord {
        paused,
        ..ServiceRecord::clone(&require_undeleted(data, &key)?.record)
    };
    step.record(
        Subject::Service(&key),
        if paused {
            Action::RolloutPaused
        } else {
            Action::RolloutResumed
        },
    );
    put_record(data, key, record, step);
    Ok(())
}

/// The revision that an undo goes back to. Without `to`, that is the newest earlier one that did not fail.
pub fn undo_target(data: &FleetData, key: &ObjectKey, to: Option<RevisionNumber>) -> Result<RevisionNumber> {
    let service = require_undeleted(data, key)?;
    Preconditions::default().check(key, Some(&service.record))?;
    let Some(number) = to.or_else(|| fallback_revision(service)) else {
        return Err(Error::Precondition(format!(
            "{key} has no earlier revision that did not fail"
        )));
    };
    match service.catalog.created(number) {
        Some(_) => Ok(number),
        None => Err(Error::NotFound(format!("revision {number} of {key} is not kept"))),
    }
}

/// Applies the contents of an earlier revision again, under a new number.
pub fn undo(
    data: &mut FleetData,
    key: ObjectKey,
    number: RevisionNumber,
    revision: RevisionRecord,
    step: &mut Step,
) -> Result<UndoRolloutResponse> {
    undo_target(data, &key, Some(number))?;
    let service = data.services.require(&key)?;
    if service.catalog.created(number) != Some(revision.created) {
        return Err(Error::Conflict(format!(
            "{key} has been made anew meanwhile; try again"
        )));
    }
    let before = &*service.record;
    let ServiceRecord {
        labels,
        annotations,
        mut spec,
        ..
    } = before.clone();
    spec.set_revision(revision.contents);
    let undone = FleetService {
        key: key.clone(),
        labels,
        annotations,
        spec,
    };
    undone
        .problems()
        .into_result()
        .map_err(|problems| Error::Precondition(format!("{key}: {problems}")))?;
    check_overrides(data, &undone)?;
    // A paused rollout would never bring the revision back.
    let mut record = ServiceRecord {
        paused: false,
        restarted_in: revision.restarted_in,
        ..next_record(Some(before), undone, before.adopt, step.now)
    };
    if record.revision == before.revision && record.restarted_in != before.restarted_in {
        record = as_new_revision(data, &key, &record);
    }
    skip_reported_revisions(data, &key, &mut record);
    // No quota stands in the way of a rollback.
    check_hosts(data, &[(&key, &record)].into())?;
    let response = UndoRolloutResponse {
        restored_revision: number.0,
        generation: record.generation,
    };
    step.record(Subject::Service(&key), Action::RolloutUndone { to: number });
    store_record(data, key, record, step);
    Ok(response)
}

/// Has the contents of the failed revision tried again.
pub fn retry(data: &mut FleetData, key: ObjectKey, step: &mut Step) -> Result<Reply> {
    let service = require_undeleted(data, &key)?;
    let failed = service.record.revision;
    if !service.has_failed() {
        return Err(Error::Precondition(format!(
            "revision {failed} of {key} has not failed"
        )));
    }
    let record = as_new_revision(data, &key, &service.record);
    store_revision(data, key, record, Action::RolloutRetried { failed }, step)
}

/// Rolls out a revision that differs only in needing new RayClusters.
pub fn restart(data: &mut FleetData, key: ObjectKey, step: &mut Step) -> Result<Reply> {
    let service = require_undeleted(data, &key)?;
    let newest = service.record.revision;
    if service.has_failed() {
        let cause = "has failed, and a restart would try it again: run `rayfleet rollout undo` or `retry` first";
        return Err(Error::Precondition(format!("revision {newest} of {key} {cause}")));
    }
    let members = service
        .plan
        .copies
        .keys()
        .filter_map(|name| data.fleet.members.get(name));
    let mut requirements = members.filter_map(|member| service.catalog.requirements(newest, &member.labels).ok());
    if requirements.any(|it| !it.can_rebuild) {
        let cause = "upgradeStrategy None or a pinned Redis namespace rules out a second RayCluster";
        return Err(Error::Precondition(format!("{key} cannot be restarted: {cause}")));
    }
    let mut record = as_new_revision(data, &key, &service.record);
    record.restarted_in = Some(record.revision);
    store_revision(data, key, record, Action::RolloutRestarted, step)
}

fn as_new_revision(data: &FleetData, key: &ObjectKey, record: &ServiceRecord) -> ServiceRecord {
    let mut record = ServiceRecord {
        generation: record.generation + 1,
        revision: record.revision.next(),
        ..record.clone()
    };
    skip_reported_revisions(data, key, &mut record);
    record
}

fn store_revision(
    data: &mut FleetData,
    key: ObjectKey,
    record: ServiceRecord,
    action: Action,
    step: &mut Step,
) -> Result<Reply> {
    check_quotas(data, &[(&key, &record)].into(), step.now)?;
    step.record(Subject::Service(&key), action);
    let reply = Reply::Revised {
        revision: record.revision,
        generation: record.generation,
    };
    store_record(data, key, record, step);
    Ok(reply)
}

/// The last good revision, or if that is the newest, the latest before it that did not fail.
fn fallback_revision(service: &Service) -> Option<RevisionNumber> {
    let newest = service.record.revision;
    let revisions = &service.plan.revisions;
    if revisions.good.is_some_and(|good| good != newest) {
        return revisions.good;
    }
    let mut kept = service.catalog.history().map(|(number, _)| number);
    kept.rfind(|number| *number < newest && !revisions.failures.contains_key(number))
}
