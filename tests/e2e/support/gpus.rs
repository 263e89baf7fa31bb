//! GPUs that exist only as a number.

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Member, until};
use serde_json::{Value, json};

use super::example::{Example, WORKER_GROUPS};

pub const GPU: &str = "nvidia.com/gpu";

pub fn with_gpu_workers(example: Example) -> Example {
    let limits = format!("{WORKER_GROUPS}.0.template.spec.containers.0.resources.limits");
    example.with(&limits, json!({"memory": "3Gi", GPU: 1}))
}

/// Gives the member's node GPUs of that kind. Null takes the resource away.
pub async fn set_gpus(member: &Member, gpus: Value) -> Result<()> {
    let patch = json!({"status": {"capacity": {GPU: gpus}, "allocatable": {GPU: gpus}}}).to_string();
    let arguments = [
        "patch",
        "node",
        &member.name,
        "--subresource=status",
        "--type=merge",
        "--patch",
        &patch,
    ];
    member.kubectl(&arguments).await.map(drop)
}

pub async fn set_gpus_everywhere(fleet: &Fleet, gpus: Value) -> Result<()> {
    for member in fleet.members.values() {
        set_gpus(member, gpus.clone()).await?;
    }
    until("the fleet sees those GPUs", 60, async || {
        let seen = fleet.json(&["status"]).await?["freeGpus"].as_u64().unwrap_or(0);
        ensure!(seen == 3 * gpus.as_u64().unwrap_or(0), "it sees {seen}");
        Ok(())
    })
    .await
}
