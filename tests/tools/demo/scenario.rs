//! The demo's steps, and what it prints.

use std::sync::Arc;

use anyhow::{Context, Result};
use rayfleet_lab::{
    Fleet, Lab, Load, Run,
    example::{HOST, NAME},
    repository,
};
use tokio::time::Instant;

pub const MEMBERS: [&str; 3] = ["east", "west", "north"];
/// Five seconds of traffic.
const WARM_UP_REQUESTS: usize = 250;

pub async fn start(lab: &Arc<Lab>) -> Result<Fleet> {
    println!(
        "\nStarting a control plane, a gateway and three Kubernetes clusters: {}",
        MEMBERS.join(", ")
    );
    let started = Instant::now();
    let mut fleet = Fleet::start(lab).await?;
    fleet.add_members(&MEMBERS).await?;
    print_step(
        started,
        Instant::now(),
        "the agents are installed with helm, and have joined",
    );
    Ok(fleet)
}

pub async fn run(mut fleet: Fleet, page: &str, llm: bool) -> Result<Fleet> {
    println!("\nWatch it on the status page. Your browser does not know the demo's CA, and will warn:\n  {page}");
    let outcome = if llm {
        crate::story::tell(&mut fleet).await
    } else {
        kill_the_active_cluster(&mut fleet).await
    };
    if outcome.is_err() {
        fleet.save_state().await?;
    }
    outcome.map(|()| fleet)
}

pub async fn apply_example(fleet: &Fleet, name: &str) -> Result<()> {
    println!("\n$ rayfleet apply -f examples/{name}.yaml --wait");
    let applied = Instant::now();
    let mut apply = fleet.cli();
    apply.current_dir(repository()).args([
        "apply",
        "-f",
        &format!("examples/{name}.yaml"),
        "--wait",
        "--timeout=10m",
    ]);
    apply.run().await?;
    print_step(
        applied,
        Instant::now(),
        "Ray Serve runs in east, with a hot standby in west",
    );
    show(fleet, name).await
}

async fn kill_the_active_cluster(fleet: &mut Fleet) -> Result<()> {
    let applied = Instant::now();
    apply_example(fleet, NAME).await?;

    println!("\nSending 50 POSTs a second through the gateway. Each takes up to 0.5 s, and the client never retries");
    let load = Load::start(fleet.gateway.address, HOST);
    load.until_answers_from("east", applied, WARM_UP_REQUESTS).await?;

    println!("\nKilling east: its API server, kubelet, agent and Ray pods, all at once and without a goodbye");
    let killed = Instant::now();
    fleet.member("east")?.kill().await?;
    let moved = load.until_answers_from("west", killed, 1).await?;
    print_step(killed, moved.received, "traffic moved: west is answering");
    fleet
        .until_status(NAME, "west is active", |status| {
            status.copy("west").is_some_and(|copy| copy.role == "active")
        })
        .await?;
    print_step(
        killed,
        Instant::now(),
        "agent and probes agree that east is lost: west is now the active copy",
    );
    fleet
        .until_status(NAME, "north has a copy", |status| {
            status.copy("north").is_some_and(|copy| !copy.conditions.is_empty())
        })
        .await?;
    print_step(killed, Instant::now(), "a new RayService exists in north");
    fleet
        .until_status(NAME, "north is ready", |status| {
            status.copy("north").is_some_and(|copy| copy.ready)
        })
        .await?;
    print_step(
        killed,
        Instant::now(),
        "standby rebuilt in north: the service is protected again",
    );

    let report = load.stop().await?;
    show(fleet, NAME).await?;
    println!("\n{report}");
    println!(
        "The slowest of those that the kill caught took {:.2} s",
        report.slowest_caught_by(killed).as_secs_f64()
    );
    report
        .ensure_none_failed()
        .context("the service did not survive unharmed")
}

fn print_step(since: Instant, at: Instant, text: &str) {
    println!("  +{:5.1} s  {text}", (at - since).as_secs_f64());
}

async fn show(fleet: &Fleet, name: &str) -> Result<()> {
    let output = fleet.rayfleet(&["get", "services", name]).await?;
    println!("\n$ rayfleet get services {name}\n{}", output.trim_end());
    Ok(())
}
