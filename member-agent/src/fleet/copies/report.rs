//! What the control plane is told about a copy.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use rayfleet_proto::{self as proto, CopyReport, Fault, ServiceRef, well_known::Timestamp};
use rayfleet_reasons::{
    Reason,
    member::{APPLIED, AppliedReason, RayServiceReason, UnhealthyReason},
};
use rayfleet_resources::{
    fleet::CompanionId,
    names::ObjectKey,
    ray::{
        ApplicationStatus, DISRUPTED, READY, RayService, RayServiceStatus, SERVING, SETTLED, SHORT_OF_REPLICAS,
        STOOD_DOWN, annotations,
    },
};

use super::{assignment, table::ApplyOutcome};
use crate::{
    fleet::exposure::Addresses,
    kubernetes::{conditions, is_deleting},
    operator::ray_service::WHY_STOOD_DOWN,
};

fn own_condition(kind: &str, status: &str, reason: impl Reason, message: &str) -> proto::Condition {
    proto::Condition {
        r#type: kind.to_owned(),
        status: status.to_owned(),
        reason: reason.name().to_owned(),
        message: conditions::shorten(message),
        last_transition_time: None,
    }
}

pub fn stood_down() -> proto::Condition {
    own_condition(STOOD_DOWN, "True", RayServiceReason::KubeRayPresent, WHY_STOOD_DOWN)
}

/// `None` if the copy has all its companions.
pub fn missing_companions(failure: Option<String>, skipped: &[CompanionId]) -> Option<proto::Condition> {
    let names: Vec<_> = skipped.iter().map(CompanionId::to_string).collect();
    let (reason, message) = match failure {
        Some(failure) => (AppliedReason::CompanionFailed, failure),
        None if names.is_empty() => return None,
        None => (
            AppliedReason::KindNotAccepted,
            format!("this member does not accept {}", names.join(", ")),
        ),
    };
    Some(own_condition("CompanionsAccepted", "False", reason, &message))
}

/// Until Ray has been asked, KubeRay's `Ready` stands in for `Serving`.
pub fn is_serving(status: &RayServiceStatus) -> bool {
    let kind = if conditions::find(&status.conditions, SERVING).is_some() {
        SERVING
    } else {
        READY
    };
    conditions::holds(&status.conditions, kind)
}

pub fn of(
    key: &ObjectKey,
    service: Option<&RayService>,
    status: RayServiceStatus,
    addresses: Addresses,
    outcome: Option<&ApplyOutcome>,
) -> CopyReport {
    let applied = |status, reason, message| own_condition(APPLIED, status, reason, message);
    let mut report = CopyReport {
        service: Some(ServiceRef::new(&key.namespace, &key.name)),
        ..CopyReport::default()
    };
    match outcome {
        Some(ApplyOutcome::Gone) => return CopyReport { gone: true, ..report },
        Some(ApplyOutcome::Failed(cause)) => {
            report
                .conditions
                .push(applied("False", AppliedReason::ApplyFailed, cause))
        }
        None => report
            .conditions
            .extend(service.map(|_| applied("True", AppliedReason::Applied, ""))),
    }
    let Some(service) = service.filter(|service| !is_deleting(*service)) else {
        return report;
    };

    let is_current = service.metadata.generation == Some(status.observed_generation);
    report.revision = assignment::revision(service);
    report.capacity_percent = assignment::capacity_percent(service);
    report.settled = is_current && conditions::holds(&status.conditions, SETTLED);
    report.serving = is_serving(&status);
    report.disrupted = conditions::holds(&status.conditions, DISRUPTED);
    report.short_of_replicas = conditions::holds(&status.conditions, SHORT_OF_REPLICAS);
    if is_current
        && !report.settled
        && let Some(unsettled) = conditions::find(&status.conditions, SETTLED)
    {
        // Any other reason, such as `Switching`, is a step of an ordinary change.
        if let Some(reason) = UnhealthyReason::from_name(&unsettled.reason) {
            report.set_fault(fault(reason, &status));
        }
        report.fault_message.clone_from(&unsettled.message);
    }
    (report.address, report.grpc_address, report.wake_address) = (addresses.http, addresses.grpc, addresses.wake);
    report.needs_key = annotations::is_on(service.annotations(), annotations::NEEDS_KEY);
    report.next_address = addresses.next;
    report.behind_ingress = addresses.behind_ingress;
    (report.wakes, report.rebuild) = (assignment::wakes(service), assignment::rebuild(service));
    report.conditions.extend(status.conditions.into_iter().map(condition));
    let active = status.active_service_status;
    let pending = status.pending_service_status;
    let applications = if active.ray_cluster_name.is_empty() {
        pending
    } else {
        active
    }
    .application_statuses
    .into_iter();
    report.applications = applications.map(|(name, status)| (name, application(status))).collect();
    report
}

