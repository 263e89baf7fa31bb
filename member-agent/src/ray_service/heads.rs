//! Tends the head of one RayCluster: checks on it, submits its config, and lets traffic in.

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_reasons::member::{NormalEvent, UnhealthyReason, WarningEvent};
use rayfleet_resources::ray::{RayCluster, RayService, healing::Healing, labels};
use rayfleet_startup::{step, traces};
use serde_json::json;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::{
    Reconciler,
    checks::{Checks, Reading},
    health::{self, Ailment, Health, ServeHealth},
    serve_state::ServeState,
    submission::Submission,
};
use crate::kubernetes::{Backoff, pods, write};

/// How many endpoints are tried before a switch, for one that answers.
const ENDPOINTS_TRIED: usize = 3;

#[derive(Default)]
pub struct HeadLink {
    checks: Checks,
    /// In the background, since Ray may take a minute over it and the other RayCluster must still be watched.
    submitting: Option<(Submission, AbortOnDropHandle<Result<ServeState>>)>,
    /// Newer than the record's, until that has been written.
    pub receipt: Option<String>,
    refusal: Option<Refusal>,
    /// Failed checks of the head's proxy in a row. Nothing until it has answered once.
    proxy_failures: Option<u32>,
}

struct Refusal {
    id: String,
    cause: String,
    backoff: Backoff,
    until: Instant,
}

/// One RayCluster, and what it should be doing.
pub struct Charge<'a> {
    pub service: &'a RayService,
    pub healing: &'a Healing,
    pub cluster: &'a RayCluster,
    /// Without one, it keeps whatever it has.
    pub submission: Option<&'a Submission>,
    pub receipt: &'a str,
    /// It is not yet selected, and must show that it answers before it is.
    pub is_pending: bool,
}

impl Reconciler {
    /// Nothing while it is too early to tell.
    pub(super) async fn tend(&self, charge: &Charge<'_>, link: &mut HeadLink) -> Option<Health> {
        let &Charge { cluster, healing, .. } = charge;
        let (all, now) = (self.caches.pods.owned_by(cluster), Timestamp::now());
        let head = pods::head(&all);
        let Some(head) = head.filter(|head| link.checks.is_worth_asking(head)) else {
            *link = HeadLink::default();
            // A head that restarts must not be let in on the strength of the one before.
            if let Some(head) = head.filter(|head| pods::is_running(head)) {
                self.let_in(charge.service, head, false).await;
            }
            return Some(Health::new(cluster, &all, None, Some(health::head_ailment(head, now)), now));
        };
        if link.checks.follow(head) {
            *link = HeadLink { checks: std::mem::take(&mut link.checks), ..HeadLink::default() };
        }
        self.collect_submission(charge, link);
        let is_due = link.checks.is_due(healing);
        if is_due {
            link.checks.check(&self.caches.client, &self.dashboard, cluster, head, healing.failure_threshold).await;
        }
        let state = match link.checks.reading(healing.failure_threshold) {
            Reading::State(state) => state,
            Reading::Unreachable(ailment) => return Some(Health::new(cluster, &all, None, Some(ailment), now)),
            Reading::Undecided => return None,
        };

        let serve = ServeHealth::of(state);
        let receipt = link.receipt.as_deref().unwrap_or(charge.receipt);
        let unsent = charge.submission.filter(|it| link.submitting.is_some() || it.receipt(state) != receipt);
        let mut ailment = health::serve_ailment(state, healing.rotate_after / 2, now);
        // A fresh head's proxy passes its checks and takes requests, and swallows them until a replica runs.
        let is_of_use = serve.can_answer && !charge.service.spec.exclude_head_pod_from_serve_svc;
        let takes_traffic = is_of_use && self.proxy_is_up(head, link, is_due, healing.failure_threshold).await;
        self.let_in(charge.service, head, takes_traffic).await;
        if let Some(submission) = unsent {
            ailment = Some(self.submit(cluster, head, submission, link).await);
        }

        if ailment.is_none() && serve.can_answer {
            let mut endpoints = all.iter().filter(|pod| health::is_endpoint(pod)).take(ENDPOINTS_TRIED).peekable();
            let answers = match charge.is_pending {
                true => futures::future::join_all(endpoints.map(|pod| self.dashboard.proxy_answers(pod)))
                    .await
                    .contains(&true),
                false => endpoints.peek().is_some(),
            };
            ailment = (!answers)
                .then(|| Ailment::starting(UnhealthyReason::NoEndpoint, "replicas run, but no proxy answers"));
        }
        Some(Health::new(cluster, &all, Some(serve), ailment, now))
    }

