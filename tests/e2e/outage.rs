//! Serving does not depend on the control plane.

use std::time::Duration;

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Load, ask, holds_for, until};
use tokio::time::Instant;

use crate::support::example::{Example, HOST, MIN_ANSWERS, NAME, ray_pods, stop_load};

/// Longer than the grace period and `memberAfter` together, after which a wrong decision would have shown.
const WATCH_SECONDS: u64 = 12;

/// The pods, and each RayService's generation, which any rewrite of its spec would raise.
async fn workloads(fleet: &Fleet) -> Result<Vec<Vec<String>>> {
    let mut all = Vec::new();
    for member in fleet.members.values() {
        let services = member.list("rayservices").await?;
        all.push(
            services
                .iter()
                .map(|service| service["metadata"]["generation"].to_string())
                .collect(),
        );
        if member.name == "north" {
            ensure!(services.is_empty(), "north has been given a copy");
        } else {
            all.push(ray_pods(member).await?);
        }
    }
    Ok(all)
}

async fn restart_control_plane(fleet: &mut Fleet, load: &Load, expected: &[&str]) -> Result<()> {
    fleet.control_plane.kill().await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.control_plane.start().await?;
    holds_for("no role changes, and no copy is added", WATCH_SECONDS, async || {
        let status = fleet.status(NAME).await?;
        let roles: Vec<_> = status.copies.iter().map(|copy| (&*copy.member, &*copy.role)).collect();
        ensure!(roles == [("east", "active"), ("west", "standby")], "{roles:?}");
        Ok(())
    })
    .await?;
    fleet.until_copies(NAME, expected).await.map(drop)
}

pub async fn a_control_plane_restart_disturbs_nothing_even_with_an_agent_cut_off(fleet: &mut Fleet) -> Result<()> {
    let load = Example::read()?.deploy_under_load(fleet).await?;
    let before = workloads(fleet).await?;
    let connected = ["east active Serving 100%", "west standby Serving 0%"];
    let cut_off = ["east active ManagementFault 100%", "west standby Serving 0%"];

    restart_control_plane(fleet, &load, &connected).await?;
    fleet.members["east"]
        .cut_management_link(fleet.control_plane.address)
        .await?;
    fleet.until_copies(NAME, &cut_off).await?;
    holds_for("cutting the management link moves nothing", WATCH_SECONDS, async || {
        let copies = Fleet::copies(&fleet.status(NAME).await?);
        ensure!(copies == cut_off, "{copies:?}");
        Ok(())
    })
    .await?;
    restart_control_plane(fleet, &load, &cut_off).await?;
    fleet.member("east")?.recover().await?;
    fleet.until_copies(NAME, &connected).await?;

    assert_eq!(workloads(fleet).await?, before);
    stop_load(load).await.map(drop)
}

pub async fn a_restarted_gateway_fails_over_with_the_control_plane_dead(fleet: &mut Fleet) -> Result<()> {
    Example::read()?.deploy(fleet).await?;
    fleet.until_gateway_has_saved("TIER_STANDBY").await?;
    until("east has the traffic", 30, async || {
        ensure!(
            ask(fleet.gateway.address, HOST, 0, Duration::ZERO).await?.member == "east",
            "west answers"
        );
        Ok(())
    })
    .await?;
    fleet.control_plane.kill().await?;
    fleet.gateway.kill().await?;
    fleet.gateway.start().await?;

    let load = Load::light(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}
