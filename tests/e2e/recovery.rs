//! Agents and gateways meet a control plane that is empty, restored, set back or damaged.

use std::fs;

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Run, holds_for, until};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    PAST_GRACE_SECONDS,
    example::{Example, MIN_ANSWERS, NAME, ray_pods, stop_load},
    failure,
    objects::{Objects, items, text, with_light_member},
};

/// Waits until the differences are exactly these, each as `SERVICE MEMBER REASON`.
async fn until_differences(fleet: &Fleet, expected: &[&str]) -> Result<()> {
    until(&format!("the differences are {expected:?}"), 60, async || {
        let answer = fleet.json(&["differences"]).await?;
        let describe = |it: &Value| {
            [&it["service"]["name"], &it["member"], &it["reason"]]
                .map(text)
                .join(" ")
        };
        let found: Vec<_> = items(&answer["differences"])?.iter().map(describe).collect();
        ensure!(found == expected, "{found:?}");
        Ok(())
    })
    .await
}

/// The ids and generations of east's RayServices, which change if one comes, goes or gets another spec.
async fn copies(fleet: &Fleet) -> Result<Vec<Value>> {
    let all = fleet.members["east"].list("rayservices").await?;
    ensure!(!all.is_empty(), "east has no RayService");
    Ok(all
        .iter()
        .map(|it| {
            json!([
                it["metadata"]["uid"],
                it["metadata"]["generation"],
                it["metadata"]["deletionTimestamp"]
            ])
        })
        .collect())
}

async fn nothing_changes(fleet: &Fleet, before: &[Value]) -> Result<()> {
    holds_for("no copy is changed or deleted", PAST_GRACE_SECONDS, async || {
        let now = copies(fleet).await?;
        ensure!(now == before, "{now:?}");
        Ok(())
    })
    .await
}

pub async fn a_control_plane_that_is_empty_set_back_or_restored_deletes_nothing(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let example = Example::read()?;
    example.apply(fleet).await?;
    // A backup without the copy's address would make its route an inherited one too.
    fleet.until_gateway_has_backend(NAME).await?;
    let (backup, own) = (fleet.backup("old.json").await?, fleet.control_plane.data_dir.clone());
    fleet.control_plane.kill().await?;
    fs::copy(own.join("store.redb"), fleet.path("old.redb"))?;
    fleet.start_control_planes().await?;

    let edited = example
        .clone()
        .with("rayService.rayClusterDeletionDelaySeconds", json!(7));
    edited.apply(fleet).await?;
    example.named("later").apply(fleet).await?;
    fleet.members["east"]
        .until_object("rayservice/word-count", "has the edit", |it| {
            it["metadata"]["generation"] == 2
        })
        .await?;
    fleet.members["east"].until_count("rayservices", 2).await?;
    fleet.until_gateway_has_backend("later").await?;
    let before = copies(fleet).await?;

    fleet.control_plane.kill().await?;
    fleet.control_plane.data_dir = fleet.path("empty");
    fleet.start_control_planes().await?;
    fleet.members["east"]
        .until_agent_logs("cannot authenticate the control plane")
        .await?;
    fleet
        .gateway
        .until_logged("cannot authenticate the control plane")
        .await?;
    assert!(fleet.refusals().await?.contains("another fleet's CA"));
    nothing_changes(fleet, &before).await?;
    fleet.until_gateway_has_backend("later").await?;

    let differences = ["later east UnknownCopy", "word-count east OtherRevision"];
    fleet.control_plane.kill().await?;
    fs::copy(fleet.path("old.redb"), own.join("store.redb"))?;
    fleet.control_plane.data_dir = own;
    fleet.gateway.kill().await?;
    fleet.start_control_planes().await?;
    fleet.members["east"].until_agent_logs("store is older").await?;
    // The store's counter overtakes the agent's.
    for _ in 0..30 {
        fleet.rayfleet(&["uncordon", "east"]).await?;
    }
    nothing_changes(fleet, &before).await?;
    assert!(fleet.rayfleet(&["events"]).await?.contains("MemberAhead"));

    // With no gateway to say that it was set back, a backup of it is restored.
    let (set_back, own) = (
        fleet.backup("set-back.json").await?,
        fleet.control_plane.data_dir.clone(),
    );
    fleet.control_plane.kill().await?;
    fleet.restore(&set_back).await?;
    fleet.start_control_planes().await?;
    until_differences(fleet, &differences).await?;
    nothing_changes(fleet, &before).await?;
    fleet.control_plane.data_dir = own;
    fleet.control_plane.kill().await?;
    fs::copy(fleet.path("old.redb"), fleet.control_plane.data_dir.join("store.redb"))?;
    fleet.gateway.start().await?;
    fleet.start_control_planes().await?;
    // The gateway has a route that can wake the copy which the store does not know.
    let differences = [differences[0], differences[1], "later east InheritedRoute"];
    until_differences(fleet, &differences).await?;
    assert!(fleet.rayfleet(&["events"]).await?.contains("StoreSetBack"));
    nothing_changes(fleet, &before).await?;

    fleet.control_plane.kill().await?;
    fleet.restore(&backup).await?;
    fleet.start_control_planes().await?;
    until_differences(fleet, &differences).await?;
    assert!(failure(fleet.rayfleet(&["delete", "service", NAME]).await).contains("frozen"));
    nothing_changes(fleet, &before).await?;
    edited.apply(fleet).await?;
    fleet.rayfleet(&["unfreeze"]).await?;
    until_differences(fleet, &[differences[0], differences[2]]).await?;
    assert_eq!(fleet.status(NAME).await?.revision, 3);
    nothing_changes(fleet, &before).await
}

