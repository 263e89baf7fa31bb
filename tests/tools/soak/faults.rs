//! What can happen to the fleet, and how each is undone.

use std::{ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rayfleet_lab::{
    Fleet, Gateways, Member, Run, ask,
    example::{HEAD, HOST, NAME},
    until,
};
use serde_json::json;
use tokio::time::timeout;

use crate::{log, revision::Revision};

const WORKERS: &str = "--selector=ray.io/node-type=worker";
/// More than one replica takes at once, with ids that the load does not reach.
const BURST: Range<u32> = 500_000..500_250;
const BURST_HANDLER: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(&'static str),
    CutOff(&'static str),
    /// The member gets a second node, its worker moves there, and that node dies.
    KillNode(&'static str),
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
    /// All three replicas.
    KillControlPlane,
    KillLeader,
    KillEtcdLeader,
    RestartGateways,
    /// A revision that needs a new RayCluster.
    NewCode,
    /// The same, as an incremental upgrade.
    NewCodeInSteps,
    /// A revision that is applied in place.
    NewSetting,
    BrokenCode,
    MissingImage,
    Drill,
    /// Requests spill over to the standby, and Ray adds replicas.
    Burst,
}

impl Fault {
    /// It starts the control plane or a gateway anew, which would hide a leak there.
    pub fn is_restart(self) -> bool {
        matches!(self, Self::KillControlPlane | Self::KillLeader | Self::RestartGateways)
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
                | Self::KillNode(_)
                | Self::KillControlPlane
                | Self::KillLeader
                | Self::KillEtcdLeader
        )
    }

    pub async fn begin(self, fleet: &mut Fleet, gateways: &mut Gateways, revision: &mut Revision) -> Result<()> {
        let example = match self {
            Self::Kill(name) => return fleet.member(name)?.kill().await,
            Self::CutOff(name) => return fleet.members[name].cut_off().await,
            Self::KillNode(name) => return kill_workers_node(fleet.member(name)?).await,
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
                let replicas: Vec<_> = fleet.control_planes().map(|replica| replica.address).collect();
                for replica in replicas {
                    fleet.members[name].cut_management_link(replica).await?;
                }
                return Ok(());
            }
            Self::KillAgent(name) => return fleet.members[name].crash_agent().await,
            Self::KillControlPlane => return try_join_all(fleet.control_planes().map(|it| it.kill())).await.map(drop),
            Self::KillLeader => return fleet.leader().await?.kill().await,
            Self::KillEtcdLeader => {
                let leader = fleet.etcd()?.leader().await?;
                return fleet.etcd()?.kill(leader).await;
            }
            Self::Drill => {
                if let Err(refusal) = fleet.rayfleet(&["drill", NAME, "--detach"]).await {
                    log(format_args!("    it was refused: {refusal}"));
                }
                return Ok(());
            }
            Self::Burst => {
                let requests = BURST.map(|id| ask(gateways.address, HOST, id, BURST_HANDLER));
                return try_join_all(requests).await.map(drop);
            }
            Self::RestartGateways => return gateways.restart_in_turn(fleet).await,
            Self::NewCode => {
                revision.code += 1;
                revision.example()?
            }
            Self::NewCodeInSteps => {
                revision.code += 1;
                revision.example()?.with("rollout.strategy", json!("Incremental"))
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
            Self::Kill(name)
            | Self::KillNode(name)
            | Self::CutOff(name)
            | Self::LossyLink(name)
            | Self::CutManagementLink(name) => fleet.member(name)?.recover().await,
            Self::Raise(name) | Self::Hang(name) => {
                run_in_workers(&fleet.members[name], "rm -f /tmp/raise /tmp/hang").await
            }
            Self::KillControlPlane | Self::KillLeader => fleet.start_control_planes().await,
            Self::KillEtcdLeader => fleet.etcd()?.revive().await,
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
        let exec = timeout(Duration::from_secs(30), member.exec(&pod, command));
        if !matches!(exec.await, Ok(Ok(_))) {
            log(format_args!("    it missed {pod}"));
        }
    }
    Ok(())
}

async fn kill_workers_node(member: &mut Member) -> Result<()> {
    let node = member.add_node().await?;
    member.kubectl(&["delete", "pods", WORKERS, "--wait=false"]).await?;
    let is_ready_there = async || {
        let on_node = format!("--field-selector=spec.nodeName={node}");
        let ready = "--output=jsonpath={.items[*].status.containerStatuses[*].ready}";
        let ready = member.kubectl(&["get", "pods", WORKERS, &on_node, ready]).await;
        ensure!(
            ready.context("listing its pods")?.contains("true"),
            "no worker is ready there"
        );
        Ok(())
    };
    if let Err(error) = until("a worker runs on the new node", 120, is_ready_there).await {
        log(format_args!("    it missed: {error:#}"));
    }
    member.kill_node(&node).await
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
