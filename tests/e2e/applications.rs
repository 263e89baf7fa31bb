//! Applications that are broken in ways which Ray's own checks do not mend, or do not see.

use std::time::Duration;

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Load, ask, until};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{AT_REST, Example, HOST, MIN_ANSWERS, NAME, active_cluster, in_two_members, stop_load},
    objects::RAY_TIMEOUT_SECONDS,
};

pub async fn one_serves_while_another_cannot_be_imported_and_that_is_tried_again(fleet: &mut Fleet) -> Result<()> {
    let applications = json!([
        {"name": NAME, "import_path": "word_count:app", "deployments": [{"name": "WordCount", "max_ongoing_requests": 200}]},
        {"name": "late", "route_prefix": "/late", "import_path": "late:app"},
    ]);
    let mut example = (Example::read()?.without_standby())
        .with(
            "rayService.serveConfigV2",
            json!({"applications": applications}).to_string().into(),
        )
        .with(
            "rayService.rayClusterConfig.workerGroupSpecs.0.rayStartParams.num-cpus",
            json!("3"),
        );
    example.code["data"]["late.py"] = "open('/tmp/mended').close()\nfrom word_count import app\n".into();
    example.apply(fleet).await?;
    fleet
        .until_condition(NAME, "Available", "False SomeApplicationsServing", "east")
        .await?;
    fleet.until_gateway_has_saved("/late").await?;
    let load = Load::light(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;

    let east = &fleet.members["east"];
    let cluster = active_cluster(east).await?;
    until("Ray has given up on the import", RAY_TIMEOUT_SECONDS, async || {
        let status = east.get(&format!("rayservice/{NAME}")).await?["status"].take();
        let late = &status["activeServiceStatus"]["applicationStatuses"]["late"];
        ensure!(late["status"] == "DEPLOY_FAILED", "it is {late}");
        Ok(())
    })
    .await?;
    for node_type in ["head", "worker"] {
        east.run_in(node_type, "touch /tmp/mended").await?;
    }
    fleet
        .until_condition(NAME, "Available", "True CopyServing", "east")
        .await?;
    assert_eq!(active_cluster(east).await?, cluster);
    stop_load(load).await.map(drop)
}

pub async fn a_probe_finds_a_copy_that_only_hangs_while_it_has_no_traffic(fleet: &mut Fleet) -> Result<()> {
    let probe = json!({"method": "POST", "body": r#"{"id": 0, "text": "one"}"#, "period": "1s", "timeout": "5s"});
    let example = in_two_members()?.with_faults().with("health.probe", probe);
    example.deploy(fleet).await?;
    fleet.until_copies(NAME, &AT_REST).await?;

    let east = &fleet.members["east"];
    let broken = active_cluster(east).await?;
    east.run_in("worker", "touch /tmp/hang").await?;
    fleet
        .until_copies(NAME, &["east active Failing 0%", "west standby Serving 100%"])
        .await?;
    let status = east.get(&format!("rayservice/{NAME}")).await?["status"].to_string();
    assert!(status.contains("health.probe fails: no answer in 5s"), "{status}");
    assert_eq!(
        ask(fleet.gateway.address, HOST, 1, Duration::ZERO).await?.member,
        "west"
    );

    until("a fresh RayCluster has taken over", RAY_TIMEOUT_SECONDS, async || {
        ensure!(active_cluster(east).await? != broken, "none has");
        Ok(())
    })
    .await?;
    fleet.until_copies(NAME, &AT_REST).await.map(drop)
}
