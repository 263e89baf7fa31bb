//! A real control plane and a real gateway, with many fake members.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayfleet_lab::{Run, Usage, store_commits, time_of, tools::tools_folder, until};
use rayfleet_proto::{create_token_request::Subject, fleet_api_client::FleetApiClient, *};
use rayfleet_startup::config;
use serde_json::json;
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep},
};
use tonic::transport::Channel;

use crate::{
    fake_member::{self, Deliveries},
    figures::{Figures, percentile},
    loopback::{free_address, program},
};

const SERVICES_FOR_A_MEMBER: usize = 10;
const REVISIONS: usize = 3;
const BATCH: usize = 100;
const CHANGES: usize = 100;
const QUERIES: usize = 2000;
const IDLE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Scale {
    /// There are ten times as many services, with two copies each
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=3000))]
    members: u16,
    /// Keep the store in an etcd of one member
    #[arg(long)]
    etcd: bool,
}

struct Client {
    api: FleetApiClient<Channel>,
    services: usize,
}

async fn connect(folder: &Path) -> Result<FleetApiClient<Channel>> {
    let connect = async || config::read(&folder.join("fleet/admin.yaml"))?.connect().await;
    Ok(FleetApiClient::new(
        until("the control plane answers", 60, connect).await?,
    ))
}

impl Client {
    async fn token(&mut self, subject: Subject) -> Result<String> {
        let request = CreateTokenRequest {
            subject: Some(subject),
            ..Default::default()
        };
        Ok(self.api.create_token(request).await?.into_inner().token)
    }

    async fn apply(&mut self, indices: impl Iterator<Item = usize>, revision: usize) -> Result<()> {
        let placement = json!({"standby": {"count": 1, "capacityPercent": 100}});
        let manifests = indices
            .map(|index| fake_member::manifest(index, revision, &placement))
            .collect();
        Ok(self
            .api
            .apply_services(ApplyServicesRequest {
                manifests,
                ..Default::default()
            })
            .await
            .map(drop)?)
    }

    /// Waits until this many members are ready, and every service is healthy and protected.
    async fn until_healthy(&mut self, members: usize) -> Result<Instant> {
        until("the fleet is healthy", 120, async || {
            let summary = self
                .api
                .get_fleet_summary(GetFleetSummaryRequest {})
                .await?
                .into_inner();
            let counts = [summary.services.get("Healthy"), summary.members.get("Ready")]
                .map(|count| count.copied().unwrap_or(0) as usize);
            ensure!(
                counts == [self.services, members] && summary.unprotected_services == 0,
                "{summary:?}"
            );
            Ok(Instant::now())
        })
        .await
    }

    async fn status(&mut self, index: usize) -> Result<ServiceStatus> {
        let request = GetServiceRequest {
            name: format!("s{index}"),
            namespace: String::new(),
        };
        self.api
            .get_service(request)
            .await?
            .into_inner()
            .service
            .and_then(|it| it.status)
            .context("no status")
    }

    /// Each copy's service, member and role.
    async fn copies(&mut self) -> Result<BTreeSet<(usize, String, String)>> {
        let mut copies = BTreeSet::new();
        for index in 0..self.services {
            copies.extend(
                self.status(index)
                    .await?
                    .copies
                    .into_iter()
                    .map(|copy| (index, copy.member, copy.role)),
            );
        }
        Ok(copies)
    }

    async fn query_p99(&mut self) -> Result<f64> {
        let mut times = Vec::new();
        for turn in 0..QUERIES {
            let asked = Instant::now();
            self.status(turn * 7 % self.services).await?;
            times.push(asked.elapsed().as_secs_f64() * 1e3);
        }
        Ok(percentile(&mut times, 99))
    }

    /// Changes services one by one, each until its rollout has ended. Returns the median time until a member had it.
    async fn change_some(&mut self, deliveries: &Deliveries) -> Result<f64> {
        let mut times = Vec::new();
        for index in 0..CHANGES {
            let (name, applied) = (format!("s{index}"), Instant::now());
            deliveries.lock().remove(&name);
            self.apply([index].into_iter(), REVISIONS).await?;
            time_of("its rollout has ended", async || {
                (self.status(index).await?.phase == "Healthy")
                    .then_some(())
                    .context("not yet")
            })
            .await?;
            times.push((*deliveries.lock().get(&name).context("no member got it")? - applied).as_secs_f64() * 1e3);
        }
        Ok(percentile(&mut times, 50))
    }

