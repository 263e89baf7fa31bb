//! Runs the planner on queued services, and turns each outcome into effects.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rayfleet_planner::{self as planner, Observed, Outcome, Plan, Time};
use rayfleet_resources::names::{MemberName, ObjectKey};

use super::{
    FleetData, Service, ServiceView,
    services::{is_tunnel, revision_id},
    step::Step,
    work_queue::{Change, Waits, WorkQueue},
};
use crate::{
    store::records::{EventRecord, RevisionRecord, ServiceRecord},
    traffic::Traced,
};

/// A drain's message names the gateways that it waits for, and only the last one's confirmation causes a new plan.
const BLOCKED_DRAIN_RECHECK: Duration = Duration::from_secs(3);

/// The plans share the step's transaction, so that a member's death costs one disk sync and not hundreds. What they
/// change is queued only after the step, since some of the planner's steps wait for the one before to be stored.
pub fn plan_while(
    data: &mut FleetData,
    queue: &mut WorkQueue,
    step: &mut Step,
    mut goes_on: impl FnMut(&WorkQueue) -> bool,
) {
    queue.begin_round(data);
    while let Some(key) = queue.pop() {
        let waits = plan_service(data, &key, step);
        queue.set_waits(&key, waits.unwrap_or_default());
        data.recovery.mark_routes_outdated();
        if !goes_on(queue) {
            break;
        }
    }
}

/// `None` if the service no longer exists.
fn plan_service(data: &mut FleetData, key: &ObjectKey, step: &mut Step) -> Option<Waits> {
    aim_probes(data, key, step)?;
    let service = data.services.get(key)?;
    let observed = data.observed(key, service);
    let outcome = planner::plan(service.desired(key), &service.plan, &data.fleet, &observed, step.now);

    let service = data.services.get_mut(key)?;
    let mut members = service.members();
    let have_reservations_changed = data.fleet.record_outcome(service.desired(key), &service.plan, &outcome);
    let events = events(key, &service.plan, &outcome, &observed, &data.fleet, step.now);
    step.effects
        .spans
        .extend(service.trace.record(key, &events, outcome.summary.phase, step.now));
    step.effects.events.extend(events);
    let has_plan_changed = store_plan(key, service, &outcome, step);
    members.extend(service.members());
    if have_reservations_changed {
        step.changes
            .extend(members.iter().chain(&outcome.awaited).cloned().map(Change::Reservation));
    } else if has_plan_changed {
        step.changes.extend(members.iter().cloned().map(Change::Copy));
    }

    // No gateway has seen the route of a plan that has only just changed.
    let acknowledged = (observed.route_acknowledged && !has_plan_changed).then_some(&observed);
    instruct(data, key, members, acknowledged, step);
    step.outdated_routes.push(key.clone());
    let service = data.services.get_mut(key)?;
    if service.is_finished() {
        remove_service(data, key, step);
        return None;
    }
    let view = ServiceView::new(key, service, &outcome, &data.fleet.capacity, step.now);
    if service.view.as_deref() != Some(&view) {
        service.view = Some(Arc::new(view));
        step.effects.services.push((key.clone(), service.view.clone()));
    }
    let is_blocked = !observed.route_acknowledged && service.plan.copies.values().any(|copy| copy.is_draining());
    let recheck = is_blocked.then(|| step.now + BLOCKED_DRAIN_RECHECK);
    let route_generation = data.route_generation(key);
    Some(Waits {
        timer: outcome.replan_at.into_iter().chain(recheck).min(),
        members: outcome.waits_for_members,
        acknowledgement: (!observed.route_acknowledged).then_some(route_generation),
    })
}

/// The control plane probes only an address that nobody has reached yet, and the copies of a late member. Only gateways
/// have tunnels.
fn aim_probes(data: &mut FleetData, key: &ObjectKey, step: &mut Step) -> Option<()> {
    let service = data.services.get_mut(key)?;
    let targets = service.plan.copies.iter().filter_map(|(member, copy)| {
        let is_late = data
            .members
            .get(member)
            .is_some_and(|member| member.liveness.state.is_late);
        let address = copy.serving_address().filter(|address| !is_tunnel(address))?;
        (is_late || !copy.health.reached).then(|| (member.clone(), address.to_owned()))
    });
    let targets = targets.collect();
    if service.observations.set_probe_targets(&targets) {
        step.effects.probes.push((key.clone(), targets));
    }
    Some(())
}

fn events(
    key: &ObjectKey,
    before: &Plan,
    outcome: &Outcome,
    observed: &Observed,
    fleet: &planner::Fleet,
    now: Time,
) -> Vec<EventRecord> {
    let record = |event: planner::Event| EventRecord {
        time: now,
        service: Some(key.clone()),
        reason: event.name().to_owned(),
        message: event.to_string(),
        member: event.member.map(String::from).unwrap_or_default(),
        evidence: event.evidence,
        actor: String::new(),
    };
    planner::events(before, outcome, observed, fleet, now)
        .into_iter()
        .map(record)
        .collect()
}

/// Returns whether the plan has changed.
fn store_plan(key: &ObjectKey, service: &mut Service, outcome: &Outcome, step: &mut Step) -> bool {
    let has_changed = outcome.plan != service.plan;
    service.observations.drop_outdated(&service.plan, outcome, step.now);
    service.checks.clone_from(&outcome.checks);
    if has_changed {
        let victims = outcome.plan.copies.values().flat_map(|copy| &copy.preempts);
        step.changes.extend(victims.cloned().map(Change::Service));
        service.plan = outcome.plan.clone();
        step.put(key, &service.plan);
        step.changes.push(Change::Service(key.clone()));
    }
    for number in service.prune_revisions() {
        step.delete::<RevisionRecord>(revision_id(key, number));
    }
    has_changed
}

/// Brings the instructions of these members, and their lists of services, up to date.
fn instruct(
    data: &mut FleetData,
    key: &ObjectKey,
    members: BTreeSet<MemberName>,
    acknowledged: Option<&Observed>,
    step: &mut Step,
) {
    let Some(service) = data.services.get(key) else { return };
    for name in members {
        data.members
            .set_has_copy(&name, key, service.plan.copies.contains_key(&name));
        let Some(member) = data.members.get(&name) else {
            continue;
        };
        // What a restored store would order may long have been overtaken.
        let instruction = if data.recovery.is_restoring() {
            None
        } else {
            let address_change = service.address_change(&name, acknowledged);
            service.instruction(&name, &member.record.labels, address_change)
        };
        let traced = instruction.map(|value| {
            Arc::new(Traced {
                value,
                traceparent: service.trace.latest.clone(),
            })
        });
        step.effects
            .instructions
            .entry(name)
            .or_default()
            .push((key.clone(), traced));
    }
}

fn remove_service(data: &mut FleetData, key: &ObjectKey, step: &mut Step) {
    data.services.remove(key);
    step.delete::<ServiceRecord>(key);
    step.delete::<Plan>(key);
    step.effects.services.push((key.clone(), None));
    step.effects.probes.push((key.clone(), Default::default()));
}
