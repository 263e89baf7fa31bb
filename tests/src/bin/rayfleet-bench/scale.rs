//! A real control plane and a real gateway, with many pretended members.

use std::{env, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayfleet_lab::{Run, get, until};
use rayfleet_proto::{create_token_request::Subject, fleet_api_client::FleetApiClient, *};
use rayfleet_startup::config;
use serde_json::json;
use tokio::{
    process::Command,
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::transport::Channel;

use crate::{
    contenders::{Contender, free_address},
    pretender::{self, Deliveries},
    summary,
};

const SERVICES_FOR_A_MEMBER: usize = 10;
const REVISIONS: usize = 3;
const BATCH: usize = 100;
const CHANGES: usize = 20;
const QUERIES: usize = 2000;
const IDLE: Duration = Duration::from_secs(10);
const PATIENCE: u64 = 300;

#[derive(Args)]
pub struct Scale {
    /// There are ten times as many services, with two copies each
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=2000))]
    members: u16,
    /// Keep the store in an etcd of one member
    #[arg(long)]
    etcd: bool,
}

/// Of about 4 KiB, and like no other.
fn manifest(index: usize, revision: usize) -> String {
    let variables: Vec<_> = (0..24)
        .map(|it| json!({"name": format!("SETTING_{it}"), "value": format!("{index}-{revision}-{it:032}")}))
        .collect();
    let resources = json!({"limits": {"cpu": 2, "memory": "8Gi"}});
    let template = json!({"spec": {"containers": [{"name": "ray", "image": format!("model:{revision}"), "env": variables, "resources": resources}]}});
    let cluster = json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": [{"groupName": "cpu", "replicas": 1, "template": template}]});
    let spec = json!({
        "placement": {"standby": {"count": 1, "capacityPercent": 100}}, "rollout": {"bake": "0s"},
        "rayService": {"serveConfigV2": "applications: [{import_path: 'model:app'}]", "rayClusterConfig": cluster},
    });
    json!({"apiVersion": "rayfleet.dev/v1", "kind": "FleetService", "metadata": {"name": format!("s{index}")}, "spec": spec}).to_string()
}

struct Site<'a> {
    folder: &'a Path,
    api: FleetApiClient<Channel>,
    services: usize,
}

fn program(folder: &Path, name: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?.with_file_name(name));
    command.current_dir(folder).env("RAYFLEET_LOG", "warn");
    Ok(command)
}

async fn connect(folder: &Path) -> Result<FleetApiClient<Channel>> {
    let connected = until("the control plane answers", 60, async || {
        config::read(&folder.join("fleet/admin.yaml"))?.connect().await
    });
    Ok(FleetApiClient::new(connected.await?))
}

impl Site<'_> {
    async fn token(&mut self, subject: Subject) -> Result<String> {
        Ok(self
            .api
            .create_token(CreateTokenRequest { subject: Some(subject), ..Default::default() })
            .await?
            .into_inner()
            .token)
    }

    async fn apply(&mut self, indices: impl Iterator<Item = usize>, revision: usize) -> Result<()> {
        let manifests =
            indices.map(|index| Manifest { name: String::new(), text: manifest(index, revision) }).collect();
        Ok(self.api.apply_services(ApplyServicesRequest { manifests, ..Default::default() }).await.map(drop)?)
    }

    /// Until so many members are ready, and every service is healthy and protected.
    async fn until_well(&mut self, members: usize) -> Result<()> {
        let what = format!("all is well (see {})", self.folder.display());
        until(&what, PATIENCE, async || {
            let summary = self.api.get_fleet_summary(GetFleetSummaryRequest {}).await?.into_inner();
            let counts = [summary.services.get("Healthy"), summary.members.get("Ready")]
                .map(|count| count.copied().unwrap_or(0) as usize);
            ensure!(counts == [self.services, members] && summary.unprotected_services == 0, "{summary:?}");
            Ok(())
        })
        .await
    }

    async fn query_p99(&mut self) -> Result<f64> {
        let mut times = Vec::new();
        for turn in 0..QUERIES {
            let (name, asked) = (format!("s{}", turn * 7 % self.services), Instant::now());
            self.api.get_service(GetServiceRequest { name, namespace: String::new() }).await?;
            times.push(asked.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[QUERIES * 99 / 100])
    }

    /// For each, the milliseconds until the first member has it.
    async fn change_some(&mut self, deliveries: &Deliveries) -> Result<Vec<f64>> {
        let mut times = Vec::new();
        for index in 0..CHANGES {
            let applied = Instant::now();
            self.apply([index].into_iter(), REVISIONS).await?;
            times.push(loop {
                if let Some(at) = deliveries.lock().get(&format!("s{index}")).filter(|at| **at > applied) {
                    break (*at - applied).as_secs_f64() * 1e3;
                }
                ensure!(applied.elapsed().as_secs() < PATIENCE, "s{index} was not delivered");
                sleep(Duration::from_millis(1)).await;
            });
        }
        Ok(times)
    }
}

