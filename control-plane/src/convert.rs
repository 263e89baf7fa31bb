//! Conversions between the API's messages and the types that the rest of the program uses.

use std::collections::BTreeMap;

use rayfleet_planner::{Failover, RequestCounts, Time, reasons::FailoverResult};
use rayfleet_proto::{self as proto, Condition, FailoverReport, FailoverStep, ServiceRef, well_known::Timestamp};
use rayfleet_reasons::Reason;
use rayfleet_resources::{names::ObjectKey, quantity::Quantity, scheduling::Amounts};

pub fn timestamp(time: Time) -> Timestamp {
    Timestamp {
        seconds: (time.0 / 1000).cast_signed(),
        nanos: (time.0 % 1000) as i32 * 1_000_000,
    }
}

pub fn service_ref(key: &ObjectKey) -> Option<ServiceRef> {
    Some(ServiceRef::new(&key.namespace, &key.name))
}

pub fn service_key(service: Option<&ServiceRef>) -> Option<ObjectKey> {
    service.map(|service| ObjectKey::new(&service.namespace, &service.name))
}

/// A condition that has no transition time yet.
pub fn condition(kind: &str, holds: bool, reason: &str, message: impl Into<String>) -> Condition {
    Condition {
        r#type: kind.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message: message.into(),
        last_transition_time: None,
    }
}

/// Resources as Kubernetes writes them. An extended resource, such as a GPU, is shown even when there is none of it.
pub fn quantities(amounts: &Amounts) -> BTreeMap<String, String> {
    amounts
        .iter()
        .filter(|(name, amount)| *name != "pods" && (**amount > 0 || name.contains('/')))
        .map(|(name, amount)| (name.clone(), Quantity::from_millis(*amount).to_string()))
        .collect()
}

/// Until it `has_ended`, a drill or a failover is shown as running, even if its result is known.
pub fn failover_report(key: &ObjectKey, failover: &Failover, has_ended: bool) -> FailoverReport {
    let RequestCounts {
        total,
        resent,
        held,
        failed,
    } = failover.requests;
    let steps = failover.durations().map(|(step, millis)| FailoverStep {
        name: step.name().to_owned(),
        millis: millis.try_into().unwrap_or(u32::MAX),
    });
    let result = if has_ended {
        failover.result
    } else {
        FailoverResult::Running
    };
    FailoverReport {
        service: service_ref(key),
        kind: if failover.order.is_some() { "Drill" } else { "Failover" }.to_owned(),
        result: result.name().to_owned(),
        message: failover.message.clone(),
        actor: failover
            .order
            .as_ref()
            .map(|order| order.actor.clone())
            .unwrap_or_default(),
        revision: failover.revision.0,
        lost_member: failover.lost.to_string(),
        stand_ins: failover.stand_ins.iter().map(ToString::to_string).collect(),
        start_time: Some(timestamp(failover.began)),
        end_time: has_ended.then(|| timestamp(failover.since())),
        steps: steps.collect(),
        requests: has_ended.then_some(proto::RequestCounts {
            total,
            resent,
            held,
            failed,
        }),
        counts_are_partial: failover.counts_are_partial,
    }
}
