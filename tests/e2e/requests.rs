//! Faults that are smaller than a cluster's death, with real Ray under load. No retryable request may fail.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use rayfleet_lab::{Fleet, Load, ask, example::POISON_ID, get, holds_for, metric_in, until};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{
        AT_REST, Example, HOST, MIN_ANSWERS, NAME, WORKER_GROUPS, in_two_members, load_on_east, on_extra_node,
        stop_load, with_deployment,
    },
    objects::{RAY_TIMEOUT_SECONDS, text},
};

/// The gateway's own view of the example's copies.
struct Metrics(SocketAddr);

impl Metrics {
    async fn of(&self, name: &str, member: &str, label: &str) -> Result<f64> {
        let page = get(self.0, "/metrics").await?;
        Ok(metric_in(&page, name, &[&format!("member=\"{member}\""), label]).unwrap_or(0.0))
    }

    async fn attempts(&self, member: &str, outcome: &str) -> Result<f64> {
        self.of(
            "rayfleet_gateway_attempts_total",
            member,
            &format!("outcome=\"{outcome}\""),
        )
        .await
    }
}

async fn deploy(fleet: &mut Fleet, example: Example) -> Result<Metrics> {
    let metrics = Metrics(fleet.gateway.expose_metrics().await?);
    example.deploy(fleet).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    Ok(metrics)
}

async fn event_count(fleet: &Fleet) -> Result<usize> {
    Ok(fleet
        .rayfleet(&["events", NAME, "--limit=10000"])
        .await?
        .lines()
        .count())
}

pub async fn a_replicas_death_fails_no_request_and_a_poisonous_one_costs_two(fleet: &mut Fleet) -> Result<()> {
    replicas_die(fleet, in_two_members()?.with_faults()).await
}

pub async fn a_replicas_death_fails_no_request(fleet: &mut Fleet) -> Result<()> {
    replicas_die(fleet, in_two_members()?.with_faults()).await
}

async fn replicas_die(fleet: &mut Fleet, example: Example) -> Result<()> {
    let metrics = deploy(fleet, example).await?;
    let load = load_on_east(fleet).await?;
    fleet.members["east"]
        .run_in("worker", "kill -9 $(pgrep -f ^ray::ServeReplica)")
        .await?;
    load.until_answers_from("west", Instant::now(), 1).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await?;
    let deaths = async || {
        anyhow::Ok(metrics.attempts("east", "ReplicaDied").await? + metrics.attempts("west", "ReplicaDied").await?)
    };
    let before = deaths().await?;
    assert!(before > 0.0, "the gateway did not recognize the death");

    fleet.until_copies(NAME, &AT_REST).await?;
    for _ in 0..3 {
        let refusal = ask(fleet.gateway.address, HOST, POISON_ID, Duration::ZERO).await;
        let refusal = refusal.err().context("it was answered")?.to_string();
        assert!(refusal.contains("two replicas have died"), "{refusal}");
    }
    assert_eq!(deaths().await? - before, 2.0);
    ask(fleet.gateway.address, HOST, 1, Duration::ZERO).await.map(drop)
}

pub async fn neither_a_new_controller_nor_a_worker_deleted_by_force_fails_a_request(fleet: &mut Fleet) -> Result<()> {
    deploy(fleet, in_two_members()?).await?;
    let load = load_on_east(fleet).await?;
    let east = &fleet.members["east"];

    let events = event_count(fleet).await?;
    let controller = async || east.run_in("head", "pgrep -f ^ray::ServeController").await;
    let killed = controller().await?;
    east.run_in("head", &format!("kill -9 {killed}")).await?;
    until("Serve has a new controller", RAY_TIMEOUT_SECONDS, async || {
        ensure!(controller().await? != killed, "it has the old one");
        Ok(())
    })
    .await?;
    load.until_answers_from("east", Instant::now(), 2 * MIN_ANSWERS).await?;
    assert_eq!(
        event_count(fleet).await?,
        events,
        "{}",
        fleet.rayfleet(&["events", NAME]).await?
    );

    let worker = "--selector=ray.io/node-type=worker";
    east.kubectl(&["delete", "pods", worker, "--force", "--grace-period=0"])
        .await?;
    load.until_answers_from("west", Instant::now(), 1).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}

pub async fn a_copy_that_only_raises_or_only_hangs_loses_its_traffic_and_shows_as_failing(
    fleet: &mut Fleet,
) -> Result<()> {
    let metrics = deploy(fleet, in_two_members()?.with_faults()).await?;
    let load = load_on_east(fleet).await?;
    let east = &fleet.members["east"];
    for fault in ["raise", "hang"] {
        let began = Instant::now();
        east.run_in("worker", &format!("touch /tmp/{fault}")).await?;
        until("the gateway has ejected the copy", RAY_TIMEOUT_SECONDS, async || {
            ensure!(
                metrics.of("rayfleet_gateway_copy_outlier", "east", "").await? == 1.0,
                "it has not"
            );
            Ok(())
        })
        .await?;
        print!("[{fault}: ejected after {:.1} s] ", began.elapsed().as_secs_f64());
        fleet
            .until_copies(NAME, &["east active Failing 0%", "west standby Serving 100%"])
            .await?;
        east.run_in("worker", &format!("rm /tmp/{fault}")).await?;
        fleet.until_copies(NAME, &AT_REST).await?;
        load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    }
    stop_load(load).await.map(drop)
}