async fn commits(metrics: SocketAddr) -> Result<u64> {
    let sheet = get(metrics, "/metrics").await?;
    Ok(sheet
        .lines()
        .find_map(|line| line.strip_prefix("rayfleet_store_commit_seconds_count "))
        .context("no such metric")?
        .parse()?)
}

fn row(measure: &str, figure: impl std::fmt::Display) {
    println!("| {measure} | {figure} |");
}

fn start_etcd(folder: &Path, url: &str) -> Result<tokio::process::Child> {
    let tools = env::var_os("RAYFLEET_TOOLS").context("run this through ./dev")?;
    let mut etcd = Command::new(Path::new(&tools).join("env/bin/etcd"));
    etcd.current_dir(folder).args(["--listen-client-urls", url, "--advertise-client-urls", url]);
    etcd.arg(format!("--listen-peer-urls=http://{}", free_address()?)).start(&folder.join("etcd.log"))
}

pub async fn run(Scale { members, etcd }: Scale) -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let (scratch, members) = (tempfile::tempdir()?, usize::from(members));
    let (folder, [address, metrics, store, edge]) =
        (scratch.path(), [free_address()?, free_address()?, free_address()?, free_address()?]);
    let _etcd = etcd.then(|| start_etcd(folder, &format!("http://{store}"))).transpose()?;
    let start_control_plane = || {
        let mut command = program(folder, "rayfleet-control-plane")?;
        command.args([
            "--data-dir=fleet",
            "--allow-loopback",
            &format!("--listen={address}"),
            &format!("--metrics-listen={metrics}"),
        ]);
        let process =
            command.args(etcd.then(|| format!("--etcd=http://{store}"))).start(&folder.join("control-plane.log"))?;
        anyhow::Ok(Contender { name: "control plane", address, process })
    };
    let mut control_plane = start_control_plane()?;
    let mut site = Site { folder, api: connect(folder).await?, services: members * SERVICES_FOR_A_MEMBER };
    let (deliveries, mut living) = (Deliveries::default(), Vec::<JoinSet<()>>::new());
    for name in (0..members).map(|index| format!("m{index}")) {
        living.push(
            pretender::start(&name, &site.token(Subject::Member(name.clone())).await?, deliveries.clone()).await?,
        );
    }

    println!("| {members} members, {} services | |\n|---|---|", site.services);
    for revision in 0..REVISIONS {
        let started = Instant::now();
        for first in (0..site.services).step_by(BATCH) {
            site.apply(first..site.services.min(first + BATCH), revision).await?;
        }
        site.until_well(members).await?;
        row(
            &format!("Revision {} of every service, s", revision + 1),
            format!("{:.1}", started.elapsed().as_secs_f64()),
        );
    }
    let mut gateway = program(folder, "rayfleet-gateway")?;
    gateway.args([
        "--data-dir=gateway",
        "--allow-loopback",
        &format!("--listen={edge}"),
        "--join",
        &site.token(Subject::Gateway("edge".into())).await?,
    ]);
    let gateway = Contender { name: "gateway", address: edge, process: gateway.start(&folder.join("gateway.log"))? };
    // Each member's loss is rehearsed after any change, one every 50 ms, and a round may just have begun.
    sleep(IDLE + Duration::from_millis(100) * members.try_into()?).await;
    site.until_well(members).await?;

    let (written, before) = (commits(metrics).await?, [control_plane.cpu_seconds()?, gateway.cpu_seconds()?]);
    sleep(IDLE).await;
    for (program, before) in [&control_plane, &gateway].into_iter().zip(before) {
        row(
            &format!("Idle {}, cores", program.name),
            format!("{:.3}", (program.cpu_seconds()? - before) / IDLE.as_secs_f64()),
        );
        row(&format!("Idle {}, MiB", program.name), program.memory()? >> 10);
    }
    row("Idle store writes", commits(metrics).await? - written);
    row("Status query, p99 ms", format!("{:.2}", site.query_p99().await?));
    row("From an apply to a member, ms", summary(site.change_some(&deliveries).await?, 1));
    site.until_well(members).await?;

    let (survivors, lost) = (members - members / 10, Instant::now());
    living.truncate(survivors);
    site.until_well(survivors).await?;
    row("A tenth of the members die: all protected again, s", format!("{:.1}", lost.elapsed().as_secs_f64()));

    control_plane.process.kill().await?;
    let (restarted, _control_plane) = (Instant::now(), start_control_plane()?);
    site.api = connect(folder).await?;
    site.until_well(survivors).await?;
    row("A restart, at which all reconnect: full view, s", format!("{:.1}", restarted.elapsed().as_secs_f64()));
    Ok(())
}
