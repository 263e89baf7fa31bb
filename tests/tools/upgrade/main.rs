//! `./dev try-upgrade`: runs a fleet on an old release under load, and upgrades it in the documented order.

mod fixtures;
mod programs;

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use rayfleet_lab::{
    Fleet, Gateways, Lab, Load, LoadReport, Member,
    example::{Example, HOST, MIN_ANSWERS, NAME, text},
    repository, sandbox, until,
};
use serde_json::json;
use tokio::time::Instant;

use crate::programs::Programs;

const MEMBERS: [&str; 2] = ["east", "west"];
const AT_REST: [&str; 2] = ["east active Serving 100%", "west standby Serving 0%"];

/// Upgrades a fleet from the programs in $RAYFLEET_PROGRAMS to those beside this one.
#[derive(Parser)]
struct Options {
    /// The old release's charts
    #[arg(long, value_name = "DIR")]
    old_charts: PathBuf,
    /// Before the upgrade, save what the old agent has written into this release's fixtures
    #[arg(long, value_name = "DIR")]
    write_fixtures: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    sandbox::run_in_lab(async |lab| run(&lab, &options).await).await
}

async fn run(lab: &Arc<Lab>, options: &Options) -> Result<()> {
    let programs = Programs::prepare(lab)?;
    println!("Starting the old release: a control plane, two gateway replicas and two clusters");
    let mut fleet = Fleet::start(lab).await?;
    let outcome = upgrade_under_load(&mut fleet, &programs, options).await;
    if outcome.is_err() {
        fleet.save_state().await?;
    }
    outcome
}

async fn upgrade_under_load(fleet: &mut Fleet, programs: &Programs, options: &Options) -> Result<()> {
    let mut gateways = Gateways::start(fleet).await?;
    let mut members = try_join_all(MEMBERS.map(|name| Member::start(&fleet.lab, name))).await?;
    for member in &mut members {
        member.charts.clone_from(&options.old_charts);
    }
    fleet.join(members).await?;
    // Each answer names its replica's process, so that a restart inside a pod shows too.
    let example = Example::read()?
        .with_code_edit("import socket", "import os, socket")
        .with_code_edit("socket.gethostname()", "f'{socket.gethostname()}/{os.getpid()}'");
    // One after the other, since two Rays that start together on a busy machine overrun Ray's own time limits.
    for step in [&example.clone().without_standby(), &example] {
        step.apply_with(fleet, &["--wait", "--timeout=10m"]).await?;
    }
    let load = Load::light(gateways.address, HOST);
    until_at_rest(fleet, &load).await?;
    if let Some(folder) = &options.write_fixtures {
        fixtures::write(fleet, &folder.join("member")).await?;
    }
    let pods = ray_pods(fleet).await?;

    println!("Taking a backup, and upgrading the control plane");
    fleet.backup("before.json").await?;
    programs.install("rayfleet")?;
    programs.install("rayfleet-control-plane")?;
    fleet.control_plane.stop().await?;
    fleet.start_control_planes().await?;
    programs.until_only_new_ones_run("rayfleet-control-plane", 1).await?;
    until_at_rest(fleet, &load).await?;

    println!("Upgrading the gateway's replicas, one at a time");
    programs.install("rayfleet-gateway")?;
    gateways.restart_in_turn(fleet).await?;
    programs.until_only_new_ones_run("rayfleet-gateway", 2).await?;
    until_at_rest(fleet, &load).await?;

    println!("Upgrading the agents with helm, one at a time");
    programs.install("rayfleet-agent")?;
    for name in MEMBERS {
        let member = fleet.member(name)?;
        member.charts = repository().join("charts");
        member.helm("member-agent", json!({})).await?;
        member.until_rolled_out("deployment/rayfleet-agent").await?;
    }
    // Each member has an agent, and two replicas of its ingress.
    programs
        .until_only_new_ones_run("rayfleet-agent", MEMBERS.len() * 3)
        .await?;
    fleet.until_no_copy_is_exposed(NAME).await?;
    until_at_rest(fleet, &load).await?;

    println!("Applying a new revision, which Ray can take without a restart");
    roll_out_a_setting(fleet, example).await?;
    until_at_rest(fleet, &load).await?;
    let pods_now = ray_pods(fleet).await?;
    ensure!(
        pods_now == pods,
        "Ray's pods have changed from {pods:#?} to {pods_now:#?}"
    );
    load.with_report(ensure_one_replica_answered)?;

    println!("Killing east");
    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    fleet
        .until_copies(NAME, &["east standby Lost 0%", "west active Serving 100%"])
        .await?;

    let report = load.stop().await?;
    println!("{report}");
    report.ensure_none_failed()?;
    println!(
        "No request failed, and none of Ray's {} pods was restarted or replaced",
        pods.len()
    );
    Ok(())
}

async fn until_at_rest(fleet: &Fleet, load: &Load) -> Result<()> {
    until("both gateway replicas are linked", 120, async || {
        let summary = fleet.json(&["status"]).await?;
        ensure!(summary["gatewayReplicas"] == 2, "{summary}");
        Ok(())
    })
    .await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    load.with_report(LoadReport::ensure_none_failed)
}

/// The rollout ends only once both new agents have carried it out.
async fn roll_out_a_setting(fleet: &Fleet, example: Example) -> Result<()> {
    let config = text(&example.service["spec"]["rayService"]["serveConfigV2"]);
    let config = config.replace("max_ongoing_requests: 200", "max_ongoing_requests: 300");
    example
        .with("rayService.serveConfigV2", config.into())
        .apply(fleet)
        .await?;
    let rolled_out = fleet.until_status(NAME, "revision 2 is rolled out", |status| {
        status.last_good_revision == 2 && status.phase == "Healthy"
    });
    rolled_out.await.map(drop)
}

/// By member and name: each pod's UID and its containers' ids, which a replacement or a restart changes.
async fn ray_pods(fleet: &Fleet) -> Result<BTreeMap<String, Vec<String>>> {
    let mut pods = BTreeMap::new();
    for member in fleet.members.values() {
        let found = member.list("pods").await?;
        ensure!(!found.is_empty(), "{} runs no Ray pod", member.name);
        for pod in found {
            let containers = pod["status"]["containerStatuses"]
                .as_array()
                .context("a pod has not started")?;
            let ids = containers
                .iter()
                .map(|container| &container["containerID"])
                .chain([&pod["metadata"]["uid"]]);
            let name = format!("{}/{}", member.name, text(&pod["metadata"]["name"]));
            pods.insert(name, ids.map(|id| text(id).to_owned()).collect());
        }
    }
    Ok(pods)
}

fn ensure_one_replica_answered(report: &LoadReport) -> Result<()> {
    let mut replicas = BTreeMap::new();
    for answer in &report.answers {
        let first = replicas.entry(&answer.member).or_insert(&answer.pod);
        ensure!(
            **first == answer.pod,
            "in {}, the replica {first} has given way to {}",
            answer.member,
            answer.pod
        );
    }
    Ok(())
}
