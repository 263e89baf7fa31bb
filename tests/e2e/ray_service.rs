//! The RayService reconciler against a real API server and a fake Ray.

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Member, holds_for, until};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, NAME},
    failure,
    fake_ray::FakeRay,
    objects::{Objects, active, condition, field, name, pending, with_stand_alone_agent},
};

const SERVICE: &str = "rayservice/word-count";
const IMAGE: &str = "spec.rayClusterConfig.headGroupSpec.template.spec.containers.0.image";
const GROUPS: &str = "spec.rayClusterConfig.workerGroupSpecs";

/// The example as a RayService that is checked ten times a second.
fn service() -> Result<Value> {
    let mut service = Example::read()?.as_ray_service();
    service["metadata"]["annotations"] = json!({"rayfleet.dev/health-period": "100ms", "rayfleet.dev/drain": "0s"});
    service["spec"]["rayClusterDeletionDelaySeconds"] = json!(0);
    service["spec"]["excludeHeadPodFromServeSvc"] = json!(false);
    Ok(service)
}

fn set_code(service: &mut Value, import_path: &str) {
    service["spec"]["serveConfigV2"] = format!("applications: [{{name: app, import_path: '{import_path}'}}]").into();
}

/// Applies the RayService, waits until it serves, and returns the name of its RayCluster.
async fn serve(east: &Member, ray: &FakeRay, service: &Value) -> Result<String> {
    east.apply(service).await?;
    let cluster = ray.start_next(east, 2, "RUNNING").await?;
    east.until_settled(NAME).await?;
    Ok(cluster)
}

/// Checks for `seconds` that there are `count` RayClusters, and that none is being deleted.
async fn ray_clusters_stay(east: &Member, count: usize, seconds: u64) -> Result<()> {
    holds_for(&format!("there are {count} RayClusters"), seconds, async || {
        let all = east.list("rayclusters").await?;
        ensure!(
            all.len() == count,
            "there are {:?}",
            all.iter().map(name).collect::<Vec<_>>()
        );
        ensure!(
            all.iter().all(|it| it["metadata"]["deletionTimestamp"].is_null()),
            "one is being deleted"
        );
        Ok(())
    })
    .await
}

async fn until_events(east: &Member, expected: &[(&str, usize)]) -> Result<()> {
    until("each change has one event", 30, async || {
        let events = east.events(NAME).await?;
        let count = |reason: &str| events.get(reason).map_or(0, Vec::len);
        ensure!(
            expected.iter().all(|(reason, wanted)| count(reason) == *wanted),
            "{events:#?}"
        );
        Ok(())
    })
    .await
}

