//! Placement and the operator's controls, against real API servers whose nodes are only objects.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Member, Run, holds_for, until};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, HEAD, NAME},
    objects::{Objects, name, text, with_light_member},
};

async fn add_node(member: &Member, name: &str, gpus: u32, taints: Value) -> Result<()> {
    member
        .apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}))
        .await?;
    let allocatable = json!({"cpu": 8, "memory": "32Gi", "pods": 110, "nvidia.com/gpu": gpus});
    member
        .patch(&format!("node/{name}"), json!({"status": {"allocatable": allocatable}}))
        .await?;
    // Also takes off the taint that a new node is admitted with.
    member
        .patch(&format!("node/{name}"), json!({"spec": {"taints": taints}}))
        .await
}

async fn with_two_members(fleet: &mut Fleet) -> Result<()> {
    let (east, west) = tokio::try_join!(
        Member::start_light(&fleet.lab, "east"),
        Member::start_light(&fleet.lab, "west")
    )?;
    fleet.join(vec![east, west]).await
}

async fn until_free_gpus(fleet: &Fleet, member: &str, gpus: &str) -> Result<()> {
    until(&format!("{member} has {gpus} free GPUs"), 30, async || {
        let member = fleet.json(&["get", "members", member]).await?;
        ensure!(member["free"]["nvidia.com/gpu"] == gpus, "{member}");
        Ok(())
    })
    .await
}

pub async fn a_copy_goes_where_its_pods_fit_and_its_secret_is_with_that_members_overrides(
    fleet: &mut Fleet,
) -> Result<()> {
    with_two_members(fleet).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    add_node(east, "busy", 4, json!([])).await?;
    add_node(
        east,
        "tainted",
        4,
        json!([{"key": "team", "value": "other", "effect": "NoSchedule"}]),
    )
    .await?;
    add_node(west, "free", 4, json!([])).await?;
    let container = json!({"name": "job", "image": "job", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let spec = json!({"nodeName": "busy", "containers": [container]});
    east.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}, "spec": spec}))
        .await?;
    until_free_gpus(fleet, "east", "7").await?;
    until_free_gpus(fleet, "west", "4").await?;

    let image = "/rayClusterConfig/headGroupSpec/template/spec/containers/0/image";
    let in_west = json!({"matchLabels": {"topology.kubernetes.io/region": "west"}});
    let patch = json!([{"op": "replace", "path": image, "value": "west.invalid/ray:2.61.0"}]);
    let example = (Example::read()?
        .without_standby()
        .with("overrides", json!([{"memberSelector": in_west, "patch": patch}])))
    .with(&format!("{HEAD}.resources.limits"), json!({"nvidia.com/gpu": 4}))
    .with(&format!("{HEAD}.envFrom"), json!([{"secretRef": {"name": "token"}}]));
    let invalid = example.clone().with("overrides.0.patch.0.path", json!("/no/such"));
    let error = invalid.apply(fleet).await.err().context("it was accepted")?.to_string();
    assert!(error.contains("overrides[0].patch[0]"), "{error}");
    let preview = example.apply_with(fleet, &["--dry-run"]).await?;
    assert!(
        preview
            .lines()
            .any(|line| line.starts_with("west") && line.contains("active")),
        "{preview}"
    );
    assert_eq!(fleet.json(&["get", "services"]).await?["items"], json!([]));

    example.apply(fleet).await?;
    fleet
        .until_condition(NAME, "Placed", "False", "west: it lacks Secret token")
        .await?;
    let explanation = fleet.json(&["explain", NAME]).await?;
    assert_eq!(
        [0, 1].map(|it| text(&explanation["members"][it]["reason"])),
        ["NoRoom", "MissingDependency"]
    );
    west.kubectl(&["create", "secret", "generic", "token"]).await?;
    let copy = west.until_object("rayservice/word-count", "exists", |_| true).await?;
    assert_eq!(copy["spec"].pointer(image), Some(&json!("west.invalid/ray:2.61.0")));

    // Its pods have no node yet, so only the reservation keeps the next service out.
    until_free_gpus(fleet, "west", "0").await?;
    let mut second = example.with(&format!("{HEAD}.envFrom"), json!([]));
    (
        second.service["metadata"]["namespace"],
        second.code["metadata"]["namespace"],
    ) = ("ml".into(), "ml".into());
    second.apply(fleet).await?;
    let waiting = fleet.json(&["get", "services", NAME, "--namespace=ml"]).await?;
    assert_eq!(waiting["status"]["conditions"][1]["reason"], "NoRoom");
    east.kubectl(&["delete", "pod", "job", "--force"]).await?;
    until("it has room in east, in a new namespace", 30, async || {
        let service = fleet.json(&["get", "services", NAME, "--namespace=ml"]).await?;
        ensure!(service["status"]["conditions"][1]["status"] == "True", "{service}");
        east.kubectl(&["get", "rayservice", NAME, "--namespace=ml"]).await
    })
    .await
    .map(drop)
}

