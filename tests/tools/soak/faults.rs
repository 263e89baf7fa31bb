//! What can happen to the fleet, and how each is undone.

use std::time::Duration;

use anyhow::Result;
use rayfleet_lab::{
    Fleet, Gateways, Member, Run,
    example::{Example, HEAD, text},
};
use serde_json::json;

use crate::log;

const WORKERS: &str = "--selector=ray.io/node-type=worker";

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(&'static str),
    CutOff(&'static str),
    KillHead(&'static str),
    KillReplica(&'static str),
    DeleteWorkerByForce(&'static str),
    EvictWorker(&'static str),
    /// The member's replicas raise at every request.
    Raise(&'static str),
    Hang(&'static str),
    /// A round trip of 250 ms, with 1% of the packets lost.
    LossyLink(&'static str),
    CutManagementLink(&'static str),
    KillAgent(&'static str),
    KillControlPlane,
    RestartGateways,
    /// A revision that needs a new RayCluster.
    NewCode,
    /// A revision that is applied in place.
    NewSetting,
    BrokenCode,
    MissingImage,
}

/// The last good revision.
#[derive(Default)]
pub struct Revision {
    code: u32,
    setting: u32,
}

impl Revision {
    /// Timers are shortened, so that failbacks, drains and rollbacks happen between the faults.
    pub fn example(&self) -> Result<Example> {
        let example = Example::read()?.with_code_edit("import socket", &format!("import socket  # {}", self.code));
        let config = text(&example.service["spec"]["rayService"]["serveConfigV2"]);
        let config = config.replace("requests: 200", &format!("requests: {}", 200 + self.setting));
        Ok((example.with("rayService.serveConfigV2", config.into()))
            .with_faults()
            .with_heads_starting_in_turn()
            .with("failover.failbackAfter", json!("5s"))
            .with("failover.appAfter", json!("1m"))
            .with("traffic.drain", json!("30s"))
            .with("rayService.rayClusterDeletionDelaySeconds", json!(25)))
    }
}

impl Fault {
    /// It starts the control plane or a gateway anew, which would hide a leak there.
    pub fn is_restart(self) -> bool {
        matches!(self, Self::KillControlPlane | Self::RestartGateways)
    }

    /// It goes on until `end`. The fleet repairs the others by itself.
    pub fn lasts(self) -> bool {
        matches!(
            self,
            Self::Kill(_)
                | Self::CutOff(_)
                | Self::Raise(_)
                | Self::Hang(_)
                | Self::LossyLink(_)
                | Self::CutManagementLink(_)
                | Self::KillControlPlane
        )
    }

    pub async fn begin(self, fleet: &mut Fleet, gateways: &mut Gateways, revision: &mut Revision) -> Result<()> {
        let example = match self {
            Self::Kill(name) => return fleet.member(name)?.kill().await,
            Self::CutOff(name) => return fleet.members[name].cut_off().await,
            Self::KillHead(name) => {
                let delete = [
                    "delete",
                    "pods",
                    "--selector=ray.io/node-type=head",
                    "--grace-period=1",
                    "--wait=false",
                ];
                return fleet.members[name].kubectl(&delete).await.map(drop);
            }
            Self::KillReplica(name) => {
                return run_in_workers(&fleet.members[name], "pkill -9 -f ^ray::ServeReplica").await;
            }
            Self::DeleteWorkerByForce(name) => {
                let delete = ["delete", "pods", WORKERS, "--force", "--grace-period=0"];
                return fleet.members[name].kubectl(&delete).await.map(drop);
            }
            Self::EvictWorker(name) => return evict_workers(&fleet.members[name]).await,
            Self::Raise(name) => return run_in_workers(&fleet.members[name], "touch /tmp/raise").await,
            Self::Hang(name) => return run_in_workers(&fleet.members[name], "touch /tmp/hang").await,
            Self::LossyLink(name) => {
                return fleet
                    .member(name)?
                    .move_far_away(Duration::from_millis(250), 0.01)
                    .await;
            }
            Self::CutManagementLink(name) => {
                return fleet.members[name]
                    .cut_management_link(fleet.control_plane.address)
                    .await;
            }
            Self::KillAgent(name) => return fleet.members[name].crash_agent().await,
            Self::KillControlPlane => return fleet.control_plane.kill().await,
            Self::RestartGateways => return gateways.restart_in_turn(fleet).await,
            Self::NewCode => {
                revision.code += 1;
                revision.example()?
            }
            Self::NewSetting => {
                revision.setting += 1;
                revision.example()?
            }
            Self::BrokenCode => revision
                .example()?
                .with_code_edit("import asyncio", "import no_such_module"),
            Self::MissingImage => revision
                .example()?
                .with(&format!("{HEAD}.image"), json!("missing.invalid/ray")),
        };
        example.apply(fleet).await.map(drop)
    }

    pub async fn end(self, fleet: &mut Fleet) -> Result<()> {
        match self {
            Self::Kill(name) | Self::CutOff(name) | Self::LossyLink(name) | Self::CutManagementLink(name) => {
                fleet.member(name)?.recover().await
            }
            Self::Raise(name) | Self::Hang(name) => {
                run_in_workers(&fleet.members[name], "rm -f /tmp/raise /tmp/hang").await
            }
            Self::KillControlPlane => fleet.start_control_planes().await,
            _ => Ok(()),
        }
    }
}

/// The names of the workers that run. A member with no copy has none.
async fn workers(member: &Member) -> Result<Vec<String>> {
    let names = "--output=jsonpath={.items[*].metadata.name}";
    let list = ["get", "pods", WORKERS, "--field-selector=status.phase=Running", names];
    Ok(member
        .kubectl(&list)
        .await?
        .split_whitespace()
        .map(str::to_owned)
        .collect())
}

/// A worker may end meanwhile, or have no replica yet. The log then says that the fault missed it.
async fn run_in_workers(member: &Member, command: &str) -> Result<()> {
    for pod in workers(member).await? {
        let exec = ["exec", &pod, "--container=ray", "--", "bash", "-c", command];
        if member.kubectl(&exec).await.is_err() {
            log(format_args!("    it missed {pod}"));
        }
    }
    Ok(())
}

/// As a drain does, so a disruption budget may refuse it.
async fn evict_workers(member: &Member) -> Result<()> {
    for pod in workers(member).await? {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let post = format!("kubectl create --raw /api/v1/namespaces/default/pods/{pod}/eviction -f - <<<'{eviction}'");
        if let Err(error) = member.command("bash").args(["-c", &post]).run().await {
            log(format_args!("    it missed {pod}: {error}"));
        }
    }
    Ok(())
}
