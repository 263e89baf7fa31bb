//! A Ray operator on its own, as a process beside one whole cluster.

use std::{env, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use rayfleet_lab::{
    Lab, Load, Member, Run, Usage, ask,
    example::{Example, HEAD, HOST, MIN_ANSWERS, field},
    time_of, until,
};
use serde_json::{Value, json};
use tokio::{
    process::Child,
    time::{Instant, sleep, timeout},
};

use crate::{figures::Figures, ray_alone};

const NODE_PORT: u16 = 30800;
const CLUSTERS: usize = 200;
const PODS_EACH: usize = 4;
const RATE_IN_UPGRADE: u32 = 20;
/// This request is sent as an upgrade begins, and outlasts the switch and the deletion delay.
const LONG_REQUEST: Duration = Duration::from_secs(60);
const IDLE: Duration = Duration::from_secs(10);

pub async fn run(lab: &Arc<Lab>, runs: u8, without_ray: bool) -> Result<()> {
    let mut figures = Figures::default();
    for _ in 0..runs {
        for operator in ["rayfleet"]
            .into_iter()
            .chain(env::var_os("KUBERAY_OPERATOR").map(|_| "KubeRay"))
        {
            if !without_ray {
                one_service(lab, operator, &mut figures).await?;
            }
            many_clusters(lab, operator, &mut figures).await?;
        }
    }
    figures.print("One cluster");
    Ok(())
}

async fn start(lab: &Arc<Lab>, operator: &str) -> Result<(Member, Child)> {
    let member = Member::start(lab, "east").await?;
    member.install_crds().await?;
    let (process, lease) = match operator {
        "KubeRay" => (member.run_kuberay()?, "lease/ray-operator-leader"),
        _ => (member.run_agent("agent", &[])?, "lease/rayfleet-agent"),
    };
    until("the operator leads", 60, async || member.get(lease).await).await?;
    Ok((member, process))
}

/// The example, changed to answer under another name each time that Ray builds it.
fn example() -> Result<Example> {
    let ports = json!([{"name": "serve", "port": 8000, "nodePort": NODE_PORT}]);
    Ok((Example::read()?.with(
        "rayService.serveService.spec",
        json!({"type": "NodePort", "ports": ports}),
    ))
    .with("rayService.rayClusterConfig.authOptions", json!({"mode": "token"}))
    .with("rayService.rayClusterDeletionDelaySeconds", json!(5))
    .with_code_edit("import socket\n", "import uuid\nBUILD = str(uuid.uuid4())\n")
    .with_code_edit("socket.gethostname()", "BUILD"))
}

/// `build` is the one that answered before, and becomes the new one.
pub async fn when_another_answers(address: SocketAddr, build: &mut String) -> Result<Instant> {
    time_of("a new replica answers", async || {
        let answer = timeout(Duration::from_millis(500), ask(address, HOST, 0, Duration::ZERO)).await??;
        ensure!(std::mem::replace(build, answer.pod) != *build, "the old one does");
        Ok(())
    })
    .await
}

async fn one_service(lab: &Arc<Lab>, operator: &str, figures: &mut Figures) -> Result<()> {
    let ((east, process), example, mut build) = (start(lab, operator).await?, example()?, String::new());
    let address = SocketAddr::from((east.address, NODE_PORT));
    east.apply(&example.code).await?;
    east.apply(&example.as_ray_service()).await?;
    let applied = Instant::now();
    figures.record_time(
        &format!("{operator}: from the apply to an answer"),
        applied,
        when_another_answers(address, &mut build).await?,
    );
    let objects = east.list("pods,services,secrets").await?;
    sleep(IDLE).await;
    figures.record(
        format!("{operator}: with one idle service, MiB"),
        Usage::of(&process)?.mib()?,
    );
    figures.record(
        format!("{operator}: of that, pages of its program file, MiB"),
        Usage::of(&process)?.file_mib()?,
    );

    // The upgrade comes first. Polling a deleted head leaves half-open flows in the node's conntrack table for two
    // minutes, and a later connection from the same source port would follow one to the dead pod.
    upgrade(&east, &example, &build, operator, figures).await?;
    when_another_answers(address, &mut build).await?;

    east.kubectl(&["delete", "pods", "--selector=ray.io/node-type=head", "--wait=false"])
        .await?;
    let deleted = Instant::now();
    figures.record_time(
        &format!("{operator}: from a deleted head to a serving replacement"),
        deleted,
        when_another_answers(address, &mut build).await?,
    );
    drop((east, process));

    let (started, answered) = ray_alone::start(&Member::start(lab, "east").await?, &example, objects).await?;
    figures.record_time(
        &format!("Ray alone, in {operator}'s pods: from their creation to an answer"),
        started,
        answered,
    );
    Ok(())
}

/// Replaces the RayCluster that answers as `build` under load, and waits until its pods are gone.
async fn upgrade(east: &Member, example: &Example, build: &str, operator: &str, figures: &mut Figures) -> Result<()> {
    let address = SocketAddr::from((east.address, NODE_PORT));
    let pods = east.list("pods").await?.len();
    let (load, long) = (
        Load::at_rate(address, HOST, RATE_IN_UPGRADE),
        tokio::spawn(ask(address, HOST, 0, LONG_REQUEST)),
    );
    load.until_answers_from("", Instant::now(), MIN_ANSWERS).await?;
    east.apply(
        &example
            .clone()
            .with(&format!("{HEAD}.env.0.value"), json!("/app:/new"))
            .as_ray_service(),
    )
    .await?;
    let (applied, first_new) = (Instant::now(), async || {
        load.with_report(|report| {
            report
                .answers
                .iter()
                .find(|it| it.pod != build)
                .map(|it| it.received)
                .ok_or(anyhow::anyhow!("{report}"))
        })
    });
    let switched = until("it has switched", 300, first_new).await?;
    figures.record_time(
        &format!("{operator}: from an upgrade under load to the switch"),
        applied,
        switched,
    );
    ensure!(!long.is_finished(), "the long request has not outlasted the switch");
    until("the old RayCluster is gone", 300, async || {
        ensure!(east.list("rayclusters").await?.len() == 1, "there are two");
        Ok(())
    })
    .await?;
    let (long, report) = (long.await?, load.stop().await?);
    let failed = usize::from(long.is_err()) + report.failed();
    for cause in [long.err(), report.ensure_none_failed().err()].into_iter().flatten() {
        println!("    {cause:#}");
    }
    figures.record(format!("{operator}: failed requests in that upgrade"), failed as f64);
    until("the old pods are gone", 300, async || {
        ensure!(east.list("pods").await?.len() == pods, "some are left");
        Ok(())
    })
    .await
}

async fn many_clusters(lab: &Arc<Lab>, operator: &str, figures: &mut Figures) -> Result<()> {
    let ((east, process), mut cluster) = (start(lab, operator).await?, example()?.as_ray_cluster());
    for group in ["headGroupSpec", "workerGroupSpecs.0"] {
        *field(&mut cluster, &format!("spec.{group}.template.spec.nodeSelector")) = json!({"no": "such-node"});
    }
    *field(&mut cluster, "spec.workerGroupSpecs.0.replicas") = json!(PODS_EACH - 1);
    let named = |index| {
        cluster["metadata"]["name"] = format!("c{index}").into();
        cluster.clone()
    };
    let list = json!({"apiVersion": "v1", "kind": "List", "items": (0..CLUSTERS).map(named).collect::<Vec<Value>>()});
    let (mut pods, usage) = (east.watch(&["pods"], "{.metadata.name}")?, Usage::of(&process)?);
    let (started, before) = (Instant::now(), usage.cpu_seconds()?);
    east.command("kubectl")
        .args(["create", "--filename=-"])
        .run_with_input(&list.to_string())
        .await?;
    figures.record_time(
        &format!("{operator}: 200 RayClusters have their pods"),
        started,
        pods.until_distinct(CLUSTERS * PODS_EACH).await?,
    );
    // Its statuses follow the scheduler's decisions, which take longer.
    let mut spent = 0.0;
    until("the operator has come to rest", 120, async || {
        sleep(Duration::from_secs(3)).await;
        let earlier = std::mem::replace(&mut spent, usage.cpu_seconds()? - before);
        ensure!(spent - earlier < 0.05, "it is busy");
        Ok(())
    })
    .await?;
    figures.record(format!("{operator}: CPU for those, s"), spent);
    figures.record(format!("{operator}: peak for those, MiB"), usage.peak_mib()?);
    Ok(())
}