pub async fn a_secret_needs_its_key_and_a_claim_must_be_able_to_bind(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let east = &fleet.members["east"];
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "weights"},
        "spec": {"accessModes": ["ReadWriteOnce"], "storageClassName": "zonal", "resources": {"requests": {"storage": "1Gi"}}},
    });
    east.apply(&claim).await?;
    east.kubectl(&["create", "secret", "generic", "hub", "--from-literal=user=someone"])
        .await?;
    let token = json!({"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}});
    let volumes = json!([{"name": "code", "persistentVolumeClaim": {"claimName": "weights"}}]);
    let example = (Example::read()?
        .without_standby()
        .with(&format!("{HEAD}.env"), json!([token])))
    .with(
        "rayService.rayClusterConfig.headGroupSpec.template.spec.volumes",
        volumes,
    );
    example.apply(fleet).await?;
    let lacks = "it lacks a PersistentVolumeClaim weights that can bind, the key token of Secret hub";
    fleet
        .until_condition(NAME, "Placed", "False MissingDependency", lacks)
        .await?;

    east.patch("secret/hub", json!({"stringData": {"token": "open sesame"}}))
        .await?;
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "zonal"},
        "provisioner": "example.com/disks", "volumeBindingMode": "WaitForFirstConsumer",
    });
    east.apply(&class).await?;
    east.until_count("pods", 2).await.map(drop)
}

/// Two GPUs that are given out by claims, and a template that asks for both.
async fn add_claimable_gpus(member: &Member) -> Result<()> {
    let driver = "gpu.example.com";
    let object = |kind, name, spec| json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let selector = json!({"cel": {"expression": format!("device.driver == '{driver}'")}});
    let slice = json!({
        "driver": driver,
        "nodeName": "node",
        "pool": {"name": "node", "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-0"}, {"name": "gpu-1"}],
    });
    let claim = |count| json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "large", "count": count}}]}});
    for object in [
        object("DeviceClass", "large", json!({"selectors": [selector]})),
        object("ResourceSlice", "node", slice),
        object("ResourceClaimTemplate", "two-gpus", json!({"spec": claim(2)})),
        object("ResourceClaim", "job", claim(1)),
    ] {
        member.apply(&object).await?;
    }
    Ok(())
}

