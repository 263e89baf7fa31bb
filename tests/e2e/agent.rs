//! The agent against a real API server, with nothing running the pods.

use std::{env, fs};

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, holds_for, until};
use rayfleet_proto::Condition;
use serde_json::{Value, json};

use crate::support::{
    example::{Example, NAME},
    objects::{Objects, text, with_light_member, with_stand_alone_agent, yaml},
};

const EVERYTHING: &str = "rayservices,rayclusters,pods,services,configmaps,secrets";

pub async fn a_copy_is_repaired_and_then_nothing_is_written(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let (example, east) = (Example::read()?, &fleet.members["east"]);
    example.apply(fleet).await?;
    let first = east.until_count("pods", 2).await?;
    let volume = text(&first[0]["spec"]["volumes"][0]["configMap"]["name"]);
    let code = format!("configmap/{volume}");
    assert_eq!(east.get(&code).await?["data"], example.code["data"]);
    let edit = east.patch(&code, json!({"data": {"word_count.py": "edited"}})).await;
    assert!(edit.is_err_and(|it| it.to_string().contains("immutable")));

    east.kubectl(&["delete", "pods", "--selector=ray.io/node-type=worker"])
        .await?;
    east.kubectl(&["delete", "service", "word-count-serve-svc"]).await?;
    east.kubectl(&[
        "patch",
        "rayservice",
        NAME,
        "--type=merge",
        r#"--patch={"spec": {"serveConfigV2": "edited"}}"#,
    ])
    .await?;
    let repaired = east.until_count("pods", 2).await?;
    assert_ne!(repaired[0]["metadata"]["uid"], first[0]["metadata"]["uid"]);
    assert_eq!(repaired[1]["metadata"]["uid"], first[1]["metadata"]["uid"]);
    until("the Service and the spec are back", 30, async || {
        east.get("service/word-count-serve-svc").await?;
        let service = east.get("rayservice/word-count").await?;
        ensure!(
            service["spec"]["serveConfigV2"] == example.service["spec"]["rayService"]["serveConfigV2"],
            "it is still edited"
        );
        ensure!(
            service["status"]["observedGeneration"] == service["metadata"]["generation"],
            "its status is behind"
        );
        Ok(())
    })
    .await?;

    let annotations = json!({"ray.io/ft-enabled": "false", "example.com/owner": "ml"});
    let added = json!({"metadata": {"annotations": annotations}, "spec": {"rayClusterDeletionDelaySeconds": 1}});
    east.patch("rayservice/word-count", added).await?;
    let undone = east.until_object("rayservice/word-count", "has lost what was added", |it| {
        it["spec"]["rayClusterDeletionDelaySeconds"].is_null()
            && it["metadata"]["annotations"]["ray.io/ft-enabled"].is_null()
    });
    assert_eq!(undone.await?["metadata"]["annotations"]["example.com/owner"], "ml");

    east.kubectl(&["delete", &code]).await?;
    let written_again = until("the ConfigMap is back", 60, async || east.get(&code).await).await?;
    assert_eq!(written_again["data"], example.code["data"]);

    let store = fleet.control_plane.data_dir.join("store.redb");
    let activity = async || anyhow::Ok((east.api_requests().await?, fs::metadata(&store)?.modified()?));
    // The last repair may still cause writes, so this looks for a quiet stretch. Any quick polling would prevent one.
    until("the fleet is idle", 40, async || {
        let before = activity().await?;

        holds_for("nothing is written or polled", 8, async || {
            let now = activity().await?;
            ensure!(now == before, "{before:#?} became {now:#?}");
            Ok(())
        })
        .await
    })
    .await
}

pub async fn what_the_fleet_does_not_own_is_left_alone(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let (example, east) = (Example::read()?, &fleet.members["east"]);
    let until_refused = async |name: &str, what: &str| {
        let is_refusal =
            |it: &Condition| it.r#type == "Applied" && it.status == "False" && it.message.starts_with(what);
        fleet
            .until_status(name, what, |status| {
                status.copies.iter().flat_map(|copy| &copy.conditions).any(is_refusal)
            })
            .await
    };

    east.apply(&example.as_ray_service()).await?;
    let theirs = east.get("rayservice/word-count").await?;
    example
        .clone()
        .with("rayService.excludeHeadPodFromServeSvc", json!(false))
        .apply(fleet)
        .await?;
    let status = until_refused(NAME, "RayService default/word-count already exists").await?;
    assert_eq!(status.phase, "Unhealthy");
    fleet
        .rayfleet(&["delete", "service", NAME, "--wait", "--timeout=1m"])
        .await?;
    let after = east.get("rayservice/word-count").await?;
    assert_eq!(after["metadata"]["uid"], theirs["metadata"]["uid"]);
    assert_eq!(
        (&after["spec"], &after["metadata"]["deletionTimestamp"]),
        (&theirs["spec"], &Value::Null)
    );

    east.kubectl(&["create", "configmap", "word-count-code", "--from-literal=theirs=yes"])
        .await?;
    east.kubectl(&["create", "configmap", "notes"]).await?;
    let other = example.named("other");
    // No pod names this one, so it keeps its name.
    other
        .clone()
        .with("configMaps", json!([{"name": "notes"}]))
        .apply(fleet)
        .await?;
    until_refused("other", "ConfigMap default/notes already exists").await?;
    assert_eq!(east.list("rayservices").await?.len(), 1);
    other.apply(fleet).await?;
    east.until_count("rayservices", 2).await?;
    assert_eq!(
        east.get("configmap/word-count-code").await?["data"],
        json!({"theirs": "yes"})
    );
    Ok(())
}