    async fn proxy_is_up(&self, head: &Pod, link: &mut HeadLink, is_due: bool, threshold: u32) -> bool {
        // What an earlier agent found stands until the checks say otherwise.
        if link.proxy_failures.is_none() && pods::label(head, labels::SERVE) == "true" {
            link.proxy_failures = Some(0);
        }
        if is_due {
            let failures = link.proxy_failures.map(|failures| failures.saturating_add(1));
            link.proxy_failures = if self.dashboard.proxy_answers(head).await { Some(0) } else { failures };
        }
        link.proxy_failures.is_some_and(|failures| failures < threshold)
    }

    /// A failure is tried again by the next pass, and must not keep this one from reporting.
    async fn let_in(&self, service: &RayService, head: &Pod, takes_traffic: bool) {
        let value = takes_traffic.to_string();
        if pods::label(head, labels::SERVE) == value {
            return;
        }
        let patch = json!({"metadata": {"labels": {labels::SERVE: value}}});
        match write::merge_if_unchanged(&self.caches.client, head, patch).await {
            Ok(_) => {
                let message = format!("Set {}={value} on the head pod {}", labels::SERVE, head.name_any());
                self.caches.events.normal(service, NormalEvent::UpdatedHeadPodServeLabel, &message);
            }
            Err(error) if write::is_stale(&error) => {}
            Err(error) => tracing::warn!(cause = ?write::explain(&error), "labelling a head"),
        }
    }

    async fn submit(&self, cluster: &RayCluster, head: &Pod, submission: &Submission, link: &mut HeadLink) -> Ailment {
        link.refusal.take_if(|refusal| refusal.id != submission.id);
        let is_due = link.refusal.as_ref().is_none_or(|refusal| refusal.until <= Instant::now());
        if is_due && link.submitting.is_none() {
            let target = link.checks.dashboard_of(&self.caches.client, cluster, head).await;
            let (dashboard, sent) = (self.dashboard.clone(), submission.clone());
            let parent = traces::traceparent(&Span::current());
            let span = step!(&parent, "submit to Ray", otel.kind = "client", ray_cluster = cluster.name_any());
            let task = async move {
                let target = target?;
                dashboard.submit(&target, &sent.body()).await?;
                let state = dashboard.read(&target).await?;
                match sent.config.applications().iter().find(|name| !state.applications.contains_key(*name)) {
                    Some(name) => bail!("Ray accepted it, but lists no application {name}"),
                    None => Ok(state),
                }
            };
            let task = tokio::spawn(task.instrument(span));
            link.submitting = Some((submission.clone(), AbortOnDropHandle::new(task)));
        }
        match &link.refusal {
            Some(refusal) => Ailment::starting(UnhealthyReason::ConfigRefused, &refusal.cause),
            None => Ailment::starting(UnhealthyReason::SubmittingConfig, "Ray does not hold the Serve config yet"),
        }
    }

    fn collect_submission(&self, charge: &Charge<'_>, link: &mut HeadLink) {
        let Some((submission, task)) = link.submitting.take_if(|(_, task)| task.is_finished()) else { return };
        let (events, cluster) = (&self.caches.events, charge.cluster.name_any());
        let Some(outcome) = tokio::task::unconstrained(task).now_or_never() else { return };
        match outcome.map_err(Into::into).flatten().context("submitting the Serve config") {
            Ok(state) => {
                (link.receipt, link.refusal) = (Some(submission.receipt(&state)), None);
                link.checks.note(Ok(state), charge.healing.failure_threshold);
                let message = format!("Submitted the Serve config to RayCluster {cluster}");
                events.normal(charge.service, NormalEvent::UpdatedServeApplications, &message);
            }
            Err(error) => {
                let (cause, before) = (write::explain(&error), link.refusal.take());
                if before.as_ref().is_none_or(|before| before.cause != cause) {
                    let message = format!("RayCluster {cluster}: {cause}");
                    events.warning(charge.service, WarningEvent::FailedToUpdateServeApplications, &message);
                }
                let mut backoff = before.map(|before| before.backoff).unwrap_or_default();
                let until = Instant::now() + backoff.next_pause();
                link.refusal = Some(Refusal { id: submission.id, cause, backoff, until });
            }
        }
    }
}