pub async fn cheap_changes_go_in_place_and_an_idle_service_costs_nothing(fleet: &mut Fleet) -> Result<()> {
    let (east, ray, mut service) = (
        with_stand_alone_agent(fleet).await?,
        FakeRay::start().await?,
        service()?,
    );
    service["spec"]["rayClusterConfig"]["enableInTreeAutoscaling"] = json!(true);
    let cluster = serve(east, &ray, &service).await?;
    let what = format!("raycluster/{cluster}");
    east.until_object(SERVICE, "has both endpoints", |it| {
        it["status"]["numServeEndpoints"] == 2
    })
    .await?;
    until_events(
        east,
        &[
            ("CreatedRayCluster", 1),
            ("CreatedService", 2),
            ("UpdatedHeadPodServeLabel", 1),
        ],
    )
    .await?;
    let before = east.api_requests().await?;
    ray.wait_for_checks(&cluster, 100).await?;
    assert_eq!(east.api_requests().await?, before);

    // As Ray's autoscaler would.
    east.patch(
        &what,
        json!([{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": 3}]),
    )
    .await?;
    east.until_count("pods", 4).await?;
    let mut added = field(&mut service, GROUPS)[0].clone();
    added["groupName"] = json!("added");
    field(&mut service, GROUPS)[0]["maxReplicas"] = json!(5);
    *field(&mut service, GROUPS) = json!([added, field(&mut service, GROUPS)[0]]);
    set_code(&mut service, "new:app");
    east.apply(&service).await?;
    assert_eq!(active(&east.until_settled(NAME).await?), cluster);
    east.until_count("pods", 5).await?;
    let groups = east.get(&what).await?["spec"]["workerGroupSpecs"].take();
    assert_eq!(
        json!([groups[0]["replicas"], groups[0]["maxReplicas"], groups[1]["groupName"]]),
        json!([3, 5, "added"])
    );
    assert_eq!(ray.head(&cluster).import_path(), "new:app");

    // Somebody deploys something else by hand, and then the head's proxy fails.
    ray.head(&cluster).config = Some(json!({"applications": [{"name": "app", "import_path": "theirs:app"}]}));
    ray.until(&cluster, "has its own config again", |head| {
        head.import_path() == "new:app"
    })
    .await?;
    ray.head(&cluster).proxy_is_up = false;
    east.until_object(SERVICE, "has left out the head", |it| {
        it["status"]["numServeEndpoints"] == 1
    })
    .await?;
    ray.head(&cluster).dashboard_is_up = false;
    east.until_condition(SERVICE, "Serving", "Unknown DashboardUnreachable", "503")
        .await?;
    until_events(
        east,
        &[
            ("CreatedRayCluster", 1),
            ("UpdatedRayCluster", 1),
            ("UpdatedServeApplications", 3),
        ],
    )
    .await
}

pub async fn an_upgrade_switches_only_when_all_is_well_and_survives_restarts(fleet: &mut Fleet) -> Result<()> {
    let (east, ray, mut service) = (
        with_stand_alone_agent(fleet).await?,
        FakeRay::start().await?,
        service()?,
    );
    service["metadata"]["annotations"]["rayfleet.dev/drain"] = json!("10m");
    let old = serve(east, &ray, &service).await?;
    *field(&mut service, IMAGE) = json!("newer");
    set_code(&mut service, "new:app");
    east.apply(&service).await?;
    let new = ray.start_next(east, 2, "ABSENT").await?;
    east.until_condition(SERVICE, "Settled", "False", "lists no application")
        .await?;
    east.until_condition(SERVICE, "UpgradeInProgress", "True BothActivePendingClustersExist", "")
        .await?;

    // While no agent is there, the old head comes back empty.
    east.stop_agent().await?;
    ray.head(&old).config = None;
    east.resume_agent(&[]).await?;
    ray.until(&old, "has its old config again", |head| {
        head.import_path() == "word_count:app"
    })
    .await?;
    assert_eq!(ray.head(&new).import_path(), "new:app");

    {
        let mut head = ray.head(&new);
        (head.status, head.proxy_is_up) = ("RUNNING", false);
    }
    east.until_condition(SERVICE, "Settled", "False NoEndpoint", "").await?;
    assert_eq!(east.selected(NAME).await?, old);
    ray.head(&old).ongoing_requests = 1;
    ray.head(&new).proxy_is_up = true;
    let settled = east.until_settled(NAME).await?;
    assert_eq!(
        (active(&settled), pending(&settled), &*east.selected(NAME).await?),
        (&*new, "", &*new)
    );

    // The old one stays for its request, and then for as long as a Service of the user's selects it.
    // Without the request it would go after 25 s of calm, which the agent samples every 3 s.
    ray_clusters_stay(east, 2, 32).await?;
    let spec = json!({"selector": {"ray.io/cluster": old}, "ports": [{"port": 80}]});
    east.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "mine"}, "spec": spec}))
        .await?;
    assert!(
        east.until_event(NAME, "RayClusterStillSelected")
            .await?
            .contains("mine")
    );
    east.kubectl(&["annotate", SERVICE, "--overwrite", "rayfleet.dev/drain=0s"])
        .await?;
    ray.wait_for_checks(&new, 10).await?;
    ray_clusters_stay(east, 2, 2).await?;
    east.kubectl(&["delete", "service/mine"]).await?;
    assert_eq!(name(&east.until_count("rayclusters", 1).await?[0]), new);
    until_events(
        east,
        &[
            ("CreatedRayCluster", 2),
            ("SwitchedRayCluster", 1),
            ("DeletedRayCluster", 1),
        ],
    )
    .await
}

