//! A FleetService object's status: the service's own, and the conditions that `kubectl wait`, Flux and Argo CD go by.

use kube::api::DynamicObject;
use rayfleet_proto::{Condition, ServiceStatus};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::clock;

fn condition(kind: &str, holds: bool, reason: &str, message: &str) -> Condition {
    let status = if holds { "True" } else { "False" }.to_owned();
    Condition {
        r#type: kind.to_owned(),
        status,
        reason: reason.to_owned(),
        message: message.to_owned(),
        last_transition_time: None,
    }
}

/// `applied` has the warnings, if the object was accepted.
pub fn of(object: &DynamicObject, applied: &Result<Vec<String>, Status>, service: Option<&ServiceStatus>) -> Value {
    let service = service.cloned().unwrap_or_default();
    let accepted = match applied {
        Ok(warnings) => condition("Accepted", true, "Accepted", &warnings.join("\n")),
        Err(refusal) if refusal.code() == Code::InvalidArgument => {
            condition("Accepted", false, "Invalid", refusal.message())
        }
        Err(refusal) => condition("Accepted", false, "Refused", refusal.message()),
    };
    let stall = if applied.is_err() { Some(&accepted) } else { service.failure() };
    let unmet = |kind| service.condition(kind).filter(|it| it.status != "True");
    let awaited =
        unmet("Placed").or(service.condition("Progressing").filter(|it| it.status == "True")).or(unmet("Available"));
    let is_ready = stall.is_none() && service.phase == "Healthy";
    let (reason, message) = stall.or(awaited).map_or((&*service.phase, ""), |it| (&it.reason, &it.message));
    let summary = [
        Some(condition("Ready", is_ready, reason, message)),
        (!is_ready).then(|| condition(if stall.is_some() { "Stalled" } else { "Reconciling" }, true, reason, message)),
    ];
    let before = object.data["status"]["conditions"].as_array();
    let conditions = [accepted.clone()]
        .into_iter()
        .chain(summary.into_iter().flatten())
        .chain(service.conditions.clone())
        .map(|it| {
            let same = before.into_iter().flatten().find(|old| old["type"] == it.r#type && old["status"] == it.status);
            let now = || {
                json!(
                    jiff::Timestamp::from_second(clock::timestamp(clock::now()).seconds)
                        .unwrap_or_default()
                        .to_string()
                )
            };
            json!({
                "type": it.r#type, "status": it.status, "reason": it.reason, "message": it.message,
                "observedGeneration": object.metadata.generation,
                "lastTransitionTime": same.map_or_else(now, |old| old["lastTransitionTime"].clone()),
            })
        });
    // Not their applications, whose messages change as Ray works.
    let copies = service.copies.iter().map(|it| {
        json!({"member": it.member, "role": it.role, "revision": it.revision, "ready": it.ready, "weight": it.weight, "health": it.health})
    });
    json!({
        "observedGeneration": object.metadata.generation, "phase": service.phase, "revision": service.revision,
        "lastGoodRevision": service.last_good_revision, "copies": copies.collect::<Vec<_>>(), "conditions": conditions.collect::<Vec<_>>(),
    })
}
