//! Gateway replicas as the control plane knows them, and what a stolen or a stuck one can do.

use std::fs;

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Member, Run, Server, until};
use rayfleet_startup::join::{self, Identity};
use serde_json::{Value, json};

use crate::support::{
    example::{Example, HOST, NAME},
    failure,
};

async fn until_replicas(fleet: &Fleet, expected: &[&str]) -> Result<()> {
    until(&format!("the replicas are {expected:?}"), 30, async || {
        let list = fleet.json(&["get", "gateways"]).await?;
        let items = list["items"].as_array().context("no items")?.iter();
        let found: Vec<_> = items
            .map(|it| format!("{} {}", it["replica"], it["state"]).replace('"', ""))
            .collect();
        ensure!(found == expected, "{found:?}");
        Ok(())
    })
    .await
}

pub async fn a_drain_names_the_replica_that_it_waits_for_until_that_leaves_or_is_revoked(
    fleet: &mut Fleet,
) -> Result<()> {
    let east = Member::start_light(&fleet.lab, "east").await?;
    fleet.join(vec![east]).await?;
    let mut second = Server::new(&fleet.lab, "stuck-replica", "gateway", 8301)?;
    second.join_token.clone_from(&fleet.gateway.join_token);
    second.flags.push("--replica-name=second".into());
    second.start().await?;
    until_replicas(fleet, &[" Ready", "second Ready"]).await?;
    second.stop().await?;
    until_replicas(fleet, &[" Ready"]).await?;

    second.start().await?;
    Example::read()?.apply(fleet).await?;
    fleet
        .until_status(NAME, "it is placed", |status| !status.copies.is_empty())
        .await?;
    until_replicas(fleet, &[" Ready", "second Ready"]).await?;
    second.kill().await?;
    until_replicas(fleet, &[" Ready", "second Silent"]).await?;
    fleet.rayfleet(&["delete", "service", NAME]).await?;
    fleet
        .until_condition(NAME, "Progressing", "True Draining", "behind: edge/second (")
        .await?;
    let id = fleet.json(&["get", "gateways"]).await?["items"][1]["id"].take();
    fleet.rayfleet(&["revoke", id.as_str().context("no id")?]).await?;
    fleet
        .until_condition(NAME, "Progressing", "True Removing", "")
        .await
        .map(drop)
}

pub async fn an_edited_route_table_freezes_nothing_and_is_replaced(fleet: &mut Fleet) -> Result<()> {
    Example::read()?.apply(fleet).await?;
    fleet.until_gateway_has_saved(HOST).await?;
    fleet.gateway.kill().await?;
    let path = fleet.gateway.data_dir.join("routes.json");
    let mut edited: Value = serde_json::from_str(fs::read_to_string(&path)?.lines().last().context("it is empty")?)?;
    edited["table"]["fence"]["generation"] = json!("999999");
    fs::write(&path, format!("{edited}\n"))?;
    fleet.gateway.start().await?;
    fleet.gateway.until_logged("nothing proves").await?;
    Example::read()?.named("next").apply(fleet).await?;
    fleet.until_gateway_has_saved("next.default").await?;
    assert_eq!(fleet.json(&["status"]).await?["frozen"], false);
    Ok(())
}

/// The service has no copy, so its route gives 503 where an unknown host gets 404.
pub async fn an_unreadable_certificate_leaves_the_saved_routes_in_use(fleet: &mut Fleet) -> Result<()> {
    Example::read()?.with("traffic.hold", json!("0s")).apply(fleet).await?;
    fleet.until_gateway_has_saved(HOST).await?;
    fleet.gateway.kill().await?;
    let path = fleet.gateway.data_dir.join("identity.json");
    let mut saved: Value = serde_json::from_slice(&fs::read(&path)?)?;
    saved["joined"]["credentials"]["certificate"] = json!("");
    fs::write(&path, saved.to_string())?;
    fleet.gateway.start().await?;
    fleet.gateway.until_logged("cannot use the certificate").await?;
    assert_eq!(status_with_key(fleet, "none").await?, "503");
    Ok(())
}

async fn status_with_key(fleet: &Fleet, key: &str) -> Result<String> {
    let mut curl = fleet.lab.command("curl");
    curl.args([
        "--silent",
        "--output",
        "/dev/null",
        "--write-out",
        "%{http_code}",
        "--header",
        "@-",
    ]);
    let headers = format!("Host: {HOST}\nAuthorization: Bearer {}\n", key.trim());
    curl.arg(fleet.gateway.address.to_string())
        .run_with_input(&headers)
        .await
}

/// The service has no copy, so a request that is let in gets 503.
pub async fn client_keys_hold_without_the_control_plane_and_can_be_revoked(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?
        .with("traffic.access", json!("Key"))
        .with("traffic.hold", json!("0s"));
    example.apply(fleet).await?;
    let services = format!("--services=default/{NAME}");
    let key = fleet.rayfleet(&["token", "create", "--client=app", &services]).await?;
    let until_status = async |fleet: &Fleet, expected: &str| {
        until(&format!("the key gets {expected}"), 30, async || {
            let status = status_with_key(fleet, &key).await?;
            ensure!(status == expected, "it gets {status}");
            Ok(())
        })
        .await
    };
    until_status(fleet, "503").await?;
    until("the key's hash is saved", 30, async || {
        let saved = fs::read_to_string(fleet.gateway.data_dir.join("routes.json"))?;
        ensure!(saved.contains("\"app\"") && !saved.contains(key.trim()), "{saved}");
        Ok(())
    })
    .await?;

    fleet.control_plane.kill().await?;
    fleet.gateway.kill().await?;
    fleet.gateway.start().await?;
    assert_eq!(status_with_key(fleet, &key).await?, "503");
    assert_eq!(status_with_key(fleet, "guess").await?, "401");
    fleet.start_control_planes().await?;
    fleet.rayfleet(&["revoke", "client/app"]).await?;
    until_status(fleet, "401").await
}

fn saved_identity(gateway: &Server) -> Result<Identity> {
    join::decode(&fs::read(gateway.data_dir.join("identity.json"))?).context("it has not joined")
}

async fn until_key_has_changed(gateway: &Server) -> Result<()> {
    let before = saved_identity(gateway)?.credentials.key;
    until("the key has changed", 30, async || {
        ensure!(saved_identity(gateway)?.credentials.key != before);
        Ok(())
    })
    .await
}

pub async fn a_renewal_changes_the_key_and_an_older_backup_still_lets_the_gateway_in(fleet: &mut Fleet) -> Result<()> {
    fleet.control_plane.kill().await?;
    fleet.control_plane.flags.push("--certificate-lifetime=6s".into());
    fleet.start_control_planes().await?;
    fleet.gateway.stop().await?;
    fs::remove_dir_all(&fleet.gateway.data_dir)?;
    fleet.gateway.start().await?;
    let stolen = saved_identity(&fleet.gateway)?.credentials;
    let backup = fleet.backup("early.json").await?;
    until_key_has_changed(&fleet.gateway).await?;
    until_key_has_changed(&fleet.gateway).await?;
    assert!(failure(stolen.renewed().await).contains("not trusted"));

    fleet.control_plane.kill().await?;
    fleet.restore(&backup).await?;
    fleet.start_control_planes().await?;
    until_replicas(fleet, &[" Ready"]).await?;
    until_key_has_changed(&fleet.gateway).await
}