pub async fn cost_placeholders_and_claims_decide_where_a_copy_goes(fleet: &mut Fleet) -> Result<()> {
    with_two_members(fleet).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let until_first = async |example: &Example, member: &str| {
        until(&format!("a copy would go to {member}"), 30, async || {
            let preview = example.apply_with(fleet, &["--dry-run"]).await?;
            ensure!(preview.lines().any(|line| line.starts_with(member)), "{preview}");
            Ok(())
        })
        .await
    };
    for member in [east, west] {
        add_node(member, "node", 4, json!([])).await?;
        add_claimable_gpus(member).await?;
        until_free_gpus(fleet, &member.name, "4").await?;
    }
    let example = Example::read()?.without_standby().with("placement.prefer", json!([]));
    let with_gpus = example
        .clone()
        .with(&format!("{HEAD}.resources.limits"), json!({"nvidia.com/gpu": 3}));
    until_first(&with_gpus, "east").await?;
    let error = fleet
        .rayfleet(&["label", "member", "east", "rayfleet.dev/cost=high"])
        .await;
    assert!(error.is_err_and(|it| it.to_string().contains("must be a number")));
    fleet
        .rayfleet(&["label", "member", "east", "rayfleet.dev/cost=2.5"])
        .await?;
    until_first(&with_gpus, "west").await?;

    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "spare"}, "value": -1});
    west.apply(&class).await?;
    for (name, class, gpus) in [("placeholder", json!("spare"), 3), ("job", Value::Null, 1)] {
        let container = json!({"name": "pause", "image": "pause", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
        let spec = json!({"nodeName": "node", "priorityClassName": class, "containers": [container]});
        west.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}))
            .await?;
    }
    until_free_gpus(fleet, "west", "3").await?;

    let claims = json!([{"name": "gpus", "resourceClaimTemplateName": "two-gpus"}]);
    let with_claim = example.with(
        "rayService.rayClusterConfig.headGroupSpec.template.spec.resourceClaims",
        claims,
    );
    until_first(&with_claim, "west").await?;
    let result = json!({"request": "gpu", "driver": "gpu.example.com", "pool": "node", "device": "gpu-0"});
    west.patch(
        "resourceclaim/job",
        json!({"status": {"allocation": {"devices": {"results": [result]}}}}),
    )
    .await?;
    until_first(&with_claim, "east").await?;

    let patch = json!([{"op": "add", "path": "/rayClusterDeletionDelaySeconds", "value": 7}]);
    let overrides = json!([{"memberSelector": {"matchLabels": {"cloud": "a"}}, "patch": patch}]);
    with_claim.with("overrides", overrides).apply(fleet).await?;
    east.until_object("rayservice/word-count", "exists", |_| true).await?;
    let error = fleet.rayfleet(&["label", "member", "east", "cloud=a"]).await;
    assert!(error.is_err_and(|it| it.to_string().contains("other overrides")));
    fleet
        .rayfleet(&["label", "member", "east", "cloud=b", "rayfleet.dev/cost-"])
        .await?;
    fleet.control_plane.kill().await?;
    fleet.control_plane.start().await?;
    let labels = fleet.json(&["get", "members", "east"]).await?["labels"].take();
    assert_eq!(labels, json!({"cloud": "b", "topology.kubernetes.io/region": "east"}));
    Ok(())
}