    async fn measure_idle_and_changes(
        &mut self,
        programs: [(&str, Usage); 2],
        metrics: SocketAddr,
        deliveries: &Deliveries,
        figures: &mut Figures,
    ) -> Result<()> {
        let cpu = || anyhow::Ok([programs[0].1.cpu_seconds()?, programs[1].1.cpu_seconds()?]);
        let (written, first) = (store_commits(metrics).await?, cpu()?);
        sleep(IDLE).await;
        let (second, rested) = (cpu()?, Instant::now());
        figures.record("Idle: store writes", store_commits(metrics).await? - written);
        figures.record(
            "One change: from the apply to a member, median, ms",
            self.change_some(deliveries).await?,
        );
        // With what they have left to do in the background.
        sleep(IDLE / 2).await;
        let (third, busy_for) = (cpu()?, rested.elapsed().as_secs_f64());
        for (index, (name, usage)) in programs.iter().enumerate() {
            let idle = (second[index] - first[index]) / IDLE.as_secs_f64();
            let extra = third[index] - second[index] - idle * busy_for;
            figures.record(format!("{name}: idle, cores"), idle);
            figures.record(format!("{name}: CPU for one change, ms"), extra * 1e3 / CHANGES as f64);
            figures.record(format!("{name}: MiB"), usage.mib()?);
        }
        Ok(())
    }
}

fn start_etcd(folder: &Path, url: &str) -> Result<Child> {
    let mut etcd = Command::new(tools_folder()?.join("env/bin/etcd"));
    etcd.current_dir(folder)
        .args(["--listen-client-urls", url, "--advertise-client-urls", url]);
    etcd.arg(format!("--listen-peer-urls=http://{}", free_address()?))
        .start(&folder.join("etcd.log"))
}

pub async fn run(Scale { members, etcd }: Scale, runs: u8) -> Result<()> {
    let mut figures = Figures::default();
    for _ in 0..runs {
        let mut folder = tempfile::tempdir()?;
        let outcome = run_once(folder.path(), members.into(), etcd, &mut figures).await;
        folder.disable_cleanup(outcome.is_err());
        outcome.with_context(|| format!("the logs are in {}", folder.path().display()))?;
    }
    figures.print(&format!(
        "{members} members, on {}",
        if etcd { "etcd" } else { "the embedded store" }
    ));
    Ok(())
}

async fn run_once(folder: &Path, members: usize, etcd: bool, figures: &mut Figures) -> Result<()> {
    let [address, metrics, store, edge] = [free_address()?, free_address()?, free_address()?, free_address()?];
    let _etcd = etcd
        .then(|| start_etcd(folder, &format!("http://{store}")))
        .transpose()?;
    let start_control_plane = || {
        let mut command = program(folder, "rayfleet-control-plane")?;
        command
            .args(["--data-dir=fleet", "--allow-loopback"])
            .args(etcd.then(|| format!("--etcd=http://{store}")));
        command.args([format!("--listen={address}"), format!("--metrics-listen={metrics}")]);
        command.start(&folder.join("control-plane.log"))
    };
    let mut control_plane = start_control_plane()?;
    let mut client = Client {
        api: connect(folder).await?,
        services: members * SERVICES_FOR_A_MEMBER,
    };
    let (deliveries, mut running) = (Deliveries::default(), Vec::new());
    for name in (0..members).map(|index| format!("m{index}")) {
        let token = client.token(Subject::Member(name.clone())).await?;
        running.push(fake_member::start(&name, &token, Ipv4Addr::LOCALHOST, deliveries.clone()).await?);
    }
    let mut gateway = program(folder, "rayfleet-gateway")?;
    gateway.args([
        "--data-dir=gateway",
        "--allow-loopback",
        &format!("--listen={edge}"),
        "--join",
    ]);
    let gateway = gateway
        .arg(client.token(Subject::Gateway("edge".into())).await?)
        .start(&folder.join("gateway.log"))?;
    for revision in 0..REVISIONS {
        let started = Instant::now();
        for first in (0..client.services).step_by(BATCH) {
            client
                .apply(first..client.services.min(first + BATCH), revision)
                .await?;
        }
        figures.record_time(
            &format!("Revision {} of every service", revision + 1),
            started,
            client.until_healthy(members).await?,
        );
    }
    // Until the last failure simulation, of which there is one every 50 ms.
    sleep(IDLE / 2 + Duration::from_millis(50) * members.try_into()?).await;
    figures.record("Status query, p99, ms", client.query_p99().await?);
    let programs = [
        ("Control plane", Usage::of(&control_plane)?),
        ("Gateway", Usage::of(&gateway)?),
    ];
    client
        .measure_idle_and_changes(programs, metrics, &deliveries, figures)
        .await?;

    let (survivors, lost) = (members - members / 10, Instant::now());
    running.truncate(survivors);
    figures.record_time(
        "A tenth of the members die: all is protected again",
        lost,
        client.until_healthy(survivors).await?,
    );
    let peak = Usage::of(&control_plane)?.peak_mib()?;

    let before = client.copies().await?;
    control_plane.kill().await?;
    let (restarted, control_plane) = (Instant::now(), start_control_plane()?);
    client.api = connect(folder).await?;
    figures.record_time(
        "A restart, at which all reconnect: full view",
        restarted,
        client.until_healthy(survivors).await?,
    );
    figures.record(
        "Copies that the restart changed",
        client.copies().await?.symmetric_difference(&before).count() as f64,
    );
    figures.record("Control plane: peak before that, MiB", peak);
    figures.record(
        "Control plane: peak in that restart, MiB",
        Usage::of(&control_plane)?.peak_mib()?,
    );
    Ok(())
}
