//! `rayfleet-agent`: a Ray operator for one cluster, and that cluster's link to the fleet.

mod kubernetes;
mod link;
mod metrics;
mod ray_cluster;
mod ray_service;
mod role;
#[cfg(test)]
mod samples;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Parser;
use kube::Client;
use rayfleet_resources::names;
use rayfleet_startup::{metrics::MetricsServer, process, telemetry::Telemetry};

use crate::{
    kubernetes::{Caches, Scope, Workers},
    metrics::Agent,
    ray_cluster::FeatureGates,
    role::{Leadership, RayOperator, Role, Roles},
};

const PROGRAM: &str = "rayfleet-agent";

/// Runs RayServices and RayClusters in one Kubernetes cluster, on its own or as a member of a fleet.
///
/// It uses $KUBECONFIG, or its pod's service account.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
struct Options {
    #[command(flatten)]
    link: link::Options,
    /// Who turns RayServices into pods
    #[arg(long, value_enum, default_value = "auto")]
    ray_operator: RayOperator,
    /// Turn off parts of a RayCluster's status that older tooling does not expect
    #[arg(long, value_name = "NAME=BOOL,...", default_value = "RayClusterStatusConditions=true,UnhealthyState=true")]
    feature_gates: FeatureGates,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", env = "CLUSTER_DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
    /// What this replica is called in the agents' Lease. No two running replicas may share it [default: random]
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    replica_name: Option<String>,
    /// Work only in this namespace, and so need no cluster-wide right; may be repeated
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_label, value_delimiter = ',', conflicts_with_all = ["allow_namespace", "node_pool"])]
    watch_namespace: Vec<String>,
    #[command(flatten)]
    telemetry: Telemetry,
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    options.telemetry.clone().around(PROGRAM, run(options)).await
}

async fn run(mut options: Options) -> Result<()> {
    let terminated = process::termination()?;
    let mut config = kube::Config::infer().await.context("finding the Kubernetes API")?;
    config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(rayfleet_startup::USER_AGENT)));
    let client = Client::try_from(config).context("connecting to the Kubernetes API")?;
    let name = options.replica_name.take().unwrap_or_else(|| format!("agent-{:08x}", rand::random::<u32>()));
    let leadership = Leadership::contend(&client, name);
    // Every pass can be cut at any line, so there is nothing to finish.
    let outcome = tokio::select! {
        outcome = operate(&client, &leadership, options) => outcome,
        () = terminated => Ok(()),
    };
    leadership.release().await;
    outcome
}

async fn operate(client: &Client, leadership: &Leadership, options: Options) -> Result<()> {
    let metrics_server = MetricsServer::open(PROGRAM, options.telemetry.metrics_listen).await?;
    let scope = Scope(options.watch_namespace.into_iter().collect());
    let (caches, roles) = (Caches::start(client, scope).await, Roles::default());
    metrics_server.show(Arc::new(Agent { caches: caches.clone(), standing: leadership.standings() }));
    let operating = roles.permit(&[Role::Operating]);
    let clusters = ray_cluster::Reconciler {
        caches: caches.clone(),
        domain: options.cluster_domain,
        gates: options.feature_gates,
    };
    ray_cluster::follow_changes(&caches, &Workers::start(Arc::new(clusters), operating.clone()));
    let services = ray_service::Reconciler::new(caches.clone());
    ray_service::follow_changes(&caches, &Workers::start(Arc::new(services), operating));
    let notices = ray_service::StandDown(caches.clone());
    ray_service::follow_changes(&caches, &Workers::start(Arc::new(notices), roles.permit(&[Role::StoodDown])));
    tokio::select! {
        outcome = roles.follow(&caches, leadership, options.ray_operator) => outcome,
        outcome = link::run(caches.clone(), &roles, leadership, options.link) => outcome,
    }
}
