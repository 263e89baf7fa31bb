//! A service as users see it.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use prost::Message;
use rayfleet_planner::{Finding, Outcome, Rooms, Time};
use rayfleet_proto::{self as proto, Condition, CopyStatus, ServiceMetadata, ServiceStatus};
use rayfleet_resources::{fleet, names::ObjectKey, quantity::Quantity, scheduling::Amounts};

use super::{reports::Heard, service::Service};
use crate::{
    clock::timestamp,
    store::records::{ServiceRecord, Source},
};

/// It reads as a `FleetService` without its spec and its copies' details, which take far less memory as they are here.
#[derive(PartialEq)]
pub struct Shown {
    service: proto::FleetService,
    record: Option<Arc<ServiceRecord>>,
    /// For each copy.
    heard: Vec<Option<Arc<Heard>>>,
}

impl Deref for Shown {
    type Target = proto::FleetService;

    fn deref(&self) -> &Self::Target {
        &self.service
    }
}

impl Shown {
    pub fn whole(&self) -> proto::FleetService {
        let spec = self.record.as_ref().and_then(|record| proto::json::to_struct(serde_json::json!(record.spec)));
        proto::FleetService { spec, ..self.without_spec() }
    }

    pub fn without_spec(&self) -> proto::FleetService {
        let mut service = self.service.clone();
        for (copy, heard) in service.status.iter_mut().flat_map(|status| &mut status.copies).zip(&self.heard) {
            let _ = copy.merge(heard.as_ref().map_or(&[][..], |heard| &heard.details));
        }
        service
    }
}

/// `shown` is the previous result, from which transition times carry over.
pub fn describe(
    key: &ObjectKey,
    service: &Service,
    outcome: &Outcome,
    rooms: &Rooms,
    shown: Option<&Shown>,
    now: Time,
) -> Shown {
    let (record, summary) = (&service.record, &outcome.summary);
    let condition = |(kind, finding): (&str, &Finding)| {
        let status = if finding.holds { "True" } else { "False" };
        let unchanged =
            shown.and_then(|shown| shown.status.as_ref()?.condition(kind)).filter(|old| old.status == status);
        Condition {
            r#type: kind.to_owned(),
            status: status.to_owned(),
            reason: finding.reason.to_owned(),
            message: finding.message.clone(),
            last_transition_time: unchanged.map_or(Some(timestamp(now)), |old| old.last_transition_time),
        }
    };
    let conditions = [
        ("Available", &summary.available),
        ("Placed", &summary.placed),
        ("Progressing", &summary.progressing),
        ("Protected", &summary.protected),
    ];
    let copies =
        outcome.plan.copies.iter().zip(outcome.verdicts.values()).map(|((member, copy), verdict)| CopyStatus {
            member: member.clone(),
            role: copy.role.as_str().to_owned(),
            revision: copy.revision,
            ready: verdict.is_ready(),
            weight: copy.weight,
            capacity_percent: copy.capacity_percent,
            health: format!("{verdict:?}"),
            reason: format!("{:?}", copy.reason),
            address: copy.address.clone().unwrap_or_default(),
            holds: quantities(&rooms.held_by(member, key)),
            ..CopyStatus::default()
        });
    let source = match record.source {
        Source::Api => "Api",
        Source::Kubernetes(_) => "Kubernetes",
        Source::Orphaned => "Orphaned",
    };
    let metadata = ServiceMetadata {
        labels: record.labels.clone(),
        annotations: record.annotations.clone(),
        generation: record.generation,
        creation_timestamp: Some(timestamp(record.created)),
        deletion_timestamp: record.deleted.map(timestamp),
        resource_version: record.version.to_string(),
        source: source.to_owned(),
        ..ServiceMetadata::default()
    };
    let status = ServiceStatus {
        phase: format!("{:?}", summary.phase),
        observed_generation: record.generation,
        copies: copies.collect(),
        conditions: conditions.map(condition).into(),
        revision: record.revision,
        last_good_revision: outcome.plan.revisions.good.unwrap_or(0),
        rollout_paused: record.paused,
    };
    let heard = outcome.plan.copies.keys().map(|member| service.reports.get(member).cloned()).collect();
    Shown { service: envelope(key, metadata, status), record: Some(record.clone()), heard }
}

fn envelope(key: &ObjectKey, metadata: ServiceMetadata, status: ServiceStatus) -> proto::FleetService {
    proto::FleetService {
        api_version: fleet::API_VERSION.to_owned(),
        kind: fleet::KIND.to_owned(),
        metadata: Some(ServiceMetadata { name: key.name.clone(), namespace: key.namespace.clone(), ..metadata }),
        spec: None,
        status: Some(status),
    }
}

pub fn quantities(amounts: &Amounts) -> BTreeMap<String, String> {
    let shown = amounts.iter().filter(|(name, amount)| *name != "pods" && (**amount > 0 || name.contains('/')));
    shown.map(|(name, amount)| (name.clone(), Quantity::from_millis(*amount).to_string())).collect()
}

pub fn of_damaged(key: &ObjectKey, cause: &str) -> Shown {
    let message = format!("{cause}. Its copies and its route are left as they are");
    let condition = Condition {
        r#type: "Placed".into(),
        status: "False".into(),
        reason: "RecordDamaged".into(),
        message,
        last_transition_time: None,
    };
    let status = ServiceStatus { phase: "Unhealthy".into(), conditions: vec![condition], ..ServiceStatus::default() };
    Shown { service: envelope(key, ServiceMetadata::default(), status), record: None, heard: Vec::new() }
}
