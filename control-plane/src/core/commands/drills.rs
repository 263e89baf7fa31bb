//! An operator's commands for drills.

use rayfleet_planner::{DrillOrder, PlanningOrder, command::Command};
use rayfleet_proto::{FailoverReport, RefusedDrill, StartMemberDrillResponse};
use rayfleet_resources::names::{MemberName, ObjectKey};

use super::rollouts::execute;
use crate::{
    convert::{failover_report, service_ref},
    core::{FleetData, Service, step::Step},
    error::{Error, Result},
};

fn order(from: Option<MemberName>, is_of_member: bool, step: &Step) -> Command {
    let actor = step.origin.actor.clone();
    Command::StartDrill {
        from,
        order: DrillOrder { actor, is_of_member },
    }
}

fn report(data: &FleetData, key: &ObjectKey) -> Option<FailoverReport> {
    let drill = data.services.get(key)?.plan.failovers.drill.as_ref()?;
    Some(failover_report(key, drill, false))
}

/// The services with a copy in the member that pass the test, and are not being deleted.
fn services_in(data: &FleetData, member: &MemberName, test: impl Fn(&Service) -> bool) -> Result<Vec<ObjectKey>> {
    data.members.require(member)?;
    let mut keys = data.members.services_in(member);
    keys.retain(|key| {
        data.services
            .get(key)
            .is_some_and(|it| it.record.deleted.is_none() && test(it))
    });
    Ok(keys)
}

pub fn start(
    data: &mut FleetData,
    key: ObjectKey,
    from: Option<MemberName>,
    step: &mut Step,
) -> Result<StartMemberDrillResponse> {
    execute(data, &key, &order(from, false, step), step)?
        .map_err(|refusal| Error::Precondition(format!("{key} cannot be drilled: {refusal}")))?;
    Ok(StartMemberDrillResponse {
        drills: report(data, &key).into_iter().collect(),
        refused: Vec::new(),
    })
}

pub fn stop(data: &mut FleetData, key: ObjectKey, step: &mut Step) -> Result<()> {
    execute(data, &key, &Command::StopDrill, step)?.map_err(|refusal| Error::Precondition(format!("{key}: {refusal}")))
}

/// Spare room goes to the services in the order in which a real failover would give it to them.
pub fn start_in_member(data: &mut FleetData, member: &MemberName, step: &mut Step) -> Result<StartMemberDrillResponse> {
    let has_traffic = |service: &Service| service.plan.copies.get(member).is_some_and(|copy| copy.weight > 0);
    let mut keys = services_in(data, member, has_traffic)?;
    keys.sort_by_cached_key(|key| data.services.get(key).map(|it| PlanningOrder::of(&it.record.spec)));
    let command = order(Some(member.clone()), true, step);
    let mut response = StartMemberDrillResponse::default();
    for key in keys {
        match execute(data, &key, &command, step)? {
            Ok(()) => response.drills.extend(report(data, &key)),
            Err(refusal) => response.refused.push(RefusedDrill {
                service: service_ref(&key),
                reason: refusal.name().to_owned(),
                message: refusal.to_string(),
            }),
        }
    }
    Ok(response)
}

pub fn stop_in_member(data: &mut FleetData, member: &MemberName, step: &mut Step) -> Result<()> {
    let is_drilled = |service: &Service| {
        service
            .plan
            .failovers
            .running_drill()
            .is_some_and(|it| it.lost == *member)
    };
    for key in services_in(data, member, is_drilled)? {
        stop(data, key, step)?;
    }
    Ok(())
}
