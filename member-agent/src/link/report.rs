//! What the control plane is told about a copy.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use rayfleet_proto::{self as proto, CopyReport, ServiceRef, well_known::Timestamp};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{ApplicationStatus, RayService, SERVING, SETTLED},
};

use super::assignment;
use crate::kubernetes::{conditions, is_deleting};

/// What came of an instruction, where the RayService cannot show it.
#[derive(Clone)]
pub enum Note {
    Gone,
    Refused(String),
}

pub fn of(key: &ObjectKey, service: Option<&RayService>, address: Option<String>, note: Option<&Note>) -> CopyReport {
    let applied = |status: &str, reason: &str, message: &str| proto::Condition {
        r#type: "Applied".to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: conditions::shorten(message),
        last_transition_time: None,
    };
    let mut report = CopyReport { service: Some(ServiceRef::new(&key.namespace, &key.name)), ..CopyReport::default() };
    match note {
        Some(Note::Gone) => return CopyReport { gone: true, ..report },
        Some(Note::Refused(cause)) => report.conditions.push(applied("False", "ApplyFailed", cause)),
        None => report.conditions.extend(service.map(|_| applied("True", "Applied", ""))),
    }
    let Some(service) = service.filter(|service| !is_deleting(*service)) else { return report };
    let status = service.status.clone().unwrap_or_default();
    let is_current = service.metadata.generation == Some(status.observed_generation);
    (report.revision, report.capacity_percent) = assignment::held_by(service);
    report.settled = is_current && conditions::holds(&status.conditions, SETTLED);
    report.serving = conditions::holds(&status.conditions, SERVING);
    report.address = address.unwrap_or_default();
    report.conditions.extend(status.conditions.into_iter().map(condition));
    let applications = status.active_service_status.application_statuses.into_iter();
    report.applications = applications.map(|(name, status)| (name, application(status))).collect();
    report
}

fn condition(Condition { type_, status, reason, message, last_transition_time, .. }: Condition) -> proto::Condition {
    let last_transition_time = Some(Timestamp { seconds: last_transition_time.0.as_second(), nanos: 0 });
    proto::Condition { r#type: type_, status, reason, message, last_transition_time }
}

fn application(
    ApplicationStatus { status, message, serve_deployment_statuses }: ApplicationStatus,
) -> proto::ApplicationStatus {
    let deployments = (serve_deployment_statuses.into_iter()).map(|(name, deployment)| {
        (name, proto::DeploymentStatus { status: deployment.status, message: deployment.message })
    });
    proto::ApplicationStatus { status, message, deployments: deployments.collect() }
}
