//! `./dev bench`: rayfleet beside its peers. `docs/performance.md` has the method.

mod cluster;
mod delivery;
mod failover;
mod fake_member;
mod far_link;
mod figures;
mod gateway;
mod loopback;
mod ray_alone;
mod scale;
mod streams;
mod threads;

use std::{net::SocketAddr, process::ExitCode};

use clap::{Parser, Subcommand};
use rayfleet_lab::sandbox;
use rayfleet_startup::process::exit_code;

/// Measures the programs of this build, or those in the folder $RAYFLEET_PROGRAMS
#[derive(Parser)]
#[command(name = "./dev bench", bin_name = "./dev bench")]
struct Options {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// How often to measure each figure
    #[arg(long, global = true, default_value = "3", value_parser = clap::value_parser!(u8).range(1..=15))]
    runs: u8,
}

#[derive(Subcommand)]
enum Benchmark {
    /// A whole cluster vanishes under load, with real Ray, beside HAProxy
    Failover {
        /// Only the cases with this kind of standby
        #[arg(long)]
        standby: Option<failover::Standby>,
    },
    /// The agent in one cluster, with real Ray, and beside KubeRay if $KUBERAY_OPERATOR names its binary
    Cluster {
        /// Only the 200 RayClusters, which is the part to profile
        #[arg(long)]
        without_ray: bool,
    },
    /// From the control plane to real agents and API servers
    Delivery,
    /// The gateway beside HAProxy and nginx
    Gateway,
    /// Token streams: what reading them costs, and with a real model, the pause at a seam and the gain of affinity
    Streams {
        /// Only the cost of reading, which is the part to profile
        #[arg(long)]
        without_ray: bool,
    },
    /// The control plane and a gateway, with many fake members
    Scale(scale::Scale),
    #[command(hide = true)]
    BareProxy { listen: SocketAddr, backend: SocketAddr },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Options { benchmark, runs } = Options::parse();
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        return exit_code(Err(error.into()));
    }
    match benchmark {
        Benchmark::Failover { standby } => {
            sandbox::run_in_lab(async |lab| failover::run(&lab, runs, standby).await).await
        }
        Benchmark::Cluster { without_ray } => {
            sandbox::run_in_lab(async |lab| cluster::run(&lab, runs, without_ray).await).await
        }
        Benchmark::Delivery => sandbox::run_in_lab(async |lab| delivery::run(&lab, runs).await).await,
        Benchmark::Gateway => exit_code(gateway::run(runs).await),
        Benchmark::Streams { without_ray: true } => exit_code(gateway::run_token_streams(runs).await),
        Benchmark::Streams { .. } => sandbox::run_in_lab(async |lab| streams::run(&lab, runs).await).await,
        Benchmark::Scale(options) => exit_code(scale::run(options, runs).await),
        Benchmark::BareProxy { listen, backend } => exit_code(gateway::bare::serve(listen, backend).await),
    }
}
