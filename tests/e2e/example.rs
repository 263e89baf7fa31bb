//! The example application, and what the tests ask about it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
pub use rayfleet_lab::example::{Example, HEAD, HOST, NAME, SOME};
use rayfleet_lab::{Answer, Load, Member, ask};
use serde_json::Value;

/// Prints the figures, and fails if a request did.
pub async fn finish(load: Load) -> Result<rayfleet_lab::LoadReport> {
    let report = load.stop().await?;
    print!("[{report}] ");
    report.ensure_none_failed().map(|()| report)
}

/// Changes if any Ray pod is replaced, or has a container restarted.
pub async fn ray_pods(member: &Member) -> Result<Vec<String>> {
    let describe =
        |pod: &Value| format!("{} {}", pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]);
    Ok(member.list("pods").await?.iter().map(describe).collect())
}

/// Of one of the example's Services, by the end of its name.
pub async fn node_port(member: &Member, service: &str, port: &str) -> Result<SocketAddr> {
    let service = member.get(&format!("service/{NAME}-{service}")).await?;
    let port = service["spec"]["ports"].as_array().into_iter().flatten().find(|it| it["name"] == port);
    Ok((member.address, port.and_then(|port| port["nodePort"].as_u64()).context("no node port")?.try_into()?).into())
}

/// Past the gateway.
pub async fn ask_directly(member: &Member) -> Result<Answer> {
    ask(node_port(member, "fleet-svc", "serve").await?, HOST, 0, Duration::ZERO).await
}