pub async fn overload_spills_to_the_standby_and_is_refused_only_when_both_are_full(fleet: &mut Fleet) -> Result<()> {
    // The light load then keeps 30 requests in flight.
    let example = in_two_members()?.with_code_edit("question.get(\"seconds\", 0)", "1.5");
    let example = with_deployment(example, json!({"max_ongoing_requests": 20, "max_queued_requests": 5}));
    let metrics = deploy(fleet, example).await?;
    let load = Load::light(fleet.gateway.address, HOST);
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    let report = stop_load(load).await?;
    let from_east = report.answers.iter().filter(|answer| answer.member == "east").count();
    assert!(from_east > report.answers.len() / 2, "only {from_east} stayed");
    assert!(report.answers.iter().all(|answer| !answer.was_repeated));

    let burst = join_all((0..200).map(|id| ask(fleet.gateway.address, HOST, id, Duration::ZERO))).await;
    let refusals: Vec<_> = burst.into_iter().filter_map(Result::err).collect();
    print!("[{} of a burst of 200 were refused] ", refusals.len());
    assert!(!refusals.is_empty() && refusals.iter().all(|error| error.to_string().contains("backpressure")));
    for member in ["east", "west"] {
        assert!(metrics.attempts(member, "Shed").await? >= refusals.len() as f64);
    }
    assert_eq!(Fleet::copies(&fleet.status(NAME).await?), AT_REST);
    Ok(())
}

pub async fn the_death_of_one_node_of_several_fails_no_request(fleet: &mut Fleet) -> Result<()> {
    let extra_node = fleet.member("east")?.add_node().await?;
    let example = with_deployment(
        in_two_members()?,
        json!({"num_replicas": 2, "max_replicas_per_node": 1, "max_ongoing_requests": 200}),
    );
    let first = example.service["spec"]["rayService"]["rayClusterConfig"]["workerGroupSpecs"][0].clone();
    let mut second = on_extra_node(first.clone());
    second["groupName"] = "extra".into();
    deploy(fleet, example.with(WORKER_GROUPS, json!([first, second]))).await?;

    let pods = fleet.members["east"].list("pods").await?;
    let doomed = pods.iter().find(|pod| pod["spec"]["nodeName"] == extra_node);
    let doomed = text(&doomed.context("no pod is on the extra node")?["metadata"]["name"]);
    let load = load_on_east(fleet).await?;
    // A proxy prefers its own node's replica, and the gateway's few connections may all lead to the other one at first.
    until("the doomed pod answers", RAY_TIMEOUT_SECONDS, async || {
        ensure!(load.with_report(|report| report.answers.iter().any(|answer| answer.pod == doomed)));
        Ok(())
    })
    .await?;

    fleet.member("east")?.kill_node(&extra_node).await?;
    let east = &fleet.members["east"];
    until(
        "Kubernetes has taken the dead pod out of its Service",
        RAY_TIMEOUT_SECONDS,
        async || {
            let endpoints = east.get(&format!("rayservice/{NAME}")).await?["status"]["numServeEndpoints"].take();
            ensure!(endpoints == 1, "it has {endpoints} endpoints");
            Ok(())
        },
    )
    .await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}

/// `LOSSY_SECONDS` sets how long it runs.
pub async fn a_far_and_lossy_link_fails_nothing_and_moves_nothing(fleet: &mut Fleet) -> Result<()> {
    const ROUND_TRIP: Duration = Duration::from_millis(250);
    let seconds = std::env::var("LOSSY_SECONDS").map_or(Ok(60), |text| text.parse())?;
    fleet.member("east")?.move_far_away(ROUND_TRIP, 0.01).await?;
    deploy(fleet, in_two_members()?).await?;
    let load = load_on_east(fleet).await?;
    let events = event_count(fleet).await?;
    holds_for("the active copy keeps its traffic", seconds, async || {
        let copies = Fleet::copies(&fleet.status(NAME).await?);
        ensure!(
            copies
                .iter()
                .any(|copy| copy.starts_with("east active") && copy.ends_with(" 100%")),
            "{copies:?}"
        );
        Ok(())
    })
    .await?;
    print!("[{} new events] ", event_count(fleet).await? - events);
    let report = stop_load(load).await?;
    let from_east = || report.answers.iter().filter(|answer| answer.member == "east");
    assert!(
        from_east().all(|answer| answer.delay >= ROUND_TRIP),
        "the link is not far"
    );
    let repeated = report.answers.iter().filter(|answer| answer.was_repeated).count();
    assert!(repeated * 1000 < report.answers.len(), "{repeated} ran twice");
    // A standby is woken only once the gateway finds the copy failing, and it logs that.
    let log = std::fs::read_to_string(&fleet.gateway.log)?;
    let since_start = log.rsplit("serving").next().unwrap_or_default();
    assert!(!since_start.contains("fails its probes"), "{since_start}");
    Ok(())
}