/// An application that runs serves only if some Serve proxy takes requests for it.
pub fn reachable(mut routes: Vec<proto::ApplicationRoute>, endpoints: i32) -> Vec<proto::ApplicationRoute> {
    for route in &mut routes {
        route.serving &= endpoints > 0;
    }
    routes
}

/// The control plane rolls a revision back, or moves a copy, by this.
fn fault(reason: UnhealthyReason, status: &RayServiceStatus) -> Fault {
    let active = &status.active_service_status;
    let pending = &status.pending_service_status;
    let newest = if pending.ray_cluster_name.is_empty() {
        active
    } else {
        pending
    };
    let has_given_up = newest
        .application_statuses
        .values()
        .any(|application| application.status == "DEPLOY_FAILED");
    match reason {
        UnhealthyReason::ApplicationFailed if has_given_up => Fault::Rejected,
        UnhealthyReason::StartupDeadlineExceeded
        | UnhealthyReason::UpgradeDisabled
        | UnhealthyReason::ValidationFailed => Fault::Rejected,
        UnhealthyReason::ApplicationFailed
        | UnhealthyReason::ConfigRefused
        | UnhealthyReason::CrashLoopBackOff
        | UnhealthyReason::CreateContainerError
        | UnhealthyReason::DashboardUnreachable
        | UnhealthyReason::HealthCheckFailed
        | UnhealthyReason::ImagePullBackOff
        | UnhealthyReason::PodsRefused
        | UnhealthyReason::ProbeFailed
        | UnhealthyReason::ProbeRefused
        | UnhealthyReason::ReconcileFailed
        | UnhealthyReason::RotationLimitReached => Fault::Ailing,
        UnhealthyReason::NoRoom => Fault::Unschedulable,
        UnhealthyReason::Deploying
        | UnhealthyReason::HeadNotReady
        | UnhealthyReason::Initializing
        | UnhealthyReason::NoEndpoint
        | UnhealthyReason::SubmittingConfig
        | UnhealthyReason::WaitingForKubeRay => Fault::Unspecified,
    }
}

fn condition(
    Condition {
        type_,
        status,
        reason,
        message,
        last_transition_time,
        ..
    }: Condition,
) -> proto::Condition {
    let last_transition_time = Some(Timestamp {
        seconds: last_transition_time.0.as_second(),
        nanos: 0,
    });
    proto::Condition {
        r#type: type_,
        status,
        reason,
        message,
        last_transition_time,
    }
}

fn application(
    ApplicationStatus {
        status,
        message,
        serve_deployment_statuses,
    }: ApplicationStatus,
) -> proto::ApplicationStatus {
    let deployments = (serve_deployment_statuses.into_iter()).map(|(name, deployment)| {
        (
            name,
            proto::DeploymentStatus {
                status: deployment.status,
                message: deployment.message,
            },
        )
    });
    proto::ApplicationStatus {
        status,
        message,
        deployments: deployments.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_application_behind_no_ready_proxy_does_not_serve() {
        let routes = [true, false].map(|serving| proto::ApplicationRoute {
            serving,
            ..Default::default()
        });
        let serving = |endpoints| -> Vec<_> {
            reachable(routes.to_vec(), endpoints)
                .iter()
                .map(|it| it.serving)
                .collect()
        };
        assert_eq!(serving(1), [true, false]);
        assert_eq!(serving(0), [false, false]);
    }
}
