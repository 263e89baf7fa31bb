//! The cluster that has the traffic vanishes under load, or its replica dies. The cluster's cable is pulled, which from
//! outside is the same as its death, and it is back for the next run much sooner.

use std::{fs, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rayfleet_lab::{
    Exposure, Fleet, HUB, Lab, Load, LoadReport, ask,
    example::{Example, HOST, MIN_ANSWERS, NAME},
    metric, time_of, until,
};
use rayfleet_proto::{GetMemberRequest, ServiceStatus};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::figures::Figures;

/// HAProxy's runs have 1,000 requests, and the fault comes after a fifth of them.
const RUN: Duration = Duration::from_secs(20);
const FAR_ROUND_TRIP: Duration = Duration::from_millis(150);
const FAR_LOSS: f64 = 0.01;
const QUICK_CHECKS: &str = "timeout connect 300ms\n retries 3\n option redispatch 1\n retry-on all-retryable-errors
    default-server inter 200ms fall 2 on-marked-down shutdown-sessions";
const HAPROXY_SETUPS: [(&str, &str, &str); 3] = [
    ("default checks", "timeout connect 5s", "10s"),
    ("200 ms checks and retries", QUICK_CHECKS, "10s"),
    ("the same, and 1 s for any answer", QUICK_CHECKS, "1s"),
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Standby {
    Hot,
    Warm,
    /// A warm one, of a service with Serve's defaults.
    WarmUntuned,
    None,
}

impl Standby {
    fn is_warm(self) -> bool {
        matches!(self, Self::Warm | Self::WarmUntuned)
    }
}

/// Each replica takes five requests at once, so the standard load needs three, and a backlog one more.
const UNTUNED_CONFIG: &str = "applications:
  - name: word-count
    import_path: word_count:app
    deployments: [{name: WordCount, num_replicas: 4, ray_actor_options: {num_cpus: 0.1}}]";

pub async fn run(lab: &Arc<Lab>, runs: u8, only: Option<Standby>) -> Result<()> {
    let (mut fleet, mut figures) = (Fleet::start(lab).await?, Figures::default());
    let metrics = fleet.gateway.expose_metrics().await?;
    fleet.add_members(&["east", "west"]).await?;
    let example = Example::read()?
        .with("failover.failback", json!("Never"))
        .with("traffic.hold", json!("3m"));
    let warm = example.clone().with("placement.standby.capacityPercent", json!(0));
    let untuned = (warm.clone().with("rayService.serveConfigV2", json!(UNTUNED_CONFIG)))
        .with("rayService.excludeHeadPodFromServeSvc", json!(false));
    for (standby, example) in [
        (Standby::None, example.clone().without_standby()),
        (Standby::WarmUntuned, untuned),
        (Standby::Warm, warm),
        (Standby::Hot, example),
    ] {
        if only.is_some_and(|only| only != standby) {
            continue;
        }
        example.apply(&fleet).await?;
        for _ in 0..runs {
            fail_over(&mut fleet, standby, metrics, &mut figures).await?;
        }
        if standby == Standby::Hot {
            other_faults_and_haproxy(&mut fleet, runs, &mut figures).await?;
        }
    }
    figures.print("A whole cluster vanishes");
    Ok(())
}

/// For a service with a hot standby. It must come last, since HAProxy cannot use the ingress.
async fn other_faults_and_haproxy(fleet: &mut Fleet, runs: u8, figures: &mut Figures) -> Result<()> {
    for _ in 0..runs {
        fail_over_from_afar(fleet, figures).await?;
        kill_replica(fleet, figures).await?;
    }
    for _ in 0..runs {
        for setup in HAPROXY_SETUPS {
            fail_over_behind_haproxy(fleet, setup, figures).await?;
        }
    }
    Ok(())
}

/// Returns the member that has the traffic, and the other.
async fn until_at_rest(fleet: &Fleet, standby: Standby) -> Result<(ServiceStatus, [&'static str; 2])> {
    let is_at_rest = |status: &ServiceStatus| {
        let idle = status.copies.iter().filter(|copy| copy.health == "Idle").count();
        let is_settled = status
            .copies
            .iter()
            .all(|copy| copy.role == "active" || copy.weight == 0);
        status.phase == "Healthy" && status.holds("Protected") && is_settled && idle == usize::from(standby.is_warm())
    };
    let status = fleet.until_status(NAME, "it is at rest", is_at_rest).await?;
    let is_in_east = status.copy("east").is_some_and(|copy| copy.weight > 0);
    Ok((status, if is_in_east { ["east", "west"] } else { ["west", "east"] }))
}

async fn fail_over(fleet: &mut Fleet, standby: Standby, metrics: SocketAddr, figures: &mut Figures) -> Result<()> {
    let (_, [lost, survivor]) = until_at_rest(fleet, standby).await?;
    let load = Load::start(fleet.gateway.address, HOST);
    // Until the gateway's ramp after an earlier run has ended.
    load.until_answers_from(lost, Instant::now(), 5 * MIN_ANSWERS).await?;
    let wake_ups = || {
        anyhow::Ok(
            fs::read_to_string(&fleet.gateway.log)?
                .matches("is being woken")
                .count(),
        )
    };
    let earlier_wake_ups = wake_ups()?;
    let mut capacities = fleet.members[survivor].watch(
        &["rayservices"],
        r"{.metadata.annotations.rayfleet\.dev/capacity-percent}",
    )?;
    let mut workers =
        fleet.members[survivor].watch(&["pods", "--selector=ray.io/node-type=worker"], "{.status.podIP}")?;
    sleep(Duration::from_secs(1).mul_f64(1.0 + rand::random::<f64>())).await;
    fleet.members[lost].cut_off().await?;
    let fault = Instant::now();

    let detected = time_of("the loss is noticed", async || {
        if standby != Standby::None {
            ensure!(
                metric(metrics, "rayfleet_gateway_copy_answering", lost).await? == 0.0,
                "it is still in use"
            );
            return Ok(());
        }
        let member = fleet
            .api()
            .await?
            .get_member(GetMemberRequest { name: lost.into() })
            .await?
            .into_inner()
            .member;
        member
            .filter(|member| member.state == "Silent")
            .map(drop)
            .context("it is not silent")
    })
    .await?;
    let mut steps = vec![(
        if standby == Standby::None {
            "detection, by heartbeats"
        } else {
            "detection, by probes"
        },
        detected,
    )];
    if standby != Standby::Hot {
        let decided = time_of("something is done about it", async || match standby {
            Standby::Warm | Standby::WarmUntuned => (wake_ups()? > earlier_wake_ups)
                .then_some(())
                .context("nothing is woken"),
            _ => fleet
                .status(NAME)
                .await?
                .copy(survivor)
                .map(drop)
                .context("there is no new copy"),
        });
        steps.push(("decision", decided.await?));
        steps.push(("delivery", capacities.until(|percent| percent == "100").await?.1));
        let worker = SocketAddr::new(workers.until(|address| !address.is_empty()).await?.0.parse()?, 8000);
        let answers = async || timeout(Duration::from_secs(5), ask(worker, HOST, 0, Duration::ZERO)).await?;
        steps.push(("Ray's start-up", time_of("the worker answers", answers).await?));
    }
    let answered = load.until_answers_from(survivor, fault, MIN_ANSWERS).await?.received;
    steps.push(("the rest", answered));
    let report = load.stop().await?;
    let mut before = fault;
    for (step, at) in steps {
        figures.record_time(&format!("{standby:?}: {step}"), before, at);
        before = before.max(at);
    }
    figures.record_time(
        &format!("{standby:?}: from the fault to the first answer"),
        fault,
        answered,
    );
    record_requests(&format!("{standby:?}"), &report, figures);
    recover_after_failover(fleet, [lost, survivor]).await
}

fn record_requests(case: &str, report: &LoadReport, figures: &mut Figures) {
    let repeated = report.answers.iter().filter(|answer| answer.was_repeated);
    figures.record(format!("{case}: slowest request, s"), report.slowest().as_secs_f64());
    figures.record(format!("{case}: failed requests"), report.failed() as f64);
    figures.record(format!("{case}: sent twice"), repeated.count() as f64);
}

async fn fail_over_from_afar(fleet: &mut Fleet, figures: &mut Figures) -> Result<()> {
    let (_, [lost, survivor]) = until_at_rest(fleet, Standby::Hot).await?;
    fleet.member(lost)?.move_far_away(FAR_ROUND_TRIP, FAR_LOSS).await?;
    let load = Load::start(fleet.gateway.address, HOST);
    load.until_answers_from(lost, Instant::now(), 5 * MIN_ANSWERS).await?;
    fleet.members[lost].cut_off().await?;
    load.until_answers_from(survivor, Instant::now(), MIN_ANSWERS).await?;
    record_requests("Hot, from afar", &load.stop().await?, figures);
    recover_after_failover(fleet, [lost, survivor]).await
}

/// It is the only replica of the copy that has the traffic.
async fn kill_replica(fleet: &Fleet, figures: &mut Figures) -> Result<()> {
    let (_, [active, standby]) = until_at_rest(fleet, Standby::Hot).await?;
    let load = Load::start(fleet.gateway.address, HOST);
    load.until_answers_from(active, Instant::now(), 5 * MIN_ANSWERS).await?;
    let kill = "pkill -9 -f ^ray::ServeReplica";
    fleet.members[active].run_in("worker", kill).await?;
    let fault = Instant::now();
    let moved = load.until_answers_from(standby, fault, 1).await?.received;
    load.until_answers_from(active, Instant::now(), MIN_ANSWERS).await?;
    let report = load.stop().await?;
    figures.record_time("Hot, a replica dies: until the standby answers", fault, moved);
    let later = report.answers.iter().filter(|answer| answer.sent > moved);
    let slowest_later = later.map(|answer| answer.delay).max().unwrap_or_default();
    figures.record(
        "Hot, a replica dies: slowest request sent after that, s",
        slowest_later.as_secs_f64(),
    );
    record_requests("Hot, a replica dies", &report, figures);
    Ok(())
}

async fn recover_after_failover(fleet: &mut Fleet, [lost, survivor]: [&str; 2]) -> Result<()> {
    let is_replaced = |status: &ServiceStatus| status.copy(survivor).is_some_and(|copy| copy.role == "active");
    fleet
        .until_status(NAME, "the other copy is active", is_replaced)
        .await?;
    recover(fleet, lost).await
}

async fn recover(fleet: &mut Fleet, name: &str) -> Result<()> {
    fleet.member(name)?.recover().await?;
    fleet.until_member_is(name, "Ready").await
}

async fn fail_over_behind_haproxy(
    fleet: &mut Fleet,
    (name, settings, limit): (&str, &str, &str),
    figures: &mut Figures,
) -> Result<()> {
    for member in fleet.members.values_mut() {
        member.set_exposure(Exposure::Plain).await?;
    }
    let is_plain = |status: &ServiceStatus| status.copies.iter().all(|copy| copy.address.starts_with("http://"));
    fleet
        .until_status(NAME, "its copies are exposed plainly", is_plain)
        .await?;
    let ((status, members), frontend) = (until_at_rest(fleet, Standby::Hot).await?, SocketAddr::from((HUB, 9080)));
    let [first, second] = members.map(|member| {
        status
            .copy(member)
            .map_or("", |copy| copy.address.trim_start_matches("http://"))
    });
    let mut haproxy = fleet.lab.start_haproxy(&format!(
        "listen serve
            mode http
            bind {frontend}
            timeout client 5m
            timeout server {limit}
            option httpchk GET /-/healthz
            {settings}
            server first {first} check
            server second {second} check backup\n"
    ))?;
    until("HAProxy answers", 30, async || {
        ask(frontend, HOST, 0, Duration::ZERO).await
    })
    .await?;
    let (load, started) = (Load::start(frontend, HOST), Instant::now());
    sleep(RUN / 5).await;
    fleet.members[members[0]].cut_off().await?;
    sleep_until(started + RUN).await;
    let report = load.stop().await?;
    haproxy.kill().await?;
    figures.record(format!("HAProxy, {name}: failed requests"), report.failed() as f64);
    figures.record(
        format!("HAProxy, {name}: slowest answer, s"),
        report.slowest().as_secs_f64(),
    );
    recover(fleet, members[0]).await
}
