//! The CLI, used as kubectl would be.

use std::fs;

use anyhow::Result;
use rayfleet_lab::{Fleet, Run, until_logged};
use serde_json::json;

use crate::support::{
    example::{Example, NAME},
    objects::with_light_member,
};

/// Runs the CLI with no config but its contexts. Returns the exit code, and all that was printed.
async fn run(fleet: &Fleet, line: &str) -> Result<(i32, String)> {
    let output = fleet
        .lab
        .command("rayfleet")
        .current_dir(fleet.path(""))
        .env("XDG_CONFIG_HOME", fleet.path(""))
        .args(line.split(' '))
        .output()
        .await?;
    Ok((
        output.status.code().unwrap_or(-1),
        String::from_utf8([output.stdout, output.stderr].concat())?,
    ))
}

async fn expect(fleet: &Fleet, code: i32, line: &str, part: &str) -> Result<String> {
    let (found, printed) = run(fleet, line).await?;
    assert!(
        found == code && printed.contains(part) && !printed.contains('\x1b'),
        "{line}: exit code {found}: {printed}"
    );
    Ok(printed)
}

pub async fn it_has_kubectls_habits(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    expect(fleet, 1, "get services", "no config").await?;
    expect(
        fleet,
        0,
        "context set lab --config control-plane/admin.yaml -n ml",
        "lab is set",
    )
    .await?;
    expect(
        fleet,
        0,
        &format!(
            "context set guest --token {}",
            fleet.api_token("guest", "viewer", "web").await?
        ),
        "",
    )
    .await?;
    assert!(!expect(fleet, 0, "context list", "guest").await?.contains("rayfleet1"));
    expect(fleet, 4, "--context guest get services -n ml", "no viewer").await?;

    let (mut example, log) = (
        Example::read()?,
        fleet.control_plane.log.with_file_name("get-watch.log"),
    );
    example.service["metadata"]["labels"] = json!({"tier": "gpu"});
    fs::create_dir_all(fleet.path("app/code"))?;
    fs::write(fleet.path("app/service.json"), example.service.to_string())?;
    fs::write(fleet.path("app/code/map.yml"), example.code.to_string())?;
    fs::write(fleet.path("app/README.md"), "not: [a manifest")?;
    let _watch = fleet.cli().args(["get", "services", "-A", "--watch"]).start(&log)?;
    expect(fleet, 1, "diff -R -f app", "+++ applied/ml/word-count").await?;
    expect(fleet, 0, "apply -R -f app", "ml/word-count created").await?;
    expect(fleet, 0, "diff -R -f app", "").await?;
    expect(fleet, 2, "diff -f app/README.md", "README.md").await?;
    until_logged(&log, NAME).await?;

    for format in ["yaml", "json"] {
        for what in ["services", "service word-count"] {
            fs::write(
                fleet.path("export"),
                expect(fleet, 0, &format!("get {what} -o {format}"), "import asyncio").await?,
            )?;
            expect(fleet, 0, "apply -f export", "ml/word-count unchanged").await?;
        }
    }
    fs::write(
        fleet.path("app/service.json"),
        example.with("traffic.hold", json!("1m")).service.to_string(),
    )?;
    expect(fleet, 1, "diff -R -f app", "-    hold: 30s\n+    hold: 1m\n").await?;
    expect(fleet, 0, "get svc -l tier=gpu -o wide", "tier=gpu").await?;
    expect(fleet, 0, "get svc -l tier!=gpu", "No service matches").await?;
    expect(fleet, 0, "get members -l topology.kubernetes.io/region=east", "Ready").await?;
    expect(fleet, 0, "wait word-count --for condition=Placed=False", "of 2 copies").await?;
    expect(
        fleet,
        6,
        "wait ml/word-count --timeout 1s",
        "timed out waiting for ml/word-count",
    )
    .await?;
    expect(fleet, 3, "wait other", "there is no service ml/other").await?;
    expect(fleet, 0, "describe service word-count", "word-count.ml").await?;
    expect(fleet, 0, "describe member east", "Joined").await?;
    expect(fleet, 0, "status", "1 Ready").await?;
    expect(fleet, 0, "completion bash", "--all-namespaces").await?;
    expect(fleet, 1, "delete --orphan service word-count", "put the flags after").await?;
    // `script` gives it a terminal.
    let mut on_a_terminal = fleet.lab.command("script");
    on_a_terminal.env("RAYFLEET_CONFIG", fleet.admin_config()).args([
        "--quiet",
        "--command=rayfleet get members",
        "/dev/null",
    ]);
    assert!(on_a_terminal.run().await?.contains("\x1b[32mReady\x1b[0m"));

    fleet.control_plane.kill().await?;
    expect(fleet, 5, "get members", "cannot reach").await?;
    fleet.start_control_planes().await?;
    expect(
        fleet,
        0,
        "delete -f app --orphan --wait --timeout 1m",
        "ml/word-count is gone",
    )
    .await?;
    until_logged(&log, "Gone").await?;
    expect(fleet, 3, "delete service word-count", "there is no service").await?;
    expect(fleet, 0, "delete service word-count --ignore-not-found", "")
        .await
        .map(drop)
}
