//! Upgrades inside one member, with real Ray under load.

use std::time::Duration;

use anyhow::{Result, ensure};
use rayfleet_lab::{Caller, Fleet, Load, Member, Run, until};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    example::{Example, HEAD, HOST, MIN_ANSWERS, NAME, active_cluster, node_port, ray_pods, stop_load},
    objects::{Objects, RAY_TIMEOUT_SECONDS, active, condition, name, pending},
};

const SERVICE: &str = "rayservice/word-count";

const GRPC_METHOD: &str = "class WordCount:
    async def Method1(self, message):
        from ray.serve.generated.serve_pb2 import UserDefinedResponse
        return UserDefinedResponse(greeting=f'hello {message.name}')
";
const GRPC_CLIENT: &str = "
import sys, grpc
from ray.serve.generated import serve_pb2, serve_pb2_grpc
stub = serve_pb2_grpc.UserDefinedServiceStub(grpc.insecure_channel(sys.argv[1]))
print(stub.Method1(serve_pb2.UserDefinedMessage(name='lab'), timeout=60).greeting)
";

async fn until_upgrading(east: &Member) -> Result<Value> {
    east.until_object(SERVICE, "has a pending RayCluster", |it| {
        !pending(it).is_empty() && !active(it).is_empty()
    })
    .await
}

