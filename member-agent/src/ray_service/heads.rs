//! Tends the head of one RayCluster: reads Serve's state, submits the config, and lets traffic in.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use rayfleet_resources::ray::{HEAD_POD_READY, REPLICA_FAILURE, RayCluster, RayService, ServeConfig, labels};
use serde_json::json;
use tokio::time::Instant;

use super::{
    Reconciler,
    dashboard::{Head, ServeState},
    health::{Health, Submission},
};
use crate::{
    kubernetes::{conditions, pods, write},
    ray_cluster::{auth, blueprint::Blueprint},
};

/// A dashboard that misses an answer is no sign that requests are failing, so its last one stands for this long.
const DASHBOARD_PATIENCE: Duration = Duration::from_secs(3);
/// Ray would refuse the same config again.
const RESUBMIT_AFTER: Duration = Duration::from_secs(5);
/// On the RayCluster: the id of the Serve config that Ray last accepted.
const SUBMITTED_ANNOTATION: &str = "rayfleet.dev/submitted-config";

/// By the UID of the RayCluster.
#[derive(Default)]
pub struct HeadLinks(HashMap<Option<String>, HeadLink>);

#[derive(Default)]
struct HeadLink {
    token: Option<String>,
    last_state: Option<ServeState>,
    failing_since: Option<Instant>,
    /// The id of a config that Ray refused, when, and why.
    refused: Option<(String, Instant, String)>,
}

impl HeadLinks {
    pub fn keep_only(&mut self, clusters: &[Arc<RayCluster>]) {
        self.0.retain(|uid, _| clusters.iter().any(|cluster| cluster.metadata.uid == *uid));
    }
}

fn why_no_head(cluster: &RayCluster) -> String {
    let conditions = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let unready = conditions::find(conditions, HEAD_POD_READY).filter(|condition| condition.status != "True");
    match conditions::find(conditions, REPLICA_FAILURE).or(unready) {
        Some(condition) if condition.message.is_empty() => format!("the head is not ready: {}", condition.reason),
        Some(condition) => format!("the head is not ready: {}: {}", condition.reason, condition.message),
        None => "the head is not ready".to_owned(),
    }
}

impl Reconciler {
    /// Without a `config` the RayCluster keeps the one that it has.
    pub(super) async fn tend(
        &self,
        service: &RayService,
        cluster: &RayCluster,
        config: Option<&ServeConfig>,
        links: &mut HeadLinks,
    ) -> Health {
        let link = links.0.entry(cluster.uid()).or_default();
        let head = self.caches.pods.owned_by(cluster).into_iter().find(|pod| pods::is_head(pod) && pods::is_ready(pod));
        let health = match head {
            Some(head) => self.tend_head(service, cluster, &head, config, link).await,
            None => {
                *link = HeadLink::default();
                Ok(Health::absent(&cluster.name_any(), "HeadNotReady", why_no_head(cluster)))
            }
        };
        let health = health.unwrap_or_else(|error| {
            Health::absent(&cluster.name_any(), "DashboardUnreachable", write::explain(&error))
        });
        Health { endpoints: self.count_endpoints(cluster), ..health }
    }

    async fn tend_head(
        &self,
        service: &RayService,
        cluster: &RayCluster,
        pod: &Pod,
        config: Option<&ServeConfig>,
        link: &mut HeadLink,
    ) -> Result<Health> {
        let blueprint = Blueprint::of(cluster)?;
        let address =
            SocketAddr::new(pods::ip(pod).context("the head has no address")?.parse()?, blueprint.dashboard_port());
        let state = self.read_state(&blueprint, address, link).await?;
        let submission = config.map(Submission::new);
        let last_submitted = cluster.annotations().get(SUBMITTED_ANNOTATION).map(String::as_str);
        let unsent = submission.filter(|submission| !submission.is_held_by(&state, last_submitted));
        let mut health = Health::judge(&blueprint.name, &state, unsent.is_none());

        // Before any submission: a fresh head's proxy takes requests, and swallows them until a replica runs.
        let takes_traffic = (health.can_answer && !service.spec.exclude_head_pod_from_serve_svc).to_string();
        let mut outcome = Ok(());
        if pods::label(pod, labels::SERVE) != takes_traffic {
            outcome =
                write::merge(&self.caches.client, pod, json!({"metadata": {"labels": {labels::SERVE: takes_traffic}}}))
                    .await;
        }
        if let Some(submission) = unsent.filter(|_| outcome.is_ok() && link.failing_since.is_none()) {
            outcome = self.submit(cluster, address, &submission, link).await;
        }
        if let Err(error) = outcome {
            (health.is_settled, health.reason, health.message) = (false, "UpdateFailed", write::explain(&error));
        }
        Ok(health)
    }

    async fn read_state(
        &self,
        blueprint: &Blueprint<'_>,
        address: SocketAddr,
        link: &mut HeadLink,
    ) -> Result<ServeState> {
        let read = async {
            if link.token.is_none() {
                link.token = self.read_token(blueprint).await?;
            }
            self.dashboard
                .read(&Head { address, token: link.token.as_deref() })
                .await
                .context("asking the head's dashboard")
        };
        match read.await {
            Ok(state) => {
                link.failing_since = None;
                Ok(link.last_state.insert(state).clone())
            }
            Err(error) => {
                link.token = None;
                let is_recent = link.failing_since.get_or_insert_with(Instant::now).elapsed() < DASHBOARD_PATIENCE;
                link.last_state.clone().filter(|_| is_recent).ok_or(error)
            }
        }
    }

    async fn read_token(&self, blueprint: &Blueprint<'_>) -> Result<Option<String>> {
        let Some(variable) = auth::token_variable(blueprint) else { return Ok(None) };
        let Some(source) = variable.value_from else { return Ok(variable.value) };
        let field =
            |name| source["secretKeyRef"][name].as_str().context("RAY_AUTH_TOKEN must be a value or a secretKeyRef");
        let (name, key) = (field("name")?, field("key")?);
        let secrets = write::api::<Secret>(&self.caches.client, blueprint.cluster);
        let secret = secrets.get(name).await.with_context(|| format!("reading Ray's token from the Secret {name}"))?;
        let token = secret.data.and_then(|mut data| String::from_utf8(data.remove(key)?.0).ok());
        token.map(Some).with_context(|| format!("the Secret {name} has no text under {key}"))
    }

    async fn submit(
        &self,
        cluster: &RayCluster,
        address: SocketAddr,
        submission: &Submission<'_>,
        link: &mut HeadLink,
    ) -> Result<()> {
        link.refused.take_if(|(id, at, _)| *id != submission.id || at.elapsed() > RESUBMIT_AFTER);
        if link.refused.is_none() {
            tracing::info!(cluster = cluster.name_any(), config = submission.id, "submitting the Serve config");
            let submitted =
                self.dashboard.submit(&Head { address, token: link.token.as_deref() }, &submission.body()).await;
            link.refused = submitted.err().map(|error| (submission.id.clone(), Instant::now(), write::explain(&error)));
        }
        if let Some((.., cause)) = &link.refused {
            anyhow::bail!("submitting the Serve config: {cause}");
        }
        write::merge(
            &self.caches.client,
            cluster,
            json!({"metadata": {"annotations": {SUBMITTED_ANNOTATION: submission.id}}}),
        )
        .await
    }
}
