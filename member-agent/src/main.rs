//! `rayfleet-agent`: a Ray operator for one cluster, and that cluster's link to the fleet.

mod kubernetes;
mod link;
mod ray_cluster;
mod ray_service;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Parser;
use rayfleet_startup::process;

use crate::kubernetes::{Caches, Workers};

/// Runs RayServices and RayClusters in one Kubernetes cluster, on its own or as a member of a fleet.
///
/// It uses $KUBECONFIG, or its pod's service account.
#[derive(Parser)]
#[command(name = "rayfleet-agent", version)]
struct Options {
    /// From `rayfleet token create --member`. An identity that is already in the agent's Secret wins over it;
    /// with neither, the agent is a stand-alone Ray operator
    #[arg(long, value_name = "TOKEN", env = "RAYFLEET_JOIN", hide_env_values = true)]
    join: Option<String>,
    #[command(flatten)]
    exposure: link::Exposure,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", env = "CLUSTER_DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    process::init_logging();
    process::exit_code(run(options).await)
}

async fn run(options: Options) -> Result<()> {
    let terminated = process::termination()?;
    let operate = async {
        let client = kube::Client::try_default().await.context("finding the Kubernetes API")?;
        let caches = Caches::start(&client).await;
        let clusters = ray_cluster::Reconciler { caches: caches.clone(), domain: options.cluster_domain };
        ray_cluster::follow_changes(&caches, &Workers::new(Arc::new(clusters)));
        ray_service::follow_changes(&caches, &Workers::new(Arc::new(ray_service::Reconciler::new(caches.clone()))));
        tracing::info!("reconciling RayServices and RayClusters");
        link::run(caches, options.join.as_deref(), options.exposure).await
    };
    // Every pass can be cut at any line, so there is nothing to finish.
    tokio::select! {
        result = operate => result,
        () = terminated => Ok(()),
    }
}