pub async fn one_bad_record_affects_one_service_and_a_newer_store_is_refused(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let example = Example::read()?.with("traffic.hosts", json!(["words.example.com"]));
    example.apply(fleet).await?;
    Example::read()?.named("other").apply(fleet).await?;
    fleet.members["east"].until_count("rayservices", 2).await?;
    fleet.until_gateway_has_saved("other.default").await?;
    let before = copies(fleet).await?;
    fleet.control_plane.kill().await?;
    fleet
        .etcd()?
        .ctl(&["put", "/rayfleet/records/plans/default/word-count", "{\"copies\": 1}"])
        .await?;
    fleet.start_control_planes().await?;
    fleet
        .until_condition(NAME, "Placed", "False RecordDamaged", "plans/default/word-count")
        .await?;
    Example::read()?
        .named("other")
        .with("traffic.hosts", json!(["more.example.com"]))
        .apply(fleet)
        .await?;
    fleet.until_gateway_has_saved("more.example.com").await?;
    fleet.until_gateway_has_saved("words.example.com").await?;
    until_differences(fleet, &["word-count east UnknownCopy"]).await?;
    example.apply(fleet).await?;
    until_differences(fleet, &[]).await?;
    nothing_changes(fleet, &before).await?;

    fleet.control_plane.kill().await?;
    fleet
        .etcd()?
        .ctl(&["put", "/rayfleet/records/members/east", "[]"])
        .await?;
    fleet.start_control_planes().await?;
    fleet
        .until_condition("other", "Placed", "False RecordDamaged", "record of east")
        .await?;
    let token = fleet.rayfleet(&["token", "create", "--member=east"]).await?;
    let east = fleet.member("east")?;
    east.stop_agent().await?;
    east.kubectl(&["delete", "secret", "rayfleet-agent-identity"]).await?;
    east.start_agent(Some(token.trim())).await?;
    fleet.until_member_is("east", "Ready").await?;
    fleet
        .until_status("other", "its copy is reported", |it| {
            it.copy("east").is_some_and(|copy| !copy.conditions.is_empty())
        })
        .await?;
    nothing_changes(fleet, &before).await?;

    fleet.control_plane.kill().await?;
    fleet
        .etcd()?
        .ctl(&["put", "/rayfleet/records/members/east", "[]"])
        .await?;
    fleet.start_control_planes().await?;
    fleet.rayfleet(&["delete", "member", "east"]).await?;
    fleet
        .until_condition("other", "Placed", "False NotEnoughMembers", "")
        .await?;
    nothing_changes(fleet, &before).await?;

    fleet.control_plane.kill().await?;
    fleet
        .etcd()?
        .ctl(&["put", "/rayfleet/records/fleet", "{\"format\": 3}"])
        .await?;
    let records = fleet.etcd()?.ctl(&["get", "--prefix", "/rayfleet/re"]).await?;
    let listen = format!("--listen={}", fleet.control_plane.address);
    assert!(failure(fleet.control_plane.command(&[&listen]).run().await).contains("it has format 3"));
    assert_eq!(fleet.etcd()?.ctl(&["get", "--prefix", "/rayfleet/re"]).await?, records);
    Ok(())
}

pub async fn a_service_that_the_backup_lacks_stays_routed_and_is_taken_up_again(fleet: &mut Fleet) -> Result<()> {
    let (backup, example) = (fleet.backup("without.json").await?, Example::read()?.without_standby());
    let load = example.deploy_under_load(fleet).await?;
    let pods = ray_pods(&fleet.members["east"]).await?;
    fleet.control_plane.kill().await?;
    fleet.restore(&backup).await?;
    fleet.start_control_planes().await?;
    let differences = ["word-count east UnknownCopy", "word-count east InheritedRoute"];
    until_differences(fleet, &differences).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.rayfleet(&["unfreeze"]).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    until_differences(fleet, &differences).await?;

    // The copy that serves keeps its place, although another member is now preferred.
    example.with("placement.prefer", json!(["west"])).deploy(fleet).await?;
    fleet.until_copies(NAME, &["east active Serving 100%"]).await?;
    until_differences(fleet, &[]).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!(ray_pods(&fleet.members["east"]).await?, pods);
    stop_load(load).await.map(drop)
}