pub async fn orders_survive_a_restart_and_orphans_keep_running(fleet: &mut Fleet) -> Result<()> {
    with_two_members(fleet).await?;
    let example = Example::read()?.without_standby();
    fleet.rayfleet(&["cordon", "east"]).await?;
    fleet.rayfleet(&["freeze"]).await?;
    example.apply(fleet).await?;
    fleet.control_plane.kill().await?;
    fleet.control_plane.start().await?;
    fleet.until_condition(NAME, "Placed", "False Frozen", "").await?;
    assert!(
        fleet
            .rayfleet(&["delete", "service", NAME])
            .await
            .is_err_and(|it| it.to_string().contains("frozen"))
    );
    fleet.rayfleet(&["unfreeze"]).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    west.until_count("pods", 2).await?;
    let events = fleet.json(&["events"]).await?;
    let reasons: Vec<_> = events["events"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| text(&it["reason"]))
        .collect();
    assert!(
        reasons.ends_with(&["Joined", "MemberCordoned", "Frozen", "Applied", "Unfrozen", "Placed"]),
        "{reasons:?}"
    );

    fleet.rayfleet(&["rollout", "pause", NAME]).await?;
    example
        .clone()
        .with("rayService.rayClusterDeletionDelaySeconds", json!(7))
        .apply(fleet)
        .await?;
    assert!(fleet.rayfleet(&["rollout", "status", NAME]).await?.contains("Paused"));
    fleet.rayfleet(&["rollout", "resume", NAME]).await?;
    let delay = |it: &Value| it["spec"]["rayClusterDeletionDelaySeconds"].as_u64();
    west.until_object("rayservice/word-count", "has the edit", |it| delay(it) == Some(7))
        .await?;
    fleet.rayfleet(&["rollout", "undo", NAME]).await?;
    west.until_object("rayservice/word-count", "is as before", |it| delay(it).is_none())
        .await?;
    assert_eq!(
        fleet.json(&["rollout", "history", NAME]).await?["revisions"][2]["members"],
        json!(["west"])
    );

    let refusal = fleet.rayfleet(&["rollout", "retry", NAME]).await;
    assert!(refusal.is_err_and(|it| it.to_string().contains("has not failed")));

    let first = west.until_count("rayclusters", 1).await?;
    fleet.rayfleet(&["rollout", "restart", NAME]).await?;
    until("another RayCluster has replaced the first", 60, async || {
        let clusters = west.list("rayclusters").await?;
        ensure!(
            clusters.len() == 1 && name(&clusters[0]) != name(&first[0]),
            "it has not"
        );
        Ok(())
    })
    .await?;

    // A light member collects no garbage, so the first one's pods stay.
    let pods = west.until_count("pods", 4).await?;
    assert!(west.get("rayservice/word-count").await?["metadata"]["labels"]["rayfleet.dev/fleet"].is_string());
    fleet
        .rayfleet(&["delete", "service", NAME, "--orphan", "--wait", "--timeout=1m"])
        .await?;
    assert!(west.get("rayservice/word-count").await?["metadata"]["labels"]["rayfleet.dev/fleet"].is_null());
    assert_eq!(west.list("pods").await?, pods);

    fleet.rayfleet(&["uncordon", "east"]).await?;
    example.apply(fleet).await?;
    let pods = east.until_count("pods", 2).await?;
    fleet.rayfleet(&["delete", "member", "east"]).await?;
    fleet
        .rayfleet(&["delete", "service", NAME, "--wait", "--timeout=1m"])
        .await?;
    // A light member collects no garbage, so its pods alone would not show a deleted RayService.
    holds_for("the removed member's copy and the orphan stay", 3, async || {
        for member in [east, west] {
            let service = member.get("rayservice/word-count").await?;
            ensure!(
                service["metadata"]["deletionTimestamp"].is_null(),
                "it is being deleted in {}",
                member.name
            );
        }
        ensure!(east.list("pods").await? == pods, "the pods in east have changed");
        Ok(())
    })
    .await
}

/// There are enough services to keep the control plane busy, so that an agent's later reports arrive before it has
/// acted on the confirmation of an orphan.
pub async fn many_services_are_orphaned_at_once_and_none_stays_exposed(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let (east, example) = (&fleet.members["east"], Example::read()?.without_standby());
    let names: Vec<_> = (0..30).map(|index| format!("service-{index}")).collect();
    fleet
        .apply_with(
            &names
                .iter()
                .map(|name| example.clone().named(name).as_object())
                .collect::<Vec<_>>(),
            &[],
        )
        .await?;
    let exposed = async || {
        anyhow::Ok(
            east.list("services")
                .await?
                .iter()
                .filter(|it| {
                    it["metadata"]["name"]
                        .as_str()
                        .is_some_and(|name| name.ends_with("-fleet-svc"))
                })
                .count(),
        )
    };
    until("all are exposed", 60, async || {
        (exposed().await? == names.len()).then_some(()).context("some are not")
    })
    .await?;

    fleet
        .cli()
        .args(["delete", "service", "--orphan", "--wait", "--timeout=1m"])
        .args(&names)
        .run()
        .await?;
    assert_eq!(
        (east.list("rayservices").await?.len(), exposed().await?),
        (names.len(), 0)
    );
    Ok(())
}
