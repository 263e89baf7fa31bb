//! Beside KubeRay, after it, and with two agents.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Load, Member, Run, holds_for, until};
use rayfleet_proto::ServiceStatus;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    example::{Example, HOST, MIN_ANSWERS, NAME, ray_pods, stop_load},
    fake_ray::FakeRay,
    objects::{Objects, active, condition, text, with_stand_alone_agent, yaml},
};

const SERVICE: &str = "rayservice/word-count";
const CLUSTER: &str = "word-count-k8ray";

const OPERATOR: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: kuberay-operator, labels: {app.kubernetes.io/name: kuberay-operator}}
spec:
  selector: {matchLabels: {app: operator}}
  template: {metadata: {labels: {app: operator}}, spec: {containers: [{name: operator, image: operator}]}}
";

/// Creates the example as KubeRay would have left it: under its names, labels and field manager, with the defaults of
/// its CRD and of Go's encoder, and with none of the agent's own annotations.
async fn create_as_kuberay(east: &Member, example: &Example) -> Result<()> {
    let create = async |kind: &str, owner: &Value, mut object: Value| {
        (object["apiVersion"], object["kind"]) = (
            json!(if kind == "RayCluster" { "ray.io/v1" } else { "v1" }),
            json!(kind),
        );
        let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
        object["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "ray.io/v1", "kind": owner["kind"], "name": name, "uid": uid, "controller": true}]);
        let arguments = [
            "create",
            "--field-manager=kuberay-operator",
            "--filename=-",
            "--output=json",
        ];
        let created = east
            .command("kubectl")
            .args(arguments)
            .run_with_input(&object.to_string())
            .await?;
        anyhow::Ok(serde_json::from_str::<Value>(&created)?)
    };
    let mut service = example.as_ray_service();
    service["metadata"]["finalizers"] = json!(["ray.io/rayservice-finalizer"]);
    east.apply(&example.code).await?;
    east.apply(&service).await?;
    let service = east.get(SERVICE).await?;

    let mut spec = service["spec"]["rayClusterConfig"].clone();
    spec["headGroupSpec"]["template"]["metadata"] = json!({});
    spec["workerGroupSpecs"][0]["priority"] = json!(0);
    // Scaled by hand, which KubeRay neither notices nor undoes.
    spec["workerGroupSpecs"][0]["replicas"] = json!(2);
    let origin = json!({"ray.io/originated-from-crd": "RayService", "ray.io/originated-from-cr-name": NAME});
    let annotations =
        json!({"ray.io/kuberay-version": "v1.7.0", "ray.io/hash-without-replicas-and-workers-to-delete": "5A6O"});
    let metadata = json!({"name": CLUSTER, "labels": origin, "annotations": annotations});
    let cluster = create("RayCluster", &service, json!({"metadata": metadata, "spec": spec})).await?;
    let labels = |kind: &str| json!({"ray.io/cluster": CLUSTER, "ray.io/node-type": kind, "ray.io/identifier": format!("{CLUSTER}-{kind}")});
    for (kind, group) in [("head", "headgroup"), ("worker", "cpu"), ("worker", "cpu")] {
        let mut labels = labels(kind);
        (labels["ray.io/group"], labels["ray.io/serve"]) = (json!(group), json!((kind == "worker").to_string()));
        let metadata = json!({"generateName": format!("{CLUSTER}-{kind}-"), "labels": labels});
        create(
            "Pod",
            &cluster,
            json!({"metadata": metadata, "spec": {"containers": [{"name": "ray", "image": "ray"}]}}),
        )
        .await?;
    }

    let ports = json!([{"name": "serve", "port": 8000}, {"name": "dashboard", "port": 8265}, {"name": "gcs-server", "port": 6379}]);
    let to_head =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": labels("head"), "ports": ports});
    let to_proxies = json!({"selector": {"ray.io/cluster": CLUSTER, "ray.io/serve": "true"}, "ports": [ports[0]]});
    let mut serve_labels = origin.clone();
    serve_labels["ray.io/serve"] = json!("word-count-serve");
    for (owner, name, labels, spec) in [
        (&cluster, format!("{CLUSTER}-head-svc"), labels("head"), &to_head),
        (&service, format!("{NAME}-head-svc"), origin, &to_head),
        (&service, format!("{NAME}-serve-svc"), serve_labels, &to_proxies),
    ] {
        create(
            "Service",
            owner,
            json!({"metadata": {"name": name, "labels": labels}, "spec": spec}),
        )
        .await?;
    }
    let status =
        json!({"activeServiceStatus": {"rayClusterName": CLUSTER}, "serviceStatus": "Running", "numServeEndpoints": 2});
    east.patch(SERVICE, json!({"status": status})).await
}

fn copy_condition(status: &ServiceStatus, kind: &str) -> String {
    let found = status
        .copies
        .iter()
        .flat_map(|copy| &copy.conditions)
        .find(|it| it.r#type == kind);
    found
        .map(|it| format!("{} {}", it.status, it.reason))
        .unwrap_or_default()
}

pub async fn a_service_is_adopted_watched_and_taken_over_without_a_restart(fleet: &mut Fleet) -> Result<()> {
    let (east, ray, example) = (
        Member::start_light(&fleet.lab, "east").await?,
        FakeRay::start().await?,
        Example::read()?.without_standby(),
    );
    east.install_crds().await?;
    east.apply(&yaml(OPERATOR)?).await?;
    create_as_kuberay(&east, &example).await?;
    ray.start_next(&east, 3, "RUNNING").await?;
    ray.head(CLUSTER).config = Some(yaml(text(&example.service["spec"]["rayService"]["serveConfigV2"]))?);
    let (pods, theirs) = (east.list("pods").await?, east.get(SERVICE).await?);
    fleet.join(vec![east]).await?;

    let until_copy = async |fleet: &Fleet, kind: &str, expected: &str| {
        fleet
            .until_status(NAME, &format!("{kind} is {expected}"), |status| {
                copy_condition(status, kind) == expected
            })
            .await
    };
    example.apply(fleet).await?;
    until_copy(fleet, "Applied", "False ApplyFailed").await?;
    example.apply_with(fleet, &["--adopt"]).await?;
    until_copy(fleet, "Settled", "True ConfigRunning").await?;
    fleet
        .until_status(NAME, "it has an address", |status| {
            status.copy("east").is_some_and(|it| !it.address.is_empty())
        })
        .await?;

    // KubeRay's status stays green, but the agent asks Ray. It changes nothing, even after KubeRay has gone.
    ray.head(CLUSTER).status = "UNHEALTHY";
    until_copy(fleet, "Serving", "False ApplicationFailed").await?;
    let east = fleet.member("east")?;
    east.stop_agent().await?;
    east.kubectl(&["delete", "deployment/kuberay-operator"]).await?;
    ray.head(CLUSTER).status = "RUNNING";
    east.resume_agent(&[]).await?;
    until_copy(fleet, "Serving", "True ReplicasRunning").await?;
    let east = fleet.member("east")?;
    // The agent reviews its role every second.
    holds_for("the agent leaves the service to KubeRay", 3, async || {
        assert_eq!(
            (&east.get(SERVICE).await?["status"], ray.head(CLUSTER).submissions),
            (&theirs["status"], 0)
        );
        Ok(())
    })
    .await?;

    east.stop_agent().await?;
    east.resume_agent(&["--ray-operator=builtin"]).await?;
    assert_eq!(active(&east.until_settled(NAME).await?), CLUSTER);
    east.until_object(&format!("raycluster/{CLUSTER}"), "is ready", |it| {
        it["status"]["state"] == "ready"
    })
    .await?;
    until("the takeover has come to rest", 30, async || {
        let before = east.api_requests().await?;
        ray.wait_for_checks(CLUSTER, 3).await?;
        ensure!(east.api_requests().await? == before, "the agent goes on writing");
        Ok(())
    })
    .await?;
    assert_eq!(
        (east.list("pods").await?, east.list("rayclusters").await?.len()),
        (pods, 1)
    );

    // A field that kubectl once wrote can be removed through the fleet, and KubeRay's finalizer holds nothing up.
    let mut edited = example.clone();
    edited.service["spec"]["rayService"]
        .as_object_mut()
        .context("no spec")?
        .remove("excludeHeadPodFromServeSvc");
    edited.apply(fleet).await?;
    let east = &fleet.members["east"];
    east.until_object(SERVICE, "has the head as an endpoint too", |it| {
        it["status"]["numServeEndpoints"] == 3
    })
    .await?;
    east.kubectl(&["delete", SERVICE, "--wait=false"]).await?;
    let is_another = |it: &Value| it["metadata"]["uid"] != theirs["metadata"]["uid"];
    east.until_object(SERVICE, "has gone, and been made again", is_another)
        .await
        .map(drop)
}

pub async fn only_one_operator_acts_at_a_time(fleet: &mut Fleet) -> Result<()> {
    let east = with_stand_alone_agent(fleet).await?;
    east.apply(&Example::read()?.as_ray_service()).await?;
    east.until_count("pods", 2).await?;
    let delete_worker = async |east: &Member| {
        east.kubectl(&["delete", "pods", "--selector=ray.io/node-type=worker"])
            .await
    };
    let stays_unrepaired = async |east: &Member| {
        delete_worker(east).await?;
        holds_for("nobody replaces the worker", 3, async || {
            ensure!(east.list("pods").await?.len() == 1, "somebody has");
            Ok(())
        })
        .await
    };

    east.apply(&yaml(OPERATOR)?).await?;
    let stood_down = east
        .until_condition(SERVICE, "StoodDown", "True KubeRayPresent", "--ray-operator=external")
        .await?;
    assert_eq!(condition(&stood_down, "Serving"), "");
    stays_unrepaired(east).await?;
    east.kubectl(&["scale", "deployment/kuberay-operator", "--replicas=0"])
        .await?;
    east.until_count("pods", 2).await?;
    east.until_object(SERVICE, "has no notice", |it| condition(it, "StoodDown").is_empty())
        .await?;

    let _second = east.run_agent("second", &[])?;
    east.stop_agent().await?;
    stays_unrepaired(east).await?;
    east.until_count("pods", 2).await?;
    assert_eq!(
        east.get("lease/rayfleet-agent").await?["spec"]["holderIdentity"],
        "second"
    );
    Ok(())
}

/// This test is listed only when `$KUBERAY_OPERATOR` names its binary, and `$KUBERAY_CRDS` the folder of its CRDs.
pub async fn the_real_operator_hands_over_and_takes_back_under_load(fleet: &mut Fleet) -> Result<()> {
    let east = Member::start(&fleet.lab, "east").await?;
    east.install_crds().await?;
    let operator = east.run_kuberay()?;
    east.until_object("lease/ray-operator-leader", "exists", |_| true)
        .await?;
    fleet.join(vec![east]).await?;
    // KubeRay sets no token by default, and its probe of a Serve worker needs wget.
    let example = Example::read()?
        .without_standby()
        .with("rayService.rayClusterConfig.authOptions", json!({"mode": "token"}))
        .with("rayService.excludeHeadPodFromServeSvc", json!(false));
    example.deploy(fleet).await?;
    let (load, pods) = (
        Load::light(fleet.gateway.address, HOST),
        ray_pods(&fleet.members["east"]).await?,
    );

    let east = fleet.member("east")?;
    drop(operator);
    east.stop_agent().await?;
    east.resume_agent(&["--ray-operator=builtin"]).await?;
    east.until_settled(NAME).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;

    let _operator = east.run_kuberay()?;
    east.until_condition(SERVICE, "StoodDown", "True", "").await?;
    load.until_answers_from("east", Instant::now(), 10 * MIN_ANSWERS)
        .await?;
    assert_eq!(ray_pods(east).await?, pods);
    stop_load(load).await.map(drop)
}
