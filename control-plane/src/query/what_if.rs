//! What losing members would do to the services.

use std::collections::BTreeSet;

use rayfleet_planner::{FailureSimulation, Time};
use rayfleet_proto::{CopyRef, ServiceFate, WhatIfResponse};
use rayfleet_resources::names::{MemberName, ObjectKey};

use crate::{
    convert::service_ref,
    core::{FleetData, simulate_failure},
    error::{Error, Result},
};

/// Each of `lose` is a member's name, or `LABEL=VALUE`.
pub fn what_if(data: &FleetData, lose: &[String], now: Time) -> Result<WhatIfResponse> {
    let mut lost = BTreeSet::new();
    for choice in lose {
        let chosen = matching_members(data, choice);
        if chosen.is_empty() {
            return Err(Error::NotFound(format!("no member matches {choice:?}")));
        }
        lost.extend(chosen);
    }
    let loses_gateways = data.fleet.gateways_in.as_ref().is_some_and(|host| lost.contains(host));
    let affected = data
        .services
        .find(|service| loses_gateways || service.plan.copies.keys().any(|member| lost.contains(member)));
    let simulations = simulate_failure(data, &lost, affected.iter(), now);
    Ok(WhatIfResponse {
        services: simulations
            .into_iter()
            .map(|(key, simulation)| describe(data, &key, simulation))
            .collect(),
        lost_members: lost.into_iter().map(String::from).collect(),
    })
}

fn matching_members(data: &FleetData, choice: &str) -> Vec<MemberName> {
    let matching = data
        .members
        .iter()
        .filter(|(name, member)| match choice.split_once('=') {
            Some((label, value)) => member.record.labels.get(label).is_some_and(|own| own == value),
            None => name.as_str() == choice,
        });
    matching.map(|(name, _)| name.clone()).collect()
}

fn describe(data: &FleetData, key: &ObjectKey, simulation: FailureSimulation) -> ServiceFate {
    let FailureSimulation {
        impact, plan, unplaced, ..
    } = simulation;
    let is_new = |member: &MemberName| {
        data.services
            .get(key)
            .is_none_or(|it| !it.plan.copies.contains_key(member))
    };
    let preempted = plan.copies.iter().flat_map(|(member, copy)| {
        copy.preempts.iter().map(|victim| CopyRef {
            service: service_ref(victim),
            member: member.to_string(),
        })
    });
    let recovery = impact.recovery();
    ServiceFate {
        preempted: preempted.collect(),
        immediate_percent: recovery.immediate_percent,
        recovery_seconds: recovery.seconds.unwrap_or(0),
        service: service_ref(key),
        survives: impact.survives(),
        reason: impact.name().to_owned(),
        message: impact.to_string(),
        new_copies: plan.copies.into_keys().filter(is_new).map(String::from).collect(),
        unplaced: unplaced.map(|refusal| refusal.to_string()).unwrap_or_default(),
    }
}
