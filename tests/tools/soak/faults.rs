//! What can happen to the fleet, and how each is undone.

use anyhow::Result;
use rayfleet_lab::{
    Fleet,
    example::{Example, HEAD, text},
};
use serde_json::json;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(&'static str),
    CutOff(&'static str),
    KillHead(&'static str),
    CutManagementLink(&'static str),
    KillAgent(&'static str),
    KillControlPlane,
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
            .with_heads_starting_in_turn()
            .with("failover.failbackAfter", json!("5s"))
            .with("failover.appAfter", json!("1m"))
            .with("traffic.drain", json!("30s"))
            .with("rayService.rayClusterDeletionDelaySeconds", json!(25)))
    }
}

impl Fault {
    pub async fn begin(self, fleet: &mut Fleet, revision: &mut Revision) -> Result<()> {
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
            Self::CutManagementLink(name) => {
                return fleet.members[name]
                    .cut_management_link(fleet.control_plane.address)
                    .await;
            }
            Self::KillAgent(name) => return fleet.members[name].crash_agent().await,
            Self::KillControlPlane => return fleet.control_plane.kill().await,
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
            Self::Kill(name) | Self::CutOff(name) | Self::CutManagementLink(name) => {
                fleet.member(name)?.recover().await
            }
            Self::KillControlPlane => fleet.start_control_planes().await,
            _ => Ok(()),
        }
    }
}
