//! Upgrades inside one member that has no room for a second whole RayCluster, with real Ray under load.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Member, until};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, NAME, WORKER_GROUPS, active_cluster, stop_load, with_deployment},
    gpus::{set_gpus, with_gpu_workers},
    objects::{Objects, condition, name},
};

/// Each worker has one GPU, and room for two replicas.
const WORKERS: usize = 4;
const STEP_SECONDS: u64 = 600;

/// Each answer names the edition of the code. Its replicas err once `/tmp/raise` exists in their pod.
fn edition(name: &str) -> Result<Example> {
    let example = with_deployment(Example::read()?, json!({"num_replicas": 8, "max_ongoing_requests": 20}));
    Ok(with_gpu_workers(example.without_standby().with_faults())
        .with_code_edit("socket.gethostname()", &format!("'{name}'"))
        .with(
            "placement.memberSelector.matchLabels",
            json!({"topology.kubernetes.io/region": "east"}),
        )
        .with("rollout.strategy", json!("Incremental"))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(0))
        .with(&format!("{WORKER_GROUPS}.0.replicas"), json!(WORKERS))
        .with(&format!("{WORKER_GROUPS}.0.rayStartParams.num-cpus"), json!("2")))
}

async fn workers(member: &Member) -> Result<Vec<Value>> {
    let mut pods = member.list("pods").await?;
    pods.retain(|pod| pod["metadata"]["labels"]["ray.io/node-type"] == "worker");
    Ok(pods)
}

/// Waits for a message of `Progressing`. The fleet must never ask for more workers than the surge allows meanwhile.
async fn until_progress(fleet: &Fleet, part: &str) -> Result<()> {
    let mut most = 0;
    until(part, STEP_SECONDS, async || {
        most = most.max(workers(&fleet.members["east"]).await?.len());
        let status = fleet.status(NAME).await?;
        let message = &status.condition("Progressing").context("no condition")?.message;
        ensure!(message.contains(part), "{message}");
        Ok(())
    })
    .await?;
    assert!(most <= WORKERS + 1, "there were {most} workers");
    Ok(())
}

async fn until_whole(member: &Member) -> Result<()> {
    member.until_count("rayclusters", 1).await?;
    member.until_count("pods", WORKERS + 1).await?;
    let service = member.get(&format!("rayservice/{NAME}")).await?;
    assert_eq!(
        condition(&service, "Serving"),
        "True ReplicasRunning: running replicas: 8"
    );
    Ok(())
}

pub async fn eight_replicas_upgrade_in_room_for_ten_and_roll_back_from_half_way(fleet: &mut Fleet) -> Result<()> {
    let east = &fleet.members["east"];
    set_gpus(east, json!(WORKERS + 1)).await?;
    let load = edition("first")?.deploy_under_load(fleet).await?;

    edition("second")?.apply(fleet).await?;
    for step in [
        "has 50% of the traffic",
        "has 75% of the traffic",
        "every copy runs revision 2",
    ] {
        until_progress(fleet, step).await?;
    }
    until_whole(east).await?;
    let good = active_cluster(east).await?;

    // A long bake holds the rollout at its second step, and the flaw shows only there.
    let flawed = edition("flawed")?;
    flawed.apply(fleet).await?;
    until_progress(fleet, "the new RayCluster at 50%").await?;
    flawed.with("rollout.bake", json!("1h")).apply(fleet).await?;
    until_progress(fleet, "revision 3 has 50% of the traffic").await?;
    for pod in workers(east).await? {
        if pod["metadata"]["labels"]["ray.io/cluster"] != good {
            east.exec(name(&pod), "touch /tmp/raise").await?;
        }
    }
    fleet
        .until_condition(NAME, "Progressing", "False RolledBack", "answers were errors")
        .await?;
    until_whole(east).await?;
    assert_eq!(active_cluster(east).await?, good);
    let services = east.kubectl(&["get", "services", "--output=name"]).await?;
    assert_eq!(services.matches("-fleet-svc").count(), 1, "{services}");

    let answers = stop_load(load).await?.answers;
    let from = |edition| answers.iter().filter(|answer| answer.pod == edition).count();
    assert!(from("first") > 0 && from("second") > 0 && from("flawed") > 0);
    set_gpus(east, Value::Null).await
}
