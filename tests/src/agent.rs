//! A member's agent: a pod from the chart in a whole cluster, and a plain process beside a light one.

use std::env;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::process::Child;

use crate::{Member, Run, repository};

impl Member {
    /// Installs the chart, or for a light member the CRDs, and starts the agent.
    pub async fn start_agent(&mut self, token: Option<&str>) -> Result<()> {
        self.install_crds().await?;
        if self.is_light() {
            let join: Vec<_> = token.iter().map(|token| format!("--join={token}")).collect();
            return self.resume_agent(&join.iter().map(String::as_str).collect::<Vec<_>>()).await;
        }
        // No CPU, so that two pods of one core each fit beside it on a machine with two.
        let (join, resources) = (json!({"token": token.unwrap_or_default()}), json!({"requests": {"cpu": "0"}}));
        let values = json!({"join": join, "expose": {"nodeAddress": self.address}, "resources": resources});
        self.helm("member-agent", values).await.map(drop)
    }

    /// KubeRay's own if `$KUBERAY_CRDS` names their folder, and otherwise ours.
    pub async fn install_crds(&self) -> Result<()> {
        let ours = self.is_light().then(|| repository().join("charts/member-agent/definitions").into());
        let Some(folder) = env::var_os("KUBERAY_CRDS").or(ours) else { return Ok(()) };
        self.command("kubectl").args(["apply", "--server-side", "--filename"]).arg(folder).run().await?;
        self.kubectl(&["wait", "--for=condition=Established", "crds", "--all"]).await.map(drop)
    }

    /// One more replica beside a light member. It is killed when the result is dropped.
    pub fn run_agent(&self, replica: &str, flags: &[&str]) -> Result<Child> {
        let mut agent = self.command("rayfleet-agent");
        agent.args([format!("--node-address={}", self.address), format!("--replica-name={replica}")]).args(flags);
        agent.start(&self.logs.join(format!("{replica}.log")))
    }

    /// Of a light member.
    pub async fn until_agent_logs(&self, text: &str) -> Result<()> {
        crate::server::until_logged(&self.logs.join("agent.log"), text).await
    }

    /// A process is killed, and a pod is deleted.
    pub async fn stop_agent(&mut self) -> Result<()> {
        if self.is_light() {
            return Ok(self.agent.take().context("it is not running")?.kill().await?);
        }
        self.kubectl(&["scale", "--namespace=rayfleet", "deployment/rayfleet-agent", "--replicas=0"]).await?;
        self.kubectl(&["wait", "--namespace=rayfleet", "--for=delete", "pods", "--all"]).await.map(drop)
    }

    /// With the identity that it has saved, if any, and with these flags beside its usual ones.
    pub async fn resume_agent(&mut self, flags: &[&str]) -> Result<()> {
        if self.is_light() {
            self.agent = Some(self.run_agent("agent", flags)?);
            return Ok(());
        }
        let address = format!("--node-address={}", self.address);
        let patch = json!([
            {"op": "replace", "path": "/spec/replicas", "value": 1},
            {"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": ([&[&*address, "--listen=[::]:8081", "--wake-listen=[::]:8443", "--metrics-listen=[::]:9090"], flags].concat())},
        ]);
        let patch = format!("--patch={patch}");
        self.kubectl(&["patch", "--namespace=rayfleet", "deployment/rayfleet-agent", "--type=json", &patch]).await?;
        Ok(())
    }
}