pub async fn companions_go_with_a_copy_and_only_a_claim_outlasts_its_revision(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let east = &fleet.members["east"];
    east.kubectl(&["create", "pdb", "theirs", "--selector=a=b", "--min-available=1"])
        .await?;
    let example = (Example::read()?.without_standby()).with(
        "rayService.rayClusterConfig.headGroupSpec.template.spec.serviceAccountName",
        json!("runner"),
    );
    let apply = async |others: &[&str]| {
        let mut documents = vec![example.service.clone(), example.code.clone()];
        for other in others {
            documents.push(yaml(other)?);
        }
        fleet.apply(&documents).await
    };
    let account = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: runner}}";
    apply(&[
        account,
        "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: budget}, spec: {minAvailable: 2}}",
        "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: theirs}, spec: {minAvailable: 2}}",
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {}}}",
        "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: cache},
          spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}",
    ])
    .await?;
    east.until_count("pods", 2).await?;
    for owned in ["serviceaccount/runner", "pdb/budget"] {
        east.until_object(owned, "is the copy's", |it| {
            it["metadata"]["ownerReferences"][0]["name"] == NAME
        })
        .await?;
    }
    let says_so = |it: &Condition| it.reason == "KindNotAccepted" && it.message.ends_with("NetworkPolicy closed");
    fleet
        .until_status(NAME, "the skipped kind shows", |status| {
            status.copies.iter().flat_map(|copy| &copy.conditions).any(says_so)
        })
        .await?;
    assert!(east.list("networkpolicies").await?.is_empty());

    let invalid =
        "{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: budget}, spec: {minAvailable: -1}}";
    apply(&[account, invalid]).await?;
    let is_refusal = |it: &Condition| it.reason == "ApplyFailed" && it.message.contains("PodDisruptionBudget budget");
    fleet
        .until_status(NAME, "the revision waits", |status| {
            status.copies.iter().flat_map(|copy| &copy.conditions).any(is_refusal)
        })
        .await?;

    apply(&[account]).await?;
    until("the budget has gone", 60, async || {
        ensure!(
            east.get("pdb/budget")
                .await
                .is_err_and(|it| it.to_string().contains("not found")),
            "it is there"
        );
        Ok(())
    })
    .await?;
    assert_eq!(east.get("pdb/theirs").await?["spec"]["minAvailable"], 1);
    assert!(east.get("pvc/cache").await?["metadata"]["ownerReferences"].is_null());
    east.get("serviceaccount/runner").await.map(drop)
}

pub async fn without_a_token_it_is_a_stand_alone_operator(fleet: &mut Fleet) -> Result<()> {
    let east = with_stand_alone_agent(fleet).await?;
    let mut service = Example::read()?.as_ray_service();
    let mut broken = Example::read()?.named("broken").as_ray_service();
    // KubeRay's CRDs refuse the wrong type themselves.
    let containers = if env::var_os("KUBERAY_CRDS").is_some() {
        json!([])
    } else {
        json!("not a list")
    };
    broken["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"] = containers;
    east.apply(&broken).await?;
    east.apply(&service).await?;
    let first = east.until_count("pods", 2).await?;

    service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["replicas"] = json!(3);
    east.apply(&service).await?;
    let grown = east.until_count("pods", 4).await?;
    assert!(first.iter().all(|pod| {
        grown
            .iter()
            .any(|other| other["metadata"]["uid"] == pod["metadata"]["uid"])
    }));
    assert_eq!(east.list("rayclusters").await?.len(), 1);
    assert!(
        !east
            .kubectl(&["get", EVERYTHING, "--output=name"])
            .await?
            .contains("fleet-svc")
    );

    let field = "headGroupSpec.template.spec.containers";
    east.until_condition("rayservice/broken", "Settled", "False ValidationFailed", field)
        .await
        .map(drop)
}
