//! Changes and faults inside a member.

use std::time::Duration;

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, ask, holds_for, until};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    example::{Example, HOST, NAME, SOME, finish, ray_pods},
    features::run_in,
    objects::{Objects, active},
};

const SERVICE: &str = "rayservice/word-count";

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

pub async fn a_head_that_crashes_without_redis_is_given_the_config_again(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?.with("rayService.excludeHeadPodFromServeSvc", json!(false));
    let (load, east) = (example.deploy_under_load(fleet).await?, &fleet.members["east"]);
    let cluster = active(&east.get(SERVICE).await?).to_owned();
    run_in(east, "head", "pkill -KILL gcs_server").await?;
    let crashed = Instant::now();
    fleet.until_copies(NAME, &["east active Failing 0%", "west standby Serving 100%"]).await?;

    // The fresh head's proxy passes its checks long before there is a replica behind it.
    let deploying = east.until_condition(SERVICE, "Serving", "False Deploying", "").await?;
    let heads =
        east.kubectl(&["get", "pods", "--selector=ray.io/node-type=head,ray.io/serve=true", "--output=name"]).await?;
    assert!(heads.is_empty() && active(&deploying) == cluster, "{heads}");
    fleet.until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"]).await?;
    print!("[serving again after {:.0} s] ", crashed.elapsed().as_secs_f64());
    load.until_answers_from("east", Instant::now(), SOME).await?;
    finish(load).await.map(drop)
}

/// The replica falls ill for good in any pod that has the file. It fails slowly, since each restart costs a core.
const FALLS_ILL: &str = "class WordCount:
    def check_health(self):
        import os, time
        if os.path.exists('/tmp/ill'):
            time.sleep(12)
            raise RuntimeError('this pod is ill')
";

pub async fn an_application_that_stays_unhealthy_gets_a_new_ray_cluster(fleet: &mut Fleet) -> Result<()> {
    let mut example = (Example::read()?.with_code_edit("class WordCount:\n", FALLS_ILL))
        .with("traffic.drain", json!("20s"))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(0));
    example = example.with_code_edit("@serve.deployment", "@serve.deployment(health_check_period_s=1)");
    let (load, east) = (example.deploy_under_load(fleet).await?, &fleet.members["east"]);
    let first = active(&east.get(SERVICE).await?).to_owned();
    run_in(east, "worker", "touch /tmp/ill").await?;
    east.until_condition(SERVICE, "Serving", "False ApplicationFailed", "UNHEALTHY").await?;
    load.until_answers_from("west", Instant::now(), SOME).await?;

    assert_ne!(active(&east.until_settled(NAME).await?), first);
    assert!(east.until_event(NAME, "RotatingRayCluster").await?.contains(&first));
    east.until_count("rayclusters", 1).await?;
    load.until_answers_from("east", Instant::now(), SOME).await?;
    finish(load).await.map(drop)
}
