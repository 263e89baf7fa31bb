//! Deleting services.

use rayfleet_proto::Route;
use rayfleet_resources::names::ObjectKey;

use super::apply::{put_record, store_record};
use crate::{
    core::{
        FleetData, Preconditions, recovery,
        step::{Step, Subject},
    },
    error::{Error, Result},
    reasons::Action,
    store::records::{ServiceRecord, Source},
};

fn require_undamaged(data: &FleetData, key: &ObjectKey) -> Result<()> {
    match data.recovery.damaged.get(key) {
        Some(cause) => Err(Error::Precondition(cause.clone())),
        None => Ok(()),
    }
}

/// Leaves a tombstone, which planning removes once every copy is gone.
pub fn delete(
    data: &mut FleetData,
    key: ObjectKey,
    preconditions: &Preconditions,
    orphan: bool,
    step: &mut Step,
) -> Result<()> {
    require_undamaged(data, &key)?;
    let is_only_inherited = data.services.get(&key).is_none() && data.recovery.inherited.contains_key(&key);
    if is_only_inherited && !data.recovery.is_restoring() {
        step.record(Subject::Service(&key), Action::RouteDeleted);
        recovery::set_inherited_routes(data, [(key, None)].into(), step);
        return Ok(());
    }
    let record = &*data.services.require(&key)?.record;
    preconditions.check(&key, Some(record))?;
    match record.deleted {
        Some(_) if record.orphan == orphan => return Ok(()),
        Some(_) => {
            return Err(Error::Precondition(format!(
                "{key} is already being deleted, and in the other way"
            )));
        }
        None if data.fleet.is_frozen => return Err(Error::frozen()),
        None => {}
    }
    let tombstone = ServiceRecord {
        deleted: Some(step.now),
        orphan,
        ..record.clone()
    };
    step.record(
        Subject::Service(&key),
        if orphan { Action::Orphaned } else { Action::Deleted },
    );
    if data.recovery.inherited.remove_mut(&key) {
        step.delete::<Route>(&key);
    }
    store_record(data, key, tombstone, step);
    Ok(())
}

pub fn object_deleted(
    data: &mut FleetData,
    key: ObjectKey,
    uid: String,
    keep_running: bool,
    step: &mut Step,
) -> Result<()> {
    if !keep_running {
        require_undamaged(data, &key)?;
    }
    let source = Source::Kubernetes(uid);
    let Some(service) = data.services.get(&key) else {
        return Ok(());
    };
    if service.record.source != source || service.record.deleted.is_some() {
        return Ok(());
    }
    if !keep_running {
        return delete(
            data,
            key,
            &Preconditions {
                source,
                ..Preconditions::default()
            },
            false,
            step,
        );
    }
    let record = ServiceRecord {
        source: Source::Orphaned,
        ..ServiceRecord::clone(&service.record)
    };
    step.record(Subject::Service(&key), Action::SourceLost);
    put_record(data, key, record, step);
    Ok(())
}