pub async fn an_upgrade_fails_no_request_however_long_and_brings_grpc(fleet: &mut Fleet) -> Result<()> {
    // Nothing is sent twice, so that the gateway cannot hide a request which the upgrade has cut.
    let example = (Example::read()?
        .without_standby()
        .with("traffic.retry", json!("Idempotent")))
    .with("rayService.rayClusterDeletionDelaySeconds", json!(5))
    .with("rayService.serveService.spec.type", json!("NodePort"));
    example.deploy(fleet).await?;
    let load = Load::keeping_connections(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    let east = &fleet.members["east"];
    let old = active_cluster(east).await?;

    // Straight to the serve Service: a connection that is kept, and a long request.
    let direct = Caller::keeping_connections(node_port(east, "serve-svc", "serve").await?, HOST);
    let old_pod = direct.ask(1, Duration::ZERO).await?.pod;
    example
        .with_code_edit("class WordCount:\n", GRPC_METHOD)
        .with_grpc()
        .apply(fleet)
        .await?;
    let new = pending(&until_upgrading(east).await?).to_owned();
    until("the Services have switched", RAY_TIMEOUT_SECONDS, async || {
        direct.ask(2, Duration::ZERO).await?;
        ensure!(east.selected(NAME).await? == new, "not yet");
        Ok(())
    })
    .await?;
    // It outlasts the deletion delay, the gateway's old connections and KubeRay's minute.
    assert_eq!(direct.ask(3, Duration::from_secs(65)).await?.pod, old_pod);
    assert!(old_pod.starts_with(&old));
    assert_eq!(
        east.list("rayclusters").await?.len(),
        2,
        "the old RayCluster was deleted under its request"
    );
    drop(direct);

    let grpc = node_port(east, "serve-svc", "serve-grpc").await?.to_string();
    assert_eq!(
        fleet
            .lab
            .command("python")
            .args(["-c", GRPC_CLIENT, &grpc])
            .run()
            .await?,
        "hello lab\n"
    );

    assert_eq!(name(&east.until_count("rayclusters", 1).await?[0]), new);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!(
        east.events(NAME).await?["UpdatedServeApplications"]
            .iter()
            .filter(|it| it.contains(&new))
            .count(),
        1
    );
    let report = stop_load(load).await?;
    assert!(
        [old, new]
            .iter()
            .all(|cluster| report.answers.iter().any(|answer| answer.pod.starts_with(cluster)))
    );
    Ok(())
}

pub async fn an_upgrade_ends_well_when_the_old_head_and_the_agent_die_in_it(fleet: &mut Fleet) -> Result<()> {
    let example = (Example::read()?.without_standby().with("traffic.hold", json!("4m")))
        .with("traffic.drain", json!("30s"))
        .with("failover.appAfter", json!("10m"))
        .with("rayService.rayClusterDeletionDelaySeconds", json!(25));
    let load = example.deploy_under_load(fleet).await?;
    example
        .clone()
        .with_code_edit("socket.gethostname()", "\"new code\"")
        .apply(fleet)
        .await?;
    let east = fleet.member("east")?;
    let upgrading = until_upgrading(east).await?;
    let old_head = format!("--selector=ray.io/node-type=head,ray.io/cluster={}", active(&upgrading));
    east.kubectl(&["delete", "pods", &old_head, "--grace-period=1"]).await?;
    east.until_condition(SERVICE, "Serving", "Unknown HeadNotReady", "")
        .await?;
    east.stop_agent().await?;
    east.resume_agent(&[]).await?;

    assert_eq!(active(&east.until_settled(NAME).await?), pending(&upgrading));
    east.until_count("rayclusters", 1).await?;
    assert_eq!(
        load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?.pod,
        "new code"
    );
    stop_load(load).await.map(drop)
}

pub async fn a_takeover_and_upgrades_that_cannot_start_leave_the_replica_serving(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?
        .without_standby()
        .with("traffic.retry", json!("Idempotent"));
    let load = example.deploy_under_load(fleet).await?;
    let east = fleet.member("east")?;
    let replica = async |east: &Member| {
        anyhow::Ok((
            ray_pods(east).await?,
            east.run_in("worker", "pgrep -f ^ray::ServeReplica").await?,
        ))
    };
    let (before, first) = (replica(east).await?, active_cluster(east).await?);

    // Without the agent's own records, these are objects as KubeRay leaves them.
    east.stop_agent().await?;
    let marks = ["record", "serve-config", "template", "applied"].map(|mark| format!("rayfleet.dev/{mark}-"));
    east.command("kubectl")
        .args(["annotate", "rayclusters,pods,services", "--all"])
        .args(marks)
        .run()
        .await?;
    east.resume_agent(&["--ray-operator=builtin"]).await?;
    until("it has given Ray the config again", RAY_TIMEOUT_SECONDS, async || {
        let submissions = east
            .events(NAME)
            .await?
            .remove("UpdatedServeApplications")
            .unwrap_or_default();
        ensure!(
            submissions.iter().filter(|it| it.contains(&first)).count() == 2,
            "{submissions:?}"
        );
        Ok(())
    })
    .await?;
    east.until_settled(NAME).await?;

    let east = &fleet.members["east"];
    let example = example
        .with("health.startupDeadline", json!("20s"))
        .with("rollout.autoRollback", json!(false));
    example
        .clone()
        .with(&format!("{HEAD}.image"), json!("missing.invalid/ray"))
        .apply(fleet)
        .await?;
    east.until_condition(SERVICE, "Settled", "False ImagePullBackOff", "missing.invalid/ray")
        .await?;
    let stalled = east
        .until_condition(SERVICE, "Settled", "False StartupDeadlineExceeded", "cannot pull")
        .await?;
    assert!(condition(&stalled, "Serving").starts_with("True") && active(&stalled) == first);
    east.until_count("pods", 2).await?;

    example
        .clone()
        .with(&format!("{HEAD}.resources.limits"), json!({"nvidia.com/gpu": 8}))
        .apply(fleet)
        .await?;
    let no_room = east
        .until_condition(SERVICE, "Settled", "False NoRoom", "Insufficient nvidia.com/gpu")
        .await?;
    assert!(condition(&no_room, "Settled").contains("add nodes") && pending(&no_room) != pending(&stalled));

    example.deploy(fleet).await?;
    east.until_count("pods", 2).await?;
    assert_eq!(replica(east).await?, before);
    stop_load(load).await.map(drop)
}
