//! An operator's commands for one service: failover, failback, pause and undo.

use rayfleet_planner::command::{self, Command};
use rayfleet_proto::UndoRolloutResponse;
use rayfleet_resources::{
    fleet::FleetService,
    names::{ObjectKey, RevisionNumber},
};

use super::apply::{next_record, plan_for_caller, store_record};
use crate::{
    core::{
        FleetData, Preconditions, Service,
        step::{Step, Subject},
    },
    error::{Error, Result},
    reasons::Action,
    store::records::ServiceRecord,
};

fn require_undeleted<'a>(data: &'a FleetData, key: &ObjectKey) -> Result<&'a Service> {
    let service = data.services.require(key)?;
    if service.record.deleted.is_some() {
        return Err(Error::Precondition(format!("{key} is being deleted")));
    }
    Ok(service)
}

pub fn move_traffic(data: &mut FleetData, key: ObjectKey, command: &Command, step: &mut Step) -> Result<()> {
    let service = require_undeleted(data, &key)?;
    let observed = data.observed(&key, service);
    let plan = command::execute(
        command,
        service.desired(&key),
        &service.plan,
        &data.fleet,
        &observed,
        step.now,
    )
    .map_err(|refusal| Error::Precondition(format!("{key} cannot move: {refusal}")))?;
    let action = match command {
        Command::FailOver { .. } => Action::FailoverOrdered,
        Command::FailBack => Action::FailbackOrdered,
    };
    step.record(Subject::Service(&key), action);
    data.replace_plan(&key, plan, step);
    plan_for_caller(data, key, step);
    Ok(())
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
    store_record(data, key, record, step);
    Ok(())
}

/// Applies the contents of an earlier revision again, under a new number.
pub fn undo(
    data: &mut FleetData,
    key: ObjectKey,
    to: Option<RevisionNumber>,
    step: &mut Step,
) -> Result<UndoRolloutResponse> {
    let service = require_undeleted(data, &key)?;
    let before = &*service.record;
    Preconditions::default().check(&key, Some(before))?;
    let Some(number) = to.or_else(|| fallback_revision(service)) else {
        return Err(Error::Precondition(format!(
            "{key} has no earlier revision that did not fail"
        )));
    };
    let Some(revision) = service.catalog.revisions().get(&number) else {
        return Err(Error::NotFound(format!("revision {number} of {key} is not kept")));
    };

    let ServiceRecord {
        labels,
        annotations,
        mut spec,
        ..
    } = before.clone();
    spec.set_revision(revision.contents.clone());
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
    // A paused rollout would never bring the revision back.
    let record = ServiceRecord {
        paused: false,
        ..next_record(Some(before), undone, before.adopt, step.now)
    };
    let response = UndoRolloutResponse {
        restored_revision: number.0,
        generation: record.generation,
    };
    step.record(Subject::Service(&key), Action::RolloutUndone { to: number });
    store_record(data, key, record, step);
    Ok(response)
}

/// The last good revision, or if that is the newest, the latest before it that did not fail.
fn fallback_revision(service: &Service) -> Option<RevisionNumber> {
    let newest = service.record.revision;
    let revisions = &service.plan.revisions;
    if revisions.good.is_some_and(|good| good != newest) {
        return revisions.good;
    }
    let mut kept = service.catalog.revisions().keys().copied();
    kept.rfind(|number| *number < newest && !revisions.failures.contains_key(number))
}
