//! What one caller, or one stuck pipe, can do to everyone else.

use std::{fs, os::unix::fs::symlink, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use rayfleet_lab::{Fleet, Run, example::field, get, until};
use rayfleet_resources::{fleet::MAX_SPEC_DEPTH, yaml};
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::support::example::{Example, NAME};

/// Linux's default.
const PIPE_BYTES: usize = 64 << 10;

async fn refusal(fleet: &Fleet, example: Example) -> Result<String> {
    Ok(example.apply(fleet).await.err().context("it was accepted")?.to_string())
}

fn nested_to(depth: usize) -> Result<Example> {
    const PATH: &str = "rayService.rayClusterConfig.headGroupSpec.template.spec.future";
    let nested = (PATH.split('.').count()..depth).fold(json!(1), |inner, _| json!({"a": inner}));
    let example = Example::read()?.with(PATH, nested);
    assert_eq!(yaml::depth(&example.service["spec"]), depth);
    Ok(example)
}

pub async fn quotas_and_tied_hosts_hold_and_what_is_accepted_can_be_listed(fleet: &mut Fleet) -> Result<()> {
    let file = fleet.path("tenants.yaml");
    fs::write(
        &file,
        "{quota: {services: 1}, namespaces: {ml: {hosts: ['*.ml.example.com']}}}",
    )?;
    fleet.control_plane.flags.push(format!("--tenants={}", file.display()));
    fleet.control_plane.stop().await?;
    fleet.start_control_planes().await?;

    let too_deep = refusal(fleet, nested_to(MAX_SPEC_DEPTH + 1)?).await?;
    assert!(too_deep.contains("spec: is nested more than"), "{too_deep}");
    nested_to(MAX_SPEC_DEPTH)?.apply(fleet).await?;
    let mut listed = fleet.json(&["get", "services"]).await?;
    assert_eq!(yaml::depth(field(&mut listed, "items.0.spec")), MAX_SPEC_DEPTH);

    let tied = Example::read()?.with("traffic.hosts", json!(["chat.ml.example.com"]));
    let tied = refusal(fleet, tied).await?;
    assert!(tied.contains("is tied to another namespace"), "{tied}");
    let second = refusal(fleet, Example::read()?.named("second")).await?;
    assert!(second.contains("2 services, and its quota is 1"), "{second}");

    let delete = ["delete", "service", NAME];
    let as_nobody = fleet.cli().env("RAYFLEET_TOKEN", "").args(delete).run().await;
    let cause = as_nobody
        .err()
        .context("an empty token acted as the admin")?
        .to_string();
    assert!(cause.contains("the token is empty"), "{cause}");
    Ok(())
}

pub async fn a_log_that_nobody_reads_stops_nothing(fleet: &mut Fleet) -> Result<()> {
    fleet.control_plane.stop().await?;
    let listen = format!("--listen={}", fleet.control_plane.address);
    let mut command = fleet.control_plane.command(&[&listen]);
    let mut server = command.stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    until("it answers", 60, async || fleet.rayfleet(&["status"]).await).await?;

    let example = Example::read()?;
    let services = (0..600).map(|number| example.clone().named(&format!("s{number}")).service);
    let services: Vec<Value> = services.collect();
    timeout(Duration::from_secs(120), fleet.apply(&services)).await??;
    timeout(Duration::from_secs(120), example.apply(fleet)).await??;

    // This shows that the pipe was full, and that the rest was kept.
    let mut log = server.stderr.take().context("no pipe")?;
    timeout(Duration::from_secs(60), log.read_exact(&mut vec![0; PIPE_BYTES + 4096])).await??;
    Ok(())
}

pub async fn a_backup_goes_through_a_link_or_a_pipe(fleet: &mut Fleet) -> Result<()> {
    let is_backup = |text: &str| serde_json::from_str::<Value>(text).is_ok_and(|backup| backup["format"] == 1);
    for out in ["-", "/dev/stdout"] {
        assert!(is_backup(&fleet.rayfleet(&["backup", out]).await?), "{out}");
    }
    let (link, target) = (fleet.path("latest.json"), fleet.path("monday.json"));
    fs::write(&target, "older")?;
    symlink(&target, &link)?;
    fleet.cli().arg("backup").arg(&link).run().await?;
    assert!(link.is_symlink() && is_backup(&fs::read_to_string(target)?));
    Ok(())
}

pub async fn a_gateway_that_waits_to_join_can_be_stopped(fleet: &mut Fleet) -> Result<()> {
    let metrics = fleet.gateway.expose_metrics().await?;
    fleet.gateway.stop().await?;
    fleet.control_plane.stop().await?;
    fs::remove_dir_all(&fleet.gateway.data_dir)?;
    let mut command = fleet.gateway.command(&["--listen=127.0.0.1:0"]);
    let mut gateway = command.args(&fleet.gateway.flags).start(&fleet.gateway.log)?;
    until("it is up", 60, async || get(metrics, "/healthz").await).await?;

    let id = gateway.id().context("it has ended")?;
    fleet
        .lab
        .command("bash")
        .args(["-c", &format!("kill {id}")])
        .run()
        .await?;
    assert!(timeout(Duration::from_secs(60), gateway.wait()).await??.success());
    Ok(())
}
