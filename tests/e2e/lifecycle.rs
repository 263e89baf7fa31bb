//! Faults inside a member.

use anyhow::Result;
use rayfleet_lab::{Fleet, Member};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{Example, MIN_ANSWERS, NAME, active_cluster, stop_load},
    objects::{Objects, active},
};

const SERVICE: &str = "rayservice/word-count";

pub async fn a_head_that_crashes_without_redis_is_given_the_config_again(fleet: &mut Fleet) -> Result<()> {
    let example = (Example::read()?.with("rayService.excludeHeadPodFromServeSvc", json!(false)))
        .with("failover.appAfter", json!("10m"));
    let (load, east) = (example.deploy_under_load(fleet).await?, &fleet.members["east"]);
    let cluster = active_cluster(east).await?;
    east.run_in("head", "pkill -KILL gcs_server").await?;
    let crashed = Instant::now();
    fleet
        .until_copies(NAME, &["east active Failing 0%", "west standby Serving 100%"])
        .await?;

    // The fresh head's proxy passes its checks long before there is a replica behind it.
    let deploying = east.until_condition(SERVICE, "Serving", "False Deploying", "").await?;
    let heads = east
        .kubectl(&[
            "get",
            "pods",
            "--selector=ray.io/node-type=head,ray.io/serve=true",
            "--output=name",
        ])
        .await?;
    assert!(heads.is_empty() && active(&deploying) == cluster, "{heads}");
    fleet
        .until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"])
        .await?;
    let deletions = east
        .events(&cluster)
        .await?
        .remove("DeletedWorkerPod")
        .unwrap_or_default();
    let was_deleted = deletions
        .iter()
        .any(|why| why.contains("the head that it had joined is gone"));
    assert!(
        was_deleted || worker_ended_before_head_was_ready(east).await?,
        "{deletions:?}"
    );
    print!("[serving again after {:.0} s] ", crashed.elapsed().as_secs_f64());
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}

/// A head that is slow to come back leaves the agent no worker to replace.
async fn worker_ended_before_head_was_ready(member: &Member) -> Result<bool> {
    let time = async |node_type: &str, path: &str| {
        let (selector, output) = (
            format!("--selector=ray.io/node-type={node_type}"),
            format!("--output=jsonpath={path}"),
        );
        member.kubectl(&["get", "pods", &selector, &output]).await
    };
    let ended = time("worker", "{..containerStatuses[0].lastState.terminated.finishedAt}").await?;
    let ready = time("head", "{..conditions[?(@.type==\"Ready\")].lastTransitionTime}").await?;
    Ok(!ended.is_empty() && ended <= ready)
}

/// A replica fails its health check in a pod that has the file `unhealthy`. With `hang` too, it does not even start.
const FAILING_HEALTH_CHECK: &str = "class WordCount:
    def __init__(self):
        import os, time
        while os.path.exists('/tmp/hang'):
            time.sleep(1)

    def check_health(self):
        import os
        if os.path.exists('/tmp/unhealthy'):
            raise RuntimeError('this pod is unhealthy')
";

pub async fn an_application_that_stays_unhealthy_gets_a_new_ray_cluster(fleet: &mut Fleet) -> Result<()> {
    let mut example = (Example::read()?.with_code_edit("class WordCount:\n", FAILING_HEALTH_CHECK))
        .with("traffic.drain", json!("20s"))
        .with("failover.appAfter", json!("10m"))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(0));
    example = example.with_code_edit("@serve.deployment", "@serve.deployment(health_check_period_s=1)");
    let (load, east) = (example.deploy_under_load(fleet).await?, &fleet.members["east"]);
    let first = active_cluster(east).await?;
    let worker = east
        .kubectl(&["get", "pods", "--selector=ray.io/node-type=worker", "--output=name"])
        .await?;
    let touch = async |file: &str| east.exec(worker.trim(), &format!("touch {file}")).await;
    touch("/tmp/unhealthy").await?;
    east.until_condition(SERVICE, "Serving", "False ApplicationFailed", "UNHEALTHY")
        .await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;

    assert!(east.until_event(NAME, "RotatingRayCluster").await?.contains(&first));
    // The restarts and the load would leave the new RayCluster no CPU to start on.
    touch("/tmp/hang").await?;
    assert_ne!(active(&east.until_settled(NAME).await?), first);
    east.until_count("rayclusters", 1).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}
