//! Placement and the operator's controls, against real API servers whose nodes are only objects.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Member, Run, holds_for, until};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, HEAD, NAME},
    objects::{Objects, text, with_light_member},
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
    until("it is in east, in a new namespace", 30, async || {
        east.kubectl(&["get", "rayservice", NAME, "--namespace=ml"]).await
    })
    .await
    .map(drop)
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

    let pods = west.until_count("pods", 2).await?;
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
