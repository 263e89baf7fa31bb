//! What a rollout makes of a revision's answers, with real Ray under load.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use rayfleet_lab::{Fleet, Member, ask, until};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{
        AT_REST, Example, HOST, MIN_ANSWERS, NAME, ask_directly, in_two_members, ray_pods, stop_load, with_deployment,
    },
    objects::{Objects, RAY_TIMEOUT_SECONDS},
};

const QUESTION: &str = "question = await request.json()";
const REPLICA: &str = "pgrep -f ^ray::ServeReplica";

/// Each answer names the edition of a helper module, which a replica reads from its volume when it starts.
fn with_helper(example: Example, edition: &str) -> Example {
    let mut example = example.with_code_edit("socket.gethostname()", "__import__('helper').EDITION");
    example.code["data"]["helper.py"] = format!("EDITION = '{edition}'\n").into();
    example
}

fn raising(example: Example) -> Example {
    example.with_code_edit(
        QUESTION,
        &format!("{QUESTION}\n        raise RuntimeError('a bad revision')"),
    )
}

async fn until_rolled_back(fleet: &Fleet, revision: u32) -> Result<()> {
    let failure = format!("revision {revision} failed in");
    let status = fleet
        .until_condition(NAME, "Progressing", "False RolledBack", &failure)
        .await?;
    let message = &status.condition("Progressing").context("no condition")?.message;
    print!("[{message}] ");
    ensure!(message.contains("answers were errors"), "{message}");
    Ok(())
}

/// Kills the replica of the RayCluster that serves, once another RayCluster is being started beside it.
async fn kill_replica_during_upgrade(member: &Member, worker: &str) -> Result<()> {
    member.until_count("pods", 4).await?;
    // This makes the kubelet refresh the pod's volumes at once, so changed contents would show.
    member.kubectl(&["annotate", worker, "refresh=now"]).await?;
    member.exec(worker, &format!("kill -9 $({REPLICA})")).await.map(drop)
}

pub async fn a_revision_that_only_errs_or_hangs_is_rolled_back_without_a_bake_or_a_failed_request(
    fleet: &mut Fleet,
) -> Result<()> {
    let example = in_two_members()?.with("rollout.bake", json!("0s"));
    let load = with_helper(example.clone(), "first").deploy_under_load(fleet).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let pods = ray_pods(east).await?;
    let worker = west
        .kubectl(&["get", "pods", "--selector=ray.io/node-type=worker", "--output=name"])
        .await?;

    let errs = with_helper(raising(example.clone()), "second");
    errs.apply(fleet).await?;
    kill_replica_during_upgrade(west, worker.trim()).await?;
    until_rolled_back(fleet, 2).await?;
    west.get(worker.trim())
        .await
        .context("the RayCluster from before is gone")?;
    assert_eq!(ask_directly(west).await?.pod, "first");

    errs.with("traffic.hosts", json!(["words.example.com"]))
        .apply(fleet)
        .await?;
    assert_eq!(fleet.status(NAME).await?.phase, "Degraded");

    let hangs = example.with_code_edit(QUESTION, &format!("{QUESTION}\n        await asyncio.sleep(3600)"));
    with_helper(hangs, "third").apply(fleet).await?;
    until_rolled_back(fleet, 3).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    assert_eq!(ray_pods(east).await?, pods);
    let report = stop_load(load).await?;
    assert!(report.answers.iter().all(|answer| answer.pod == "first"));
    Ok(())
}

pub async fn an_only_copy_goes_back_to_the_ray_cluster_that_it_has_kept(fleet: &mut Fleet) -> Result<()> {
    let example = (in_two_members()?.without_standby())
        .with("rollout.bake", json!("0s"))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(0));
    let load = example.deploy_under_load(fleet).await?;
    let east = &fleet.members["east"];
    let pods = ray_pods(east).await?;
    raising(example).apply(fleet).await?;
    until_rolled_back(fleet, 2).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    east.until_count("pods", 2).await?;
    assert_eq!(ray_pods(east).await?, pods);
    print!("[{}] ", load.stop().await?);
    Ok(())
}

pub async fn shedding_during_a_bake_rolls_back_nothing_and_a_dry_run_knows_what_ray_restarts(
    fleet: &mut Fleet,
) -> Result<()> {
    let example = in_two_members()?.with("rollout.bake", json!("15s"));
    let small = |queue| json!({"max_ongoing_requests": 20, "max_queued_requests": queue});
    let load = with_deployment(example.clone(), small(5))
        .deploy_under_load(fleet)
        .await?;
    with_deployment(example.clone(), small(6)).apply(fleet).await?;
    fleet
        .until_copies(NAME, &["east active Serving 90%", "west standby Serving 10%"])
        .await?;
    load.until_answers_from("west", Instant::now(), 10).await?;
    let burst = (0..200).map(|id| ask(fleet.gateway.address, HOST, id, Duration::from_secs(2)));
    let refused = join_all(burst).await.iter().filter(|it| it.is_err()).count();
    assert!(refused >= 10, "only {refused} were shed");
    let status = fleet.until_condition(NAME, "Progressing", "False", "").await?;
    let message = &status.condition("Progressing").context("no condition")?.message;
    assert!(
        message.starts_with("every copy runs revision 2, which passed by answering"),
        "{message}"
    );
    print!("[{refused} were shed; {message}] ");
    load.stop().await?;

    // Nothing is then kept from Ray, so its replica shows what each change costs.
    let example = (example.without_standby())
        .with("rollout.strategy", json!("AllAtOnce"))
        .with("rollout.bake", json!("0s"));
    let east = &fleet.members["east"];
    let autoscaled = |most| json!({"autoscaling_config": {"min_replicas": 1, "max_replicas": most}});
    for (settings, restarts) in [
        (
            json!({"health_check_period_s": 7, "graceful_shutdown_timeout_s": 9}),
            false,
        ),
        (autoscaled(1), true),
        (autoscaled(2), false),
        (json!({}), true),
        (json!({"ray_actor_options": {"num_cpus": 0.5}}), true),
    ] {
        let (changed, before) = (
            with_deployment(example.clone(), settings.clone()),
            east.run_in("worker", REPLICA).await?,
        );
        let preview = changed.apply_with(fleet, &["--dry-run"]).await?;
        assert_eq!(
            preview.contains("restarts or reconfigures the replicas in east"),
            restarts,
            "{settings}: {preview}"
        );
        changed.apply_with(fleet, &["--wait", "--timeout=3m"]).await?;
        let after = until("one replica runs", RAY_TIMEOUT_SECONDS, async || {
            let replicas = east.run_in("worker", REPLICA).await?;
            ensure!(replicas.lines().count() == 1, "there are {replicas}");
            Ok(replicas)
        });
        assert_eq!(after.await? != before, restarts, "{settings}");
    }
    Ok(())
}
