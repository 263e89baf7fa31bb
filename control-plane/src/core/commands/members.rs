//! An admin's commands for members, and for all of them at once.

use std::collections::BTreeMap;

use rayfleet_proto::RemoveMemberResponse;
use rayfleet_resources::{Problems, names::MemberName};

use crate::{
    convert::service_ref,
    core::{
        FleetData, check_member_labels,
        recovery::{self, Mode},
        step::{Step, Subject},
        work_queue::Change,
    },
    error::{Error, Result},
    reasons::Action,
    store::records::{MemberRecord, MemberUse},
};

pub fn set_use(data: &mut FleetData, name: &MemberName, usage: MemberUse, step: &mut Step) -> Result<()> {
    let record = &mut data.members.require_mut(name)?.record;
    record.usage = usage;
    step.put(name, record);
    let action = match usage {
        MemberUse::Open => Action::MemberOpen,
        MemberUse::Cordoned => Action::MemberCordoned,
        MemberUse::Draining => Action::MemberDraining,
    };
    step.record(Subject::Member(name), action);
    step.changes.push(data.members.sync(name, &mut data.fleet.members));
    Ok(())
}

pub fn label(
    data: &mut FleetData,
    name: &MemberName,
    set: BTreeMap<String, String>,
    remove: &[String],
    step: &mut Step,
) -> Result<()> {
    let before = &data.members.require(name)?.record.labels;
    let mut labels = before.clone();
    labels.retain(|key, _| !remove.contains(key));
    labels.extend(set);
    let mut problems = Problems::default();
    check_member_labels(&mut problems, &labels);
    problems
        .into_result()
        .map_err(|problems| Error::invalid(problems.to_string()))?;
    if labels == *before {
        return Ok(());
    }
    check_same_overrides(data, name, &labels)?;
    let record = &mut data.members.require_mut(name)?.record;
    record.labels.clone_from(&labels);
    step.put(name, record);
    step.record(Subject::Member(name), Action::MemberLabelled { labels });
    step.changes.push(data.members.sync(name, &mut data.fleet.members));
    Ok(())
}

/// Other overrides would change what a copy runs, with no revision to try first or to roll back to.
pub fn check_same_overrides(data: &FleetData, name: &MemberName, labels: &BTreeMap<String, String>) -> Result<()> {
    let Some(member) = data.members.get(name) else {
        return Ok(());
    };
    for key in data.members.services_in(name) {
        let service = data.services.require(&key)?;
        let copy = service.plan.copies.get(name);
        let spec = |labels| copy.and_then(|copy| service.catalog.ray_service(copy.revision, labels));
        if spec(&member.record.labels) != spec(labels) {
            return Err(Error::Precondition(format!(
                "these labels would give the copy of {key} in {name} other overrides. Run `rayfleet drain {name} --wait` first"
            )));
        }
    }
    Ok(())
}

/// The member's copies are left running, and are replaced elsewhere.
pub fn remove(data: &mut FleetData, name: MemberName, step: &mut Step) -> Result<RemoveMemberResponse> {
    if data.recovery.unreadable_members.contains(&name) {
        // The services that have a copy there can be loaded now.
        step.effects.ends_term = true;
    } else {
        data.members.require(&name)?;
    }
    step.record(Subject::Member(&name), Action::MemberRemoved);
    step.delete::<MemberRecord>(&name);
    data.clusters.forget_member(&name, step);
    // With an unused join token it could come straight back.
    let credentials = data.credentials.of_member(&name, |_| true);
    data.credentials.revoke(credentials, step);
    let left_running = data.members.services_in(&name).iter().filter_map(service_ref).collect();
    data.members.remove(&name, &mut data.fleet.members);
    data.fleet.capacity.remove(&name);
    step.effects.removed_members.push(name);
    // The member may have been among those whose silence held every service back.
    step.changes.push(Change::Fleet);
    Ok(RemoveMemberResponse { left_running })
}

/// Lets another cluster join in the member's name.
pub fn reset(data: &mut FleetData, name: &MemberName, step: &mut Step) -> Result<()> {
    let record = &mut data.members.require_mut(name)?.record;
    record.cluster = None;
    step.put(name, record);
    step.record(Subject::Member(name), Action::MemberReset);
    // Unused join tokens stay, since the rebuilt cluster may be waiting with one.
    let credentials = data.credentials.of_member(name, |token| token.used_by.is_some());
    data.credentials.revoke(credentials, step);
    Ok(())
}

/// Unfreezing also ends restore mode.
pub fn set_frozen(data: &mut FleetData, frozen: bool, step: &mut Step) -> Result<()> {
    if !frozen && data.recovery.is_restoring() {
        recovery::check_nothing_opens(data)?;
        recovery::catch_up_all(data, step);
        recovery::restart_drains(data, step);
        data.recovery.mode = Mode::Normal;
    }
    step.record(Subject::Fleet, if frozen { Action::Frozen } else { Action::Unfrozen });
    data.fleet.is_frozen = frozen;
    data.store_settings(step);
    data.publish_all_clusters(step);
    step.changes.push(Change::Fleet);
    Ok(())
}
