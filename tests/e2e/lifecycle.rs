//! Changes and faults inside a member.

use std::time::Duration;

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, ask, holds_for, until};
use serde_json::json;
use tokio::time::Instant;

use crate::example::{Example, HOST, NAME, SOME, finish, ray_pods};

pub async fn new_code_rolls_out_under_load_and_broken_code_stops_at_the_standby(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?.with("rayService.rayClusterDeletionDelaySeconds", json!(25));
    let load = example.deploy_under_load(fleet).await?;
    let first_pods = ray_pods(&fleet.members["east"]).await?;

    example.clone().with_code_edit("import socket", "import no_such_module").apply(fleet).await?;
    let reports_the_cause =
        |copy: &rayfleet_proto::CopyStatus| copy.conditions.iter().any(|it| it.message.contains("no_such_module"));
    fleet
        .until_status(NAME, "west reports Ray's message", |status| status.copy("west").is_some_and(reports_the_cause))
        .await?;
    holds_for("the active copy is left alone", 5, async || {
        ensure!(fleet.status(NAME).await?.copies[0].revision == 1, "it was given the broken revision");
        Ok(())
    })
    .await?;
    assert_eq!(ray_pods(&fleet.members["east"]).await?, first_pods);

    example.with_code_edit("socket.gethostname()", "\"new code\"").deploy(fleet).await?;
    until("only the new RayCluster is left, and answers", 120, async || {
        ensure!(ask(fleet.gateway.address, HOST, 0, Duration::ZERO).await?.pod == "new code", "the old code answers");
        let pods = ray_pods(&fleet.members["east"]).await?;
        ensure!(pods.len() == 2 && pods.iter().all(|pod| !first_pods.contains(pod)), "east has {pods:?}");
        Ok(())
    })
    .await?;
    load.until_answers_from("east", Instant::now(), SOME).await?;
    finish(load).await.map(drop)
}

pub async fn a_deleted_head_is_replaced_and_given_the_config_again(fleet: &mut Fleet) -> Result<()> {
    let load = Example::read()?.deploy_under_load(fleet).await?;
    fleet.members["east"].kubectl(&["delete", "pods", "--selector=ray.io/node-type=head", "--wait=false"]).await?;
    fleet.until_copies(NAME, &["east active Failing 0%", "west standby Serving 100%"]).await?;
    fleet.until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"]).await?;
    load.until_answers_from("east", Instant::now(), SOME).await?;
    finish(load).await.map(drop)
}
