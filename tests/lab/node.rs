//! One machine of a member: its namespaces, its link to the hub, and the programs of `assets/node.sh`.

use std::{fs, net::Ipv4Addr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use tokio::process::Child;

use crate::{HUB, Lab, Run, lab::BRIDGE, node_config, repository, until};

pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    /// `None` if it runs no pods.
    pub pod_range: Option<String>,
    pub state: PathBuf,
    pub logs: PathBuf,
    lab: Arc<Lab>,
    number: u8,
    runs_api: bool,
    process: Option<Child>,
}

impl Node {
    /// A cluster's first node, which runs its API server.
    pub fn first(lab: &Arc<Lab>, name: &str, runs_pods: bool) -> Result<Self> {
        let node = Self::new(lab, name, runs_pods, true)?;
        node_config::write_api_files(&node.state, node.address)?;
        Ok(node)
    }

    /// Another node of the same cluster.
    pub fn sibling(&self, name: &str) -> Result<Self> {
        let node = Self::new(&self.lab, name, true, false)?;
        fs::copy(self.state.join("kubeconfig"), node.state.join("kubeconfig"))?;
        Ok(node)
    }

    fn new(lab: &Arc<Lab>, name: &str, runs_pods: bool, runs_api: bool) -> Result<Self> {
        let number = lab.take_number()?;
        let folder = format!("{number}-{name}");
        let node = Self {
            name: name.to_owned(),
            address: Ipv4Addr::from_bits(HUB.to_bits() & !0xff | u32::from(number)),
            pod_range: runs_pods.then(|| format!("10.201.{number}.0/24")),
            state: lab.state_folder(&folder)?,
            logs: lab.log_folder(&folder)?,
            lab: lab.clone(),
            number,
            runs_api,
            process: None,
        };
        if let Some(pod_range) = &node.pod_range {
            node_config::write_node_files(lab, &node.state, node.address, pod_range)?;
        }
        Ok(node)
    }

    /// Returns once it is plugged in. Its programs are still starting then.
    pub async fn boot(&mut self) -> Result<()> {
        let mut command = self.lab.server_command("unshare");
        command.args([
            "--net",
            "--mount",
            "--uts",
            "--pid",
            "--fork",
            "--mount-proc",
            "--kill-child",
            "bash",
        ]);
        command
            .arg(repository().join("tests/assets/node.sh"))
            .current_dir(&self.state);
        command.envs([
            ("NAME", self.name.clone()),
            ("ADDRESS", self.address.to_string()),
            ("HUB", HUB.to_string()),
            ("RUNS_API", self.runs_api.to_string()),
        ]);
        command.env("LOGS", &self.logs).env("IMAGE", self.lab.image_archive());
        command.envs(self.pod_range.iter().map(|range| ("POD_RANGE", range)));
        self.process = Some(command.start(&self.logs.join("node.log"))?);
        let pid = self.id().context("the node ended at once")?;
        until("the node has its own network", 10, async || {
            ensure!(
                fs::read_link(format!("/proc/{pid}/ns/net"))? != fs::read_link("/proc/self/ns/net")?,
                "it is still ours"
            );
            Ok(())
        })
        .await?;

        // The hardware address stays the same, so that what its neighbours remember still holds when it comes back.
        let (interface, number, address) = (self.interface(), self.number, self.address);
        // Without `arp off`, the hub would answer on this end of the cable even after it has left the bridge.
        let mut commands = format!("link add {interface} master {BRIDGE} arp off up type veth ");
        commands += &format!("peer name eth0 address 02:00:00:00:00:{number:02x} netns {pid}\n");
        commands.extend(
            self.pod_range
                .iter()
                .map(|range| format!("route replace {range} via {address}")),
        );
        self.lab.ip(&commands).await
    }

    /// The id of its first process, or `None` while it is down.
    pub fn id(&self) -> Option<u32> {
        self.process.as_ref()?.id()
    }

    pub fn interface(&self) -> String {
        format!("member{}", self.number)
    }

    /// Ends every process at once. Its network link is deleted first, so that no peer is told: packets just vanish.
    pub async fn kill(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            self.lab.ip(&format!("link delete {}", self.interface())).await?;
            process.kill().await?;
        }
        Ok(())
    }
}
