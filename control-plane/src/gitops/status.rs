//! A FleetService object's status: the service's own, and the conditions that `kubectl wait`, Flux and Argo CD go by.

use kube::api::DynamicObject;
use rayfleet_proto::{Condition, ServiceStatus};
use rayfleet_reasons::Reason;
use serde_json::{Value, json};

use super::reconcile::Verdict;
use crate::{
    clock,
    convert::{condition, timestamp},
    error::Error,
    reasons::Acceptance,
};

pub fn of(object: &DynamicObject, verdict: &Verdict, service: Option<&ServiceStatus>) -> Value {
    let service = service.cloned().unwrap_or_default();
    let accepted = accepted(verdict);
    let mut conditions = readiness(&accepted, &service);
    conditions.insert(0, accepted);
    conditions.extend(service.conditions.iter().cloned());
    // The copies' applications are left out, since their messages change as Ray works.
    let copies = service.copies.iter().map(|copy| {
        json!({
            "member": copy.member,
            "role": copy.role,
            "revision": copy.revision,
            "ready": copy.ready,
            "weight": copy.weight,
            "health": copy.health,
        })
    });
    json!({
        "observedGeneration": object.metadata.generation,
        "phase": service.phase,
        "revision": service.revision,
        "lastGoodRevision": service.last_good_revision,
        "copies": copies.collect::<Vec<_>>(),
        "conditions": conditions.iter().map(|condition| for_object(object, condition)).collect::<Vec<_>>(),
    })
}

fn accepted(verdict: &Verdict) -> Condition {
    let (reason, message) = match verdict {
        Verdict::Accepted { warnings } => (Acceptance::Accepted, warnings.join("\n")),
        Verdict::Malformed(message) | Verdict::Refused(Error::Invalid { message, .. }) => {
            (Acceptance::Invalid, message.clone())
        }
        Verdict::Refused(error) => (Acceptance::Refused, error.to_string()),
    };
    condition("Accepted", reason == Acceptance::Accepted, reason.name(), message)
}

/// `Ready`, and while that is false also `Stalled` or `Reconciling`. They take the reason of the condition behind them.
fn readiness(accepted: &Condition, service: &ServiceStatus) -> Vec<Condition> {
    let stall = if accepted.status == "True" {
        service.failure()
    } else {
        Some(accepted)
    };
    let unmet = |kind| service.condition(kind).filter(|condition| condition.status != "True");
    let progressing = service
        .condition("Progressing")
        .filter(|condition| condition.status == "True");
    let (reason, message) = match stall.or(unmet("Placed")).or(progressing).or(unmet("Available")) {
        Some(cause) => (cause.reason.as_str(), cause.message.as_str()),
        None => (service.phase.as_str(), ""),
    };
    if stall.is_none() && service.is_healthy() {
        return vec![condition("Ready", true, reason, message)];
    }
    let kind = if stall.is_some() { "Stalled" } else { "Reconciling" };
    vec![
        condition("Ready", false, reason, message),
        condition(kind, true, reason, message),
    ]
}

/// The transition time is the object's own, so that a restart of the control plane writes nothing.
fn for_object(object: &DynamicObject, condition: &Condition) -> Value {
    let mut before = object.data["status"]["conditions"].as_array().into_iter().flatten();
    let since = match before.find(|old| old["type"] == condition.r#type && old["status"] == condition.status) {
        Some(old) => old["lastTransitionTime"].clone(),
        None => json!(
            jiff::Timestamp::from_second(timestamp(clock::now()).seconds)
                .unwrap_or_default()
                .to_string()
        ),
    };
    json!({
        "type": condition.r#type,
        "status": condition.status,
        "reason": condition.reason,
        "message": condition.message,
        "observedGeneration": object.metadata.generation,
        "lastTransitionTime": since,
    })
}
