//! One Kubernetes cluster, and the faults that it can suffer.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::{Child, Command};

use crate::{Exposure, Lab, Run, lab::BRIDGE, link::FarLink, node::Node, node_config, repository, until};

/// The label and the taint of a node that [`Member::add_node`] has made. `assets/node.sh` sets them.
pub const EXTRA_NODE: &str = "lab/extra";

pub struct Member {
    pub name: String,
    pub address: Ipv4Addr,
    /// The folder that `helm` takes charts from.
    pub charts: PathBuf,
    /// Set it before the agent starts, or call [`Self::set_exposure`].
    pub exposure: Exposure,
    lab: Arc<Lab>,
    pub(crate) logs: PathBuf,
    /// The node with the API server, the agent and the member's address.
    node: Node,
    extra_nodes: Vec<Node>,
    far_link: Option<FarLink>,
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
        let node = Node::first(lab, name, runs_pods)?;
        let mut member = Self {
            name: name.to_owned(),
            address: node.address,
            charts: repository().join("charts"),
            exposure: Exposure::NodePort,
            lab: lab.clone(),
            logs: node.logs.clone(),
            node,
            extra_nodes: Vec::new(),
            far_link: None,
            agent: None,
        };
        member.boot().await?;
        Ok(member)
    }

    async fn boot(&mut self) -> Result<()> {
        self.node.boot().await?;
        self.until_up(&self.node).await
    }

    async fn until_up(&self, node: &Node) -> Result<()> {
        let what = format!("the node {} is up (see {})", node.name, node.logs.display());
        let object = format!("node/{}", node.name);
        until(&what, 180, async || {
            self.kubectl(&["get", "--raw", "/readyz"]).await?;
            if !self.is_light() {
                self.kubectl(&["wait", "--for=condition=Ready", "--timeout=5s", &object])
                    .await?;
                // A new node keeps one for a few seconds more, and the fleet would place its copies elsewhere.
                let taints = self.get(&object).await?["spec"]["taints"].take();
                let is_clear = taints
                    .as_array()
                    .into_iter()
                    .flatten()
                    .all(|taint| taint["key"] == EXTRA_NODE);
                ensure!(is_clear, "it has the taints {taints}");
            }
            Ok(())
        })
        .await
    }

    /// Adds a node, and returns its name. It runs only the pods that tolerate [`EXTRA_NODE`].
    pub async fn add_node(&mut self) -> Result<String> {
        let name = format!("{}-{}", self.name, self.extra_nodes.len() + 2);
        let mut node = self.node.sibling(&name)?;
        node.boot().await?;
        self.until_up(&node).await?;
        self.extra_nodes.push(node);
        Ok(name)
    }

    /// Kills a node that [`Self::add_node`] has made.
    pub async fn kill_node(&mut self, name: &str) -> Result<()> {
        let node = self.extra_nodes.iter_mut().find(|node| node.name == name);
        node.with_context(|| format!("there is no extra node {name:?}"))?
            .kill()
            .await
    }

    pub(crate) fn node_id(&self) -> Option<u32> {
        self.node.id()
    }

    fn interface(&self) -> String {
        self.node.interface()
    }

    /// Ends every process at once, and tells no peer: packets just vanish.
    pub async fn kill(&mut self) -> Result<()> {
        for node in [&mut self.node].into_iter().chain(&mut self.extra_nodes) {
            node.kill().await?;
        }
        self.agent = None;
        Ok(())
    }

    /// Delays what passes between the hub and the member, and loses each packet with the chance `loss`.
    pub async fn move_far_away(&mut self, round_trip: Duration, loss: f64) -> Result<()> {
        self.far_link = Some(FarLink::start(&self.lab, &self.node, round_trip, loss).await?);
        Ok(())
    }

    /// The cluster goes on running, but nothing gets in or out.
    pub async fn cut_off(&self) -> Result<()> {
        self.lab.ip(&format!("link set {} nomaster", self.interface())).await
    }

    /// The agent can no longer reach the control plane. Requests and probes still get through.
    pub async fn cut_management_link(&self, control_plane: SocketAddr) -> Result<()> {
        let pods = self
            .node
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

    /// No connection from the hub gets into the member, except to the API server, through which the test looks.
    pub async fn drop_inbound_connections(&self) -> Result<()> {
        let pods = self.node.pod_range.as_ref().context("a light member has no pods")?;
        let rule = format!(
            "ip daddr {{ {}, {pods} }} tcp dport != {} tcp flags & (syn | ack) == syn drop",
            self.address,
            node_config::API_PORT
        );
        self.nft(&format!(
            "table ip {} {{ chain output {{ type filter hook output priority 0; {rule}; }}; }}",
            self.interface()
        ))
        .await
    }

    /// Pods can no longer reach the API server. It lasts until the node is killed.
    pub async fn cut_pods_off_from_api(&self) -> Result<()> {
        let pods = self.node.pod_range.as_ref().context("a light member has no pods")?;
        let rule = format!("ip saddr {pods} tcp dport {} drop", node_config::API_PORT);
        let script = format!("table ip lab {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}\n");
        let node = format!("--net=/proc/{}/ns/net", self.node_id().context("it is not running")?);
        let mut nft = self.lab.command("nsenter");
        nft.args([&node, "nft", "--file", "-"])
            .run_with_input(&script)
            .await
            .map(drop)
    }

    /// Writes every packet on the member's link into a file, until the result is dropped.
    pub async fn capture(&self, file: &Path) -> Result<Child> {
        let mut capture = self.lab.server_command("python");
        capture
            .arg(repository().join("tests/assets/capture.py"))
            .arg(self.interface())
            .arg(file);
        let capture = capture.start(&self.logs.join("capture.log"))?;
        until("the capture has begun", 30, async || Ok(fs::metadata(file)?)).await?;
        Ok(capture)
    }

    /// Undoes any fault, and removes the extra nodes. A cluster that was killed starts again with what it had on disk.
    pub async fn recover(&mut self) -> Result<()> {
        self.nft(&format!("add table ip {0}\ndelete table ip {0}", self.interface()))
            .await?;
        if let Some(link) = self.far_link.take() {
            link.stop().await?;
        }
        if self.node.id().is_none() {
            self.boot().await?;
        }
        self.lab
            .ip(&format!("link set {} master {BRIDGE}", self.interface()))
            .await?;
        while let Some(mut node) = self.extra_nodes.pop() {
            node.kill().await?;
            self.kubectl(&["delete", "node", &node.name]).await?;
            let on_node = format!("--field-selector=spec.nodeName={}", node.name);
            self.kubectl(&["delete", "pods", &on_node, "--force", "--grace-period=0"])
                .await?;
        }
        Ok(())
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
        self.node.pod_range.is_none()
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.node.state.join("kubeconfig")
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

    /// Runs a shell command in a pod's Ray container.
    pub async fn exec(&self, pod: &str, command: &str) -> Result<String> {
        let exec = ["exec", pod, "--container=ray", "--", "bash", "-c", command];
        self.command("kubectl").args(exec).run().await
    }

    /// Like [`Self::exec`], in the cluster's head or in its only worker.
    pub async fn run_in(&self, node_type: &str, command: &str) -> Result<String> {
        let selector = format!("--selector=ray.io/node-type={node_type}");
        let pod = self.kubectl(&["get", "pods", &selector, "--output=name"]).await?;
        self.exec(pod.trim(), command).await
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
        if self.node.id().is_some() {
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
