//! A whole cluster goes away under load.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rayfleet_lab::{Answer, Fleet, Load, example::RAY_VERSION};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{Example, HOST, MIN_ANSWERS, NAME, ray_pods, stop_load},
    objects::Objects,
    reports::expect_failover_report,
};

const SERVICE: &str = "rayservice/word-count";

pub async fn a_hot_standby_loses_no_request_and_the_returning_copy_is_removed(fleet: &mut Fleet) -> Result<()> {
    hot_failover(fleet, Example::read()?).await.map(drop)
}

pub async fn each_copy_runs_the_ray_that_its_spec_names_and_fails_over_hot(fleet: &mut Fleet) -> Result<()> {
    let version = RAY_VERSION.lock().context("no other version of Ray is chosen")?;
    // Each answer names the version of Ray that its replica runs, in place of its pod.
    let example = Example::read()?
        .with_code_edit("import socket", "import ray")
        .with_code_edit("socket.gethostname()", "ray.__version__");
    let answers = hot_failover(fleet, example).await?;
    let versions: BTreeSet<_> = answers.iter().map(|answer| (&*answer.member, &*answer.pod)).collect();
    assert_eq!(versions, BTreeSet::from([("east", version), ("west", version)]));
    let head = fleet.members["west"].run_in("head", "ray --version").await?;
    assert_eq!(head.split_whitespace().last(), Some(version));
    Ok(())
}

/// Kills the active copy's cluster and brings it back. Returns the answers from just before and after the kill.
async fn hot_failover(fleet: &mut Fleet, example: Example) -> Result<Vec<Answer>> {
    example.with("failover.failback", json!("Never")).deploy(fleet).await?;
    fleet
        .until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"])
        .await?;
    let standby_pods = ray_pods(&fleet.members["west"]).await?;
    let standard_load = Load::start(fleet.gateway.address, HOST);
    standard_load
        .until_answers_from("east", Instant::now(), MIN_ANSWERS)
        .await?;

    fleet.member("east")?.kill().await?;
    let killed = Instant::now();
    standard_load.until_answers_from("west", killed, MIN_ANSWERS).await?;
    let load = Load::light(fleet.gateway.address, HOST);
    let report = stop_load(standard_load).await?;
    print!(
        "[the slowest at the fault took {:.2} s] ",
        report.slowest_caught_by(killed).as_secs_f64()
    );
    assert!(
        report.answers.iter().any(|answer| answer.was_repeated),
        "no request was in flight at the fault"
    );

    let rebuilt = [
        "east standby Lost 0%",
        "north standby Serving 0%",
        "west active Serving 100%",
    ];
    let status = fleet.until_copies(NAME, &rebuilt).await?;
    assert_eq!(status.condition("Protected").map(|it| &*it.status), Some("True"));
    expect_failover_report(fleet, "resent").await?;

    fleet.member("east")?.recover().await?;
    fleet.until_copies(NAME, &rebuilt[1..]).await?;
    assert!(
        fleet.members["east"]
            .list("rayservices,rayclusters,pods")
            .await?
            .is_empty()
    );
    assert_eq!(ray_pods(&fleet.members["west"]).await?, standby_pods);
    stop_load(load).await?;
    Ok(report.answers)
}

pub async fn without_a_standby_requests_are_held_until_a_new_copy_serves(fleet: &mut Fleet) -> Result<()> {
    let load = Example::read()?
        .without_standby()
        .with("traffic.hold", json!("3m"))
        .deploy_under_load(fleet)
        .await?;
    fleet.until_copies(NAME, &["east active Serving 100%"]).await?;

    fleet.member("east")?.kill().await?;
    let killed = Instant::now();
    let first = load.until_answers_from("west", killed, 1).await?;
    fleet
        .until_copies(NAME, &["east standby Lost 0%", "west active Serving 100%"])
        .await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;

    print!(
        "[first answer after {:.1} s, with a hold of 3m] ",
        (first.received - killed).as_secs_f64()
    );
    let report = stop_load(load).await?;
    assert!(
        report
            .answers
            .iter()
            .any(|answer| answer.member == "west" && answer.sent < killed)
    );
    expect_failover_report(fleet, "held").await
}

pub async fn a_warm_standby_grows_and_traffic_fails_back_after_a_partition(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?
        .with("placement.standby.capacityPercent", json!(0))
        .with(
            "placement.memberSelector.matchExpressions",
            json!([{"key": "topology.kubernetes.io/region", "operator": "NotIn", "values": ["north"]}]),
        )
        .with("failover.failbackAfter", json!("5s"))
        .with("traffic.hold", json!("2m"));
    let load = example.deploy_under_load(fleet).await?;
    let at_rest = ["east active Serving 100%", "west standby Idle 0%"];
    fleet.until_copies(NAME, &at_rest).await?;
    let east_pods = ray_pods(&fleet.members["east"]).await?;

    fleet.members["east"].cut_off().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    fleet
        .until_copies(NAME, &["east standby Lost 0%", "west active Serving 100%"])
        .await?;
    fleet.members["west"]
        .until_object(SERVICE, "has an endpoint", |it| it["status"]["numServeEndpoints"] == 1)
        .await?;

    fleet.member("east")?.recover().await?;
    let status = fleet.until_copies(NAME, &at_rest).await?;
    assert_eq!(status.copies[0].reason, "FailedBack");
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!(ray_pods(&fleet.members["east"]).await?, east_pods);
    // As in KubeRay, a count of 0 is left out. So the condition has to say so too.
    let idle = fleet.members["west"]
        .until_condition(SERVICE, "Ready", "False ZeroServeEndpoints", "")
        .await?;
    assert_eq!(idle["status"].get("numServeEndpoints"), None);
    stop_load(load).await.map(drop)
}