pub async fn rotation_has_a_limit_and_is_only_for_what_once_ran(fleet: &mut Fleet) -> Result<()> {
    let (east, ray, mut service) = (
        with_stand_alone_agent(fleet).await?,
        FakeRay::start().await?,
        service()?,
    );
    let first = serve(east, &ray, &service).await?;
    service["metadata"]["annotations"]["rayfleet.dev/rotate-after"] = json!("1s");
    east.apply(&service).await?;
    ray.head(&first).dashboard_is_up = false;
    let second = ray.start_next(east, 2, "RUNNING").await?;
    east.until_object(SERVICE, "has rotated", |it| active(it) == second)
        .await?;
    east.until_count("rayclusters", 1).await?;

    ray.head(&second).status = "UNHEALTHY";
    for _ in 0..2 {
        ray.start_next(east, 2, "DEPLOY_FAILED").await?;
    }
    let stuck = east
        .until_condition(SERVICE, "Settled", "False RotationLimitReached", "no weights")
        .await?;
    assert!(active(&stuck) == second && condition(&stuck, "Serving").starts_with("False ApplicationFailed"));
    ray.head(&second).status = "RUNNING";
    east.until_settled(NAME).await?;
    assert_eq!(name(&east.until_count("rayclusters", 1).await?[0]), second);

    ray.head(&second).next_status = Some("DEPLOY_FAILED");
    set_code(&mut service, "broken:app");
    east.apply(&service).await?;
    ray.until(&second, "has the broken config", |head| {
        head.import_path() == "broken:app"
    })
    .await?;
    east.until_condition(SERVICE, "Settled", "False ApplicationFailed", "ImportError: no weights")
        .await?;
    // Well beyond `rotate-after`.
    ray_clusters_stay(east, 1, 3).await?;
    until_events(east, &[("CreatedRayCluster", 4), ("RotatingRayCluster", 3)]).await
}

pub async fn a_missed_deadline_frees_the_pods_and_suspend_and_none_do_as_they_say(fleet: &mut Fleet) -> Result<()> {
    let (east, ray, mut service) = (
        with_stand_alone_agent(fleet).await?,
        FakeRay::start().await?,
        service()?,
    );
    service["spec"]["upgradeStrategy"] = json!({"type": "None"});
    service["metadata"]["annotations"]["ray.io/initializing-timeout"] = json!("2");
    east.apply(&service).await?;
    east.until_condition(SERVICE, "Ready", "False InitializingTimeout", "not ready within 2s")
        .await?;
    east.until_count("pods", 0).await?;
    service["metadata"]["annotations"]["ray.io/initializing-timeout"] = json!("60");
    let first = serve(east, &ray, &service).await?;
    east.until_count("rayclusters", 1).await?;

    *field(&mut service, IMAGE) = json!("newer");
    set_code(&mut service, "new:app");
    let port = json!({"name": "serve", "port": 80, "targetPort": 8000});
    service["spec"]["serveService"] =
        json!({"metadata": {"name": "front"}, "spec": {"type": "NodePort", "ports": [port]}});
    east.apply(&service).await?;
    assert_eq!(
        active(
            &east
                .until_condition(SERVICE, "Settled", "False UpgradeDisabled", "")
                .await?
        ),
        first
    );
    assert_eq!(ray.head(&first).import_path(), "new:app");
    let front = east.get("service/front").await?["spec"].take();
    assert_eq!(
        json!([front["selector"]["ray.io/cluster"], front["ports"][0]["port"]]),
        json!([first, 80])
    );
    assert!(failure(east.get("service/word-count-serve-svc").await).contains("NotFound"));
    assert_eq!(east.list("rayclusters").await?.len(), 1);

    east.patch(SERVICE, json!({"spec": {"suspend": true}})).await?;
    east.until_condition(SERVICE, "Suspended", "True SuspendComplete", "")
        .await?;
    assert!(east.list("rayclusters").await?.is_empty());
    assert!(failure(east.get("service/front").await).contains("NotFound"));
    east.patch(SERVICE, json!({"spec": {"suspend": false}})).await?;
    ray.start_next(east, 2, "RUNNING").await?;
    assert!(condition(&east.until_settled(NAME).await?, "Suspended").starts_with("False RayServiceResumed"));
    Ok(())
}
