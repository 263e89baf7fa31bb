//! A real control plane and a real gateway, with many fake members.

mod client;
mod replicas;

use std::{net::Ipv4Addr, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayfleet_lab::{Run, Usage, get, metric, time_of, until};
use rayfleet_proto::create_token_request::Subject;
use tokio::{
    process::Child,
    time::{Instant, sleep},
};

use self::{
    client::{Client, IDLE, REVISIONS, connect},
    replicas::{Etcd, Replica},
};
use crate::{
    fake_member::{self, Deliveries},
    far_link::FarLink,
    figures::Figures,
    loopback::{free_address, program},
    threads::ELSEWHERE,
};

const SERVICES_FOR_A_MEMBER: usize = 10;
const BATCH: usize = 100;
const ROUND_TRIP_TO_ETCD: Duration = Duration::from_millis(80);

#[derive(Args)]
pub struct Scale {
    /// There are ten times as many services, with two copies each
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=5000))]
    members: u16,
    /// Keep the store in an etcd of one member
    #[arg(long)]
    etcd: bool,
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
    let etcd = etcd.then(|| Etcd::start(folder)).transpose()?;
    let store = etcd.as_ref().map(|etcd| etcd.address);
    let (first, second, edge) = (Replica::new("fleet")?, Replica::new("follower")?, free_address()?);
    let mut advertised = vec![first.address];
    advertised.extend(store.map(|_| second.address));
    let mut control_plane = first.start(folder, &advertised, store)?;
    let mut client = Client {
        api: connect(folder).await?,
        services: members * SERVICES_FOR_A_MEMBER,
    };
    let (deliveries, mut running) = (Deliveries::default(), Vec::new());
    for name in (0..members).map(member_name) {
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
    // Until the last failure simulation. A round of them takes 50 ms for each member, and at most 25 s.
    sleep(IDLE / 2 + Duration::from_millis(50) * members.min(500).try_into()?).await;
    figures.record("Status query, p99, ms", client.query_p99().await?);
    let programs = [
        ("Control plane", Usage::of(&control_plane)?),
        ("Gateway", Usage::of(&gateway)?),
    ];
    client
        .measure_idle_and_changes(programs, first.metrics, &deliveries, figures)
        .await?;

    let survivors = members - members / 10;
    let affected = client
        .services_in((survivors..members).map(member_name).collect())
        .await?;
    deliveries.lock().clear();
    let lost = Instant::now();
    running.truncate(survivors);
    // Until the loss has been noticed, every service still looks protected.
    until("every lost copy has a replacement", 300, async || {
        let delivered = deliveries.lock();
        ensure!(
            affected.iter().all(|name| delivered.contains_key(name)),
            "some have none"
        );
        Ok(())
    })
    .await?;
    figures.record_time(
        "A tenth of the members die: all is protected again",
        lost,
        client.until_healthy(survivors).await?,
    );
    figures.record(
        "Control plane: peak so far, MiB",
        Usage::of(&control_plane)?.peak_mib()?,
    );
    measure_exports(folder, Usage::of(&control_plane)?, figures).await?;

    let before = client.copies().await?;
    control_plane.kill().await?;
    let (restarted, control_plane) = (Instant::now(), first.start(folder, &advertised, store)?);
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
    figures.record(
        "Control plane: peak in that restart, MiB",
        Usage::of(&control_plane)?.peak_mib()?,
    );

    let Some(store) = store else { return Ok(()) };
    let link = FarLink::to(store).await?;
    let follower = second.start(folder, &advertised, Some(link.address))?;
    let died = change_leader(control_plane, (&second, &follower), &link, figures).await?;
    client.api = connect(folder).await?;
    figures.record_time(
        "The leader dies: full view",
        died,
        client.until_healthy(survivors).await?,
    );
    Ok(())
}

fn member_name(index: usize) -> String {
    format!("m{index}")
}

async fn measure_exports(folder: &Path, control_plane: Usage, figures: &mut Figures) -> Result<()> {
    let exports = [
        ("A backup", &["backup", "/dev/null"][..]),
        ("get -o yaml", &["get", "services", "-o=yaml"]),
    ];
    for (name, arguments) in exports {
        let mut command = program(folder, "rayfleet")?;
        command.arg("--config=fleet/admin.yaml").args(arguments);
        let (started, mut process) = (Instant::now(), command.start(&folder.join("export.log"))?);
        let (usage, mut peaks) = (Usage::of(&process)?, [0.0_f64; 2]);
        while process.try_wait()?.is_none() {
            peaks[0] = usage.peak_mib().unwrap_or(peaks[0]);
            peaks[1] = peaks[1].max(control_plane.mib()?);
            sleep(Duration::from_millis(20)).await;
        }
        ensure!(process.wait().await?.success(), "{name} has failed");
        figures.record_time(name, started, Instant::now());
        figures.record(format!("{name}: the CLI's peak, MiB"), peaks[0]);
        figures.record(format!("{name}: the control plane's peak, MiB"), peaks[1]);
    }
    Ok(())
}

/// Kills the leader once the follower is ready, and has etcd far away. Returns when the leader died.
async fn change_leader(
    mut leader: Child,
    (follower, process): (&Replica, &Child),
    link: &FarLink,
    figures: &mut Figures,
) -> Result<Instant> {
    until("the follower is ready", 300, async || {
        let answer = get(follower.metrics, "/readyz").await?;
        ensure!(answer.starts_with("200"), "{answer}");
        Ok(())
    })
    .await?;
    figures.record("A follower: MiB", Usage::of(process)?.mib()?);
    link.round_trip.send_replace(ROUND_TRIP_TO_ETCD);
    leader.kill().await?;
    let died = Instant::now();
    let metrics = follower.metrics;
    let plans = ELSEWHERE.spawn(time_of("the follower leads", move || async move {
        ensure!(metric(metrics, "rayfleet_leader ", "").await? == 1.0, "not yet");
        Ok(())
    }));
    figures.record_time("The leader dies: another has planned", died, plans.await??);
    Ok(died)
}
