//! Judges a RayCluster by its applications' replicas. Ray's own health routes stay green when all are dead.

use std::collections::BTreeMap;

use rayfleet_resources::{
    digest,
    ray::{ApplicationStatus, DeploymentStatus, ServeConfig},
};
use serde_json::Value;

use super::dashboard::{Application, ServeState};
use crate::kubernetes::conditions::shorten;

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub cluster: String,
    pub applications: BTreeMap<String, ApplicationStatus>,
    /// Some application has replicas, so its head's proxy is of use.
    pub can_answer: bool,
    /// Every application has.
    pub all_answer: bool,
    /// Some application has none, and not because it is still being deployed.
    pub has_outage: bool,
    /// Ray runs exactly the wanted config.
    pub is_settled: bool,
    /// The pods that the serve Service would select.
    pub endpoints: usize,
    /// What keeps it from being settled.
    pub reason: &'static str,
    pub message: String,
}

/// A Serve config, ready to be sent.
pub struct Submission<'a> {
    config: &'a ServeConfig,
    pub id: String,
}

impl<'a> Submission<'a> {
    pub fn new(config: &'a ServeConfig) -> Self {
        Self { config, id: digest(config.json()) }
    }

    /// A user's own `config_id` is left as it is.
    pub fn body(&self) -> Value {
        let mut body = self.config.json().clone();
        if body["config_id"].is_null() {
            body["config_id"] = self.id.clone().into();
        }
        body
    }

    /// `last_submitted` decides where Ray cannot: older versions echo no id, and a user's own may never change.
    pub fn is_held_by(&self, state: &ServeState, last_submitted: Option<&str>) -> bool {
        let echoed = state.applied_config_id.as_deref().filter(|_| self.config.json()["config_id"].is_null());
        echoed.or(last_submitted) == Some(&self.id)
            && self.config.applications().iter().all(|name| state.applications.contains_key(name))
    }
}

impl Application {
    /// One that has autoscaled to zero counts: a request is what wakes it.
    fn can_answer(&self) -> bool {
        !self.deployments.is_empty()
            && self.deployments.values().all(|deployment| {
                let is_resting = deployment.target_num_replicas == Some(0) || deployment.status == "UPSCALING";
                deployment
                    .replicas
                    .iter()
                    .any(|replica| matches!(&*replica.state, "RUNNING" | "UPDATING" | "PENDING_MIGRATION"))
                    || (is_resting && self.status == "RUNNING")
            })
    }

    fn describe(&self) -> ApplicationStatus {
        let deployments = self.deployments.iter().map(|(name, deployment)| {
            (
                name.clone(),
                DeploymentStatus { status: deployment.status.clone(), message: shorten(&deployment.message) },
            )
        });
        ApplicationStatus {
            status: self.status.clone(),
            message: shorten(&self.message),
            serve_deployment_statuses: deployments.collect(),
        }
    }
}

impl Health {
    /// Of a RayCluster whose Serve state cannot be had.
    pub fn absent(cluster: &str, reason: &'static str, message: impl Into<String>) -> Self {
        Self { cluster: cluster.to_owned(), reason, message: message.into(), ..Self::default() }
    }

    /// A RayCluster that never worked is not waited out: it may hold the GPUs that its successor needs.
    pub fn should_take_over_from(&self, active: &Self, has_served: bool) -> bool {
        let works = self.is_settled && (self.endpoints > 0 || !self.can_answer);
        works || !(has_served || active.is_settled || active.can_answer)
    }

    pub fn judge(cluster: &str, state: &ServeState, holds_config: bool) -> Self {
        let has_capacity = state.target_capacity != Some(0.0);
        let applications = || state.applications.iter().filter(|(_, application)| application.status != "DELETING");
        let silent =
            || applications().map(|(_, application)| application).filter(|application| !application.can_answer());
        let can_answer = has_capacity && silent().count() < applications().count();
        let all_answer = can_answer && silent().count() == 0;
        let (reason, message) = match applications().find(|(_, application)| application.status != "RUNNING") {
            _ if !holds_config => ("SubmittingConfig", "Ray does not hold the Serve config yet".to_owned()),
            Some((name, application)) => {
                let has_failed = matches!(&*application.status, "DEPLOY_FAILED" | "UNHEALTHY");
                let messages =
                    [&application.message].into_iter().chain(application.deployments.values().map(|it| &it.message));
                // The last line of a traceback names the cause.
                let cause =
                    messages.filter_map(|message| message.lines().rfind(|line| !line.trim().is_empty())).next_back();
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                let reason = if has_failed { "ApplicationFailed" } else { "Deploying" };
                (reason, format!("application {name} is {}{cause}", application.status))
            }
            None if has_capacity && !all_answer => ("Deploying", "waiting for replicas".to_owned()),
            None => ("", String::new()),
        };
        Self {
            cluster: cluster.to_owned(),
            applications: state
                .applications
                .iter()
                .map(|(name, application)| (name.clone(), application.describe()))
                .collect(),
            can_answer,
            all_answer,
            has_outage: silent().any(|application| !matches!(&*application.status, "NOT_STARTED" | "DEPLOYING")),
            is_settled: reason.is_empty(),
            endpoints: 0,
            reason,
            message,
        }
    }
}
