//! A RayCluster's features, with real Ray.

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Member, Redis, until};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, NAME, active_cluster, ask_directly, stop_load},
    objects::{Objects, RAY_TIMEOUT_SECONDS, active, condition, field, name},
};

const CLUSTER: &str = "raycluster/word-count";

async fn until_column(member: &Member, state: &str) -> Result<String> {
    until(&format!("kubectl shows {state}"), RAY_TIMEOUT_SECONDS, async || {
        let table = member.kubectl(&["get", "rayclusters", "--output=wide"]).await?;
        ensure!(table.contains(&format!(" {state} ")), "{table}");
        Ok(table)
    })
    .await
}

pub async fn an_ephemeral_volume_is_writable_and_a_crash_loop_shows_as_unhealthy(fleet: &mut Fleet) -> Result<()> {
    let (east, example) = (&fleet.members["east"], Example::read()?);
    let mut cluster = example.as_ray_cluster();
    let claim = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Mi"}}});
    let disk = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Mi"}, "hostPath": {"path": "/run/disk", "type": "DirectoryOrCreate"}});
    east.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": disk}))
        .await?;
    let mounts = json!([{"name": "scratch", "mountPath": "/scratch"}]);
    let head = field(&mut cluster, "spec.headGroupSpec.template.spec");
    head["volumes"] = json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]);
    head["containers"][0]["volumeMounts"] = mounts.clone();
    // A sidecar that crashes for as long as there is a file.
    let script = "until [ -e /scratch/crash ]; do sleep 0.5; done; exit 1";
    let sidecar = json!({"name": "sidecar", "image": "rayproject/ray:2.61.0", "command": ["sh", "-c", script], "volumeMounts": mounts});
    let worker = field(&mut cluster, "spec.workerGroupSpecs.0.template.spec");
    worker["volumes"] = json!([{"name": "scratch", "emptyDir": {}}]);
    worker["containers"][0]["volumeMounts"] = mounts;
    worker["containers"] = json!([worker["containers"][0], sidecar]);
    east.apply(&cluster).await?;
    until_column(east, "ready").await?;
    assert_eq!(
        east.run_in("head", "echo kept >/scratch/note && cat /scratch/note")
            .await?,
        "kept\n"
    );
    assert_eq!(
        east.list("persistentvolumeclaims").await?[0]["spec"]["volumeName"],
        "disk"
    );

    // A count of 0 is left out, so the field must first be seen to exist.
    east.until_object(CLUSTER, "has a ready worker", |it| {
        it["status"]["readyWorkerReplicas"] == 1
    })
    .await?;
    east.run_in("worker", "touch /scratch/crash").await?;
    let table = until_column(east, "unhealthy").await?;
    assert!(table.contains("its container sidecar keeps crashing"), "{table}");
    // The worker is ready for a moment at each restart.
    let down = east.until_object(CLUSTER, "has no ready worker", |it| {
        it["status"]["readyWorkerReplicas"].is_null()
    });
    let down = down.await?;
    assert!(condition(&down, "RayClusterProvisioned").starts_with("True"));
    assert_eq!(
        json!([down["status"]["state"], down["status"]["availableWorkerReplicas"]]),
        json!(["unhealthy", 1])
    );
    east.run_in("worker", "rm /scratch/crash").await?;
    until_column(east, "ready").await.map(drop)
}

pub async fn the_autoscaler_adds_a_worker_under_demand_and_removes_it_when_idle(fleet: &mut Fleet) -> Result<()> {
    let (east, example) = (&fleet.members["east"], Example::read()?);
    let mut cluster = example.as_ray_cluster();
    cluster["spec"]["enableInTreeAutoscaling"] = json!(true);
    cluster["spec"]["autoscalerOptions"] = json!({"version": "v2", "resources": {"requests": {"cpu": "50m"}}});
    let reads_requests = cluster["spec"]["rayVersion"] != "2.40.0";
    let group = field(&mut cluster, "spec.workerGroupSpecs.0");
    (group["replicas"], group["maxReplicas"], group["idleTimeoutSeconds"]) = (json!(0), json!(2), json!(5));
    // That Ray's autoscaler takes no CPUs from a container's requests, and `validate` says so.
    if !reads_requests {
        group["rayStartParams"]["num-cpus"] = json!("1");
    }
    east.apply(&example.code).await?;
    east.apply(&cluster).await?;
    until_column(east, "ready").await?;

    let task =
        "import ray, socket; ray.init(); print(ray.get(ray.remote(num_cpus=1)(lambda: socket.gethostname()).remote()))";
    let ran_on = east
        .run_in("head", &format!("timeout {RAY_TIMEOUT_SECONDS} python -c '{task}'"))
        .await?;
    assert!(ran_on.contains("word-count-cpu-worker-"), "{ran_on}");
    assert!(name(&east.until_count("pods", 1).await?[0]).starts_with("word-count-head-"));
    let events = east.events(NAME).await?;
    assert!(
        events["DeletedWorkerPod"]
            .iter()
            .any(|it| it.contains("workersToDelete")),
        "{events:?}"
    );
    east.until_object(CLUSTER, "wants no worker", |it| {
        it["spec"]["workerGroupSpecs"][0]["replicas"] == 0
    })
    .await
    .map(drop)
}

pub async fn with_redis_a_killed_head_comes_back_while_the_workers_stay(fleet: &mut Fleet) -> Result<()> {
    let (east, redis) = (&fleet.members["east"], Redis::start(&fleet.lab, "two words").await?);
    let login = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "redis"}, "stringData": {"key": redis.password}});
    let password = json!({"valueFrom": {"secretKeyRef": {"name": "redis", "key": "key"}}});
    let options = json!({"redisAddress": redis.address, "redisPassword": password});
    let example = Example::read()?
        .without_standby()
        .with("rayService.rayClusterConfig.gcsFaultToleranceOptions", options);
    east.apply(&login).await?;
    let load = example.deploy_under_load(fleet).await?;
    assert!(!redis.keys().await?.is_empty());
    let cluster = active_cluster(east).await?;
    let [worker, head] =
        <[Value; 2]>::try_from(east.list("pods").await?).map_err(|pods| anyhow::anyhow!("{pods:?}"))?;
    let replica = east.run_in("worker", "pgrep -f ^ray::ServeReplica").await?;

    east.kubectl(&["delete", "pod", name(&head), "--grace-period=1"])
        .await?;
    east.until_condition("rayservice/word-count", "Serving", "Unknown", "")
        .await?;
    assert_eq!(ask_directly(east).await?.pod, name(&worker));
    assert_eq!(active(&east.until_settled(NAME).await?), cluster);
    let after = east.get(&format!("pod/{}", name(&worker))).await?;
    assert_eq!(after["status"]["containerStatuses"][0]["restartCount"], 0);
    assert_eq!(east.run_in("worker", "pgrep -f ^ray::ServeReplica").await?, replica);
    stop_load(load).await?;

    fleet
        .rayfleet(&["delete", "service", NAME, "--wait", "--timeout=4m"])
        .await?;
    assert_eq!(redis.keys().await?, [""; 0]);
    Ok(())
}
