//! One Kubernetes cluster, and the faults that it can suffer.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::{Child, Command};

use crate::{HUB, Lab, Run, lab::BRIDGE, node_config, repository, until};

pub struct Member {
    pub name: String,
    pub address: Ipv4Addr,
    /// The folder that `helm` takes charts from.
    pub charts: PathBuf,
    lab: Arc<Lab>,
    number: u8,
    /// `None` for a light member, which runs no pods.
    pod_range: Option<String>,
    state: PathBuf,
    pub(crate) logs: PathBuf,
    node: Option<Child>,
    /// A light member's agent, which runs beside it as a plain process.
    pub(crate) agent: Option<Child>,
}

impl Member {
    /// Starts a whole cluster of one node, which runs real pods.
    pub async fn start(lab: &Arc<Lab>, name: &str) -> Result<Self> {
        Self::create(lab, name, true).await
    }

    /// Starts only an API server: objects can be written and watched, and nothing acts on them.
    pub async fn start_light(lab: &Arc<Lab>, name: &str) -> Result<Self> {
        let member = Self::create(lab, name, false).await?;
        // No controller manager is there to make it, and pods are refused without it.
        until("pods can be admitted", 30, async || {
            member.kubectl(&["create", "serviceaccount", "default"]).await
        })
        .await?;
        Ok(member)
    }

    async fn create(lab: &Arc<Lab>, name: &str, runs_pods: bool) -> Result<Self> {
        let number = lab.take_number()?;
        let folder = format!("{number}-{name}");
        let mut member = Self {
            name: name.to_owned(),
            address: Ipv4Addr::from_bits(HUB.to_bits() & !0xff | u32::from(number)),
            charts: repository().join("charts"),
            lab: lab.clone(),
            number,
            pod_range: runs_pods.then(|| format!("10.201.{number}.0/24")),
            state: lab.state_folder(&folder)?,
            logs: lab.log_folder(&folder)?,
            node: None,
            agent: None,
        };
        node_config::write_api_files(&member.state, member.address)?;
        if let Some(pod_range) = &member.pod_range {
            node_config::write_node_files(lab, &member.state, member.address, pod_range)?;
        }
        member.boot().await?;
        Ok(member)
    }

    async fn boot(&mut self) -> Result<()> {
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
        ]);
        command.env("LOGS", &self.logs).env("IMAGE", self.lab.image_archive());
        command.envs(self.pod_range.iter().map(|range| ("POD_RANGE", range)));
        let pid = self
            .node
            .insert(command.start(&self.logs.join("node.log"))?)
            .id()
            .context("the node ended at once")?;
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
        let mut commands = format!("link add {interface} master {BRIDGE} up type veth ");
        commands += &format!("peer name eth0 address 02:00:00:00:00:{number:02x} netns {pid}\n");
        commands.extend(
            self.pod_range
                .iter()
                .map(|range| format!("route replace {range} via {address}")),
        );
        self.lab.ip(&commands).await?;

        until(
            &format!("the cluster {} is up (see {})", self.name, self.logs.display()),
            180,
            async || {
                self.kubectl(&["get", "--raw", "/readyz"]).await?;
                if self.pod_range.is_some() {
                    self.kubectl(&[
                        "wait",
                        "--for=condition=Ready",
                        "--timeout=5s",
                        &format!("node/{}", self.name),
                    ])
                    .await?;
                    // A new node keeps one for a few seconds more, and the fleet would place its copies elsewhere.
                    let taints = self.get(&format!("node/{}", self.name)).await?["spec"]["taints"].take();
                    ensure!(taints.is_null(), "its node has the taints {taints}");
                }
                Ok(())
            },
        )
        .await
    }

    pub(crate) fn node_id(&self) -> Option<u32> {
        self.node.as_ref()?.id()
    }

    fn interface(&self) -> String {
        format!("member{}", self.number)
    }

    /// Ends every process at once. Its network link is deleted first, so that no peer is told: packets just vanish.
    pub async fn kill(&mut self) -> Result<()> {
        if let Some(mut node) = self.node.take() {
            self.lab.ip(&format!("link delete {}", self.interface())).await?;
            self.agent = None;
            node.kill().await?;
        }
        Ok(())
    }

    /// The cluster goes on running, but nothing gets in or out.
    pub async fn cut_off(&self) -> Result<()> {
        self.lab.ip(&format!("link set {} nomaster", self.interface())).await
    }

    /// The agent can no longer reach the control plane. Requests and probes still get through.
    pub async fn cut_management_link(&self, control_plane: SocketAddr) -> Result<()> {
        let pods = self
            .pod_range
            .as_ref()
            .context("a light member's agent is not behind its link")?;
        let rule = format!(
            "ip saddr {{ {}, {pods} }} tcp dport {} drop",
            self.address,
            control_plane.port()
        );
        self.nft(&format!(
            "table ip {} {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}",
            self.interface()
        ))
        .await
    }

    /// Undoes any fault. A cluster that was killed starts again with what it had on disk.
    pub async fn recover(&mut self) -> Result<()> {
        self.nft(&format!("add table ip {0}\ndelete table ip {0}", self.interface()))
            .await?;
        if self.node.is_none() {
            return self.boot().await;
        }
        self.lab
            .ip(&format!("link set {} master {BRIDGE}", self.interface()))
            .await
    }

    async fn nft(&self, script: &str) -> Result<()> {
        self.lab
            .command("nft")
            .args(["--file", "-"])
            .run_with_input(&format!("{script}\n"))
            .await
            .map(drop)
    }

    pub fn is_light(&self) -> bool {
        self.pod_range.is_none()
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state.join("kubeconfig")
    }

    pub fn api_address(&self) -> SocketAddr {
        (self.address, node_config::API_PORT).into()
    }

    /// A program whose `$KUBECONFIG` points at this cluster.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.lab.command(program);
        command.env("KUBECONFIG", self.kubeconfig());
        command
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.command("kubectl")
            .arg("--request-timeout=20s")
            .args(arguments)
            .run()
            .await
    }

    /// Applies an object with the label `lab=applied`, by which it is deleted after the test.
    pub async fn apply(&self, manifest: &Value) -> Result<()> {
        let mut manifest = manifest.clone();
        manifest["metadata"]["labels"]["lab"] = "applied".into();
        self.command("kubectl")
            .args(["apply", "--filename=-"])
            .run_with_input(&manifest.to_string())
            .await
            .map(drop)
    }

    /// One object, such as `rayservice/chat`, or a list, such as `pods`.
    pub async fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.kubectl(&["get", what, "--output=json"]).await?,
        )?)
    }

    pub async fn list(&self, kinds: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(kinds).await?["items"].take())?)
    }

    /// Writes its objects beside its logs, for whoever has to understand a failure.
    pub async fn save_objects(&self) -> Result<()> {
        if self.node.is_some() {
            let objects = self
                .kubectl(&["get", "all,events,configmaps", "--all-namespaces", "--output=yaml"])
                .await;
            fs::write(
                self.logs.join("objects.yaml"),
                objects.unwrap_or_else(|error| format!("{error:#}")),
            )?;
        }
        Ok(())
    }
}
