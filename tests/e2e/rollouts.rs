//! Rollouts and moves across members, with real Ray under load.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Load, until};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{Example, HEAD, HOST, MIN_ANSWERS, NAME, ray_pods, stop_load},
    objects::{Objects, text},
};

/// How the events describe the changes of one member's copy.
async fn changes(fleet: &Fleet, member: &str) -> Result<String> {
    let events = fleet.json(&["events", NAME, "--member", member]).await?;
    let messages = events["events"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|event| text(&event["message"]));
    Ok(messages.collect::<Vec<_>>().join("\n"))
}

pub async fn a_relocation_and_a_drain_fail_no_request_and_errors_roll_back(fleet: &mut Fleet) -> Result<()> {
    // Nothing is sent twice, so that the gateway cannot hide a request which a move has cut.
    let example = (Example::read()?
        .without_standby()
        .with("traffic.retry", json!("Idempotent")))
    .with("rollout.strategy", json!("Relocate"))
    .with(&format!("{HEAD}.envFrom"), json!([{"secretRef": {"name": "token"}}]));
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}});
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    east.apply(&secret).await?;
    let load = example.deploy_under_load(fleet).await?;

    let what_if = async || anyhow::Ok(fleet.json(&["what-if", "--lose=east"]).await?["services"][0].take());
    fleet
        .until_condition(
            NAME,
            "Protected",
            "False MissingDependency",
            "west: it lacks Secret token",
        )
        .await?;
    assert_eq!(what_if().await?["reason"], "MissingDependency");
    west.apply(&secret).await?;
    fleet
        .until_condition(NAME, "Protected", "True ColdFailover", "would start in west")
        .await?;
    assert_eq!(what_if().await?["newCopies"], json!(["west"]));

    let new_code = example.with_code_edit("socket.gethostname()", "\"new code\"");
    new_code.apply_with(fleet, &["--wait", "--timeout=5m"]).await?;
    assert_eq!(Fleet::copies(&fleet.status(NAME).await?), ["west active Serving 100%"]);
    assert_eq!(
        load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?.pod,
        "new code"
    );
    let steps = changes(fleet, "west").await?;
    assert!(
        ["traffic 0% -> 10%", "traffic 10% -> 50%", "traffic 50% -> 100%"]
            .iter()
            .all(|step| steps.contains(step)),
        "{steps}"
    );

    fleet.rayfleet(&["drain", "west", "--wait", "--timeout=5m"]).await?;
    assert!(west.list("rayservices").await?.is_empty());
    assert_eq!(
        load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?.pod,
        "new code"
    );
    stop_load(load).await?;

    // It starts, and looks healthy to Ray. Only the gateway sees its errors.
    fleet.rayfleet(&["uncordon", "west"]).await?;
    let load = Load::light(fleet.gateway.address, HOST);
    let errs = new_code
        .with_code_edit("[\"text\"]", "[\"no such key\"]")
        .with("rollout.bake", json!("1m"));
    let error = errs
        .apply_with(fleet, &["--wait", "--timeout=5m"])
        .await
        .err()
        .context("it was rolled out")?;
    assert!(error.to_string().contains("answers were errors"), "{error}");
    fleet.until_copies(NAME, &["east active Serving 100%"]).await?;
    let report = load.stop().await?;
    print!("[{} errors until the rollback] ", report.failed());
    assert!(report.failed() > 0, "no request reached the new revision");
    assert!(
        report.failures.keys().all(|cause| cause.starts_with("500")),
        "{:?}",
        report.failures
    );
    Ok(())
}

pub async fn broken_code_is_rolled_back_and_replicas_restart_only_away_from_traffic(fleet: &mut Fleet) -> Result<()> {
    let example = (Example::read()?.with("traffic.retry", json!("Idempotent")))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(5));
    let load = example.deploy_under_load(fleet).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let pods = (ray_pods(east).await?, ray_pods(west).await?);

    example
        .clone()
        .with_code_edit("import socket", "import no_such_module")
        .apply(fleet)
        .await?;
    let status = fleet
        .until_condition(NAME, "Progressing", "False RolledBack", "no_such_module")
        .await?;
    let revisions: Vec<_> = status.copies.iter().map(|copy| copy.revision).collect();
    assert_eq!((status.revision, revisions), (2, vec![1, 1]));
    west.until_count("pods", 2).await?;
    assert_eq!((ray_pods(east).await?, ray_pods(west).await?), pods);

    until("the broken code has left the member", 90, async || {
        let maps = west
            .kubectl(&["get", "configmaps", "--selector=rayfleet.dev/fleet", "--output=yaml"])
            .await?;
        ensure!(
            maps.contains("import socket") && !maps.contains("no_such_module"),
            "it is there"
        );
        Ok(())
    })
    .await?;

    let config = text(&example.service["spec"]["rayService"]["serveConfigV2"]);
    let restarting = config.replace(
        "import_path:",
        "runtime_env: {env_vars: {EDITION: second}}\n    import_path:",
    );
    let applied = Instant::now();
    example
        .clone()
        .with("rayService.serveConfigV2", restarting.into())
        .deploy(fleet)
        .await?;
    load.until_answers_from("west", applied, MIN_ANSWERS).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!((ray_pods(east).await?, ray_pods(west).await?), pods);

    fleet.rayfleet(&["failover", NAME]).await?;
    fleet
        .until_copies(NAME, &["east standby Serving 0%", "west active Serving 100%"])
        .await?;
    fleet.rayfleet(&["failback", NAME]).await?;
    fleet
        .until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"])
        .await?;
    stop_load(load).await.map(drop)
}
