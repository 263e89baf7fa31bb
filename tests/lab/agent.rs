//! A member's agent: a pod from the chart in a whole cluster, and a plain process beside a light one.

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::Child;

use crate::{Member, Run, Usage, repository};

/// Tells a member's agent and ingress from those of the other members.
const MEMBER_VARIABLE: &str = "LAB_MEMBER";

/// How gateways reach a member.
#[derive(Clone, Copy, PartialEq)]
pub enum Exposure {
    /// Its ingress dials the gateways.
    Tunnel,
    /// Its ingress has a node port.
    NodePort,
    /// Each copy has a node port.
    Plain,
    /// The test has set the chart's `expose` itself.
    Custom,
}

impl Member {
    fn exposure_flags(&self) -> Vec<String> {
        let address = format!("--node-address={}", self.address);
        match self.exposure {
            Exposure::Tunnel | Exposure::Custom => Vec::new(),
            Exposure::NodePort => vec![address],
            Exposure::Plain => vec![address, "--plain".to_owned()],
        }
    }

    /// Upgrades the chart of a whole cluster, and waits for its new agent.
    pub async fn set_exposure(&mut self, exposure: Exposure) -> Result<()> {
        if self.exposure == exposure {
            return Ok(());
        }
        let address = if exposure == Exposure::Tunnel {
            String::new()
        } else {
            self.address.to_string()
        };
        let plain = exposure == Exposure::Plain;
        let expose = json!({"nodeAddress": address, "plain": plain, "loadBalancer": false, "urlTemplate": ""});
        self.expose_by(expose).await?;
        self.exposure = exposure;
        Ok(())
    }

    /// Like [`Self::set_exposure`], with these values under the chart's `expose`.
    pub async fn expose_by(&mut self, expose: Value) -> Result<()> {
        self.exposure = Exposure::Custom;
        self.helm("member-agent", json!({"expose": expose})).await?;
        self.until_rolled_out("deployment/rayfleet-agent").await
    }

    /// Installs the chart, or for a light member the CRDs, and starts the agent.
    pub async fn start_agent(&mut self, token: Option<&str>) -> Result<()> {
        if self.is_light() || env::var_os("KUBERAY_CRDS").is_some() {
            self.install_crds().await?;
        }
        if self.is_light() {
            let join: Vec<_> = token.iter().map(|token| format!("--join={token}")).collect();
            return self
                .resume_agent(&join.iter().map(String::as_str).collect::<Vec<_>>())
                .await;
        }
        // No CPU, so that two pods of one core each fit beside it on a machine with two.
        let resources = json!({"requests": {"cpu": "0"}});
        let mut values = json!({
            "join": {"token": token.unwrap_or_default()},
            "resources": resources,
            "env": [{"name": MEMBER_VARIABLE, "value": self.address}],
        });
        // An earlier release's chart refuses the values that it does not know.
        if self.charts.join("member-agent/templates/ingress.yaml").exists() {
            values["ingress"] = json!({"resources": resources});
        }
        if self.exposure != Exposure::Tunnel {
            values["expose"]["nodeAddress"] = json!(self.address);
        }
        if self.exposure == Exposure::Plain {
            values["expose"]["plain"] = json!(true);
        }
        self.helm("member-agent", values).await.map(drop)
    }

    /// Installs KubeRay's own CRDs if `$KUBERAY_CRDS` names their folder, and otherwise ours.
    pub async fn install_crds(&self) -> Result<()> {
        let folder = env::var_os("KUBERAY_CRDS").unwrap_or(repository().join("charts/member-agent/definitions").into());
        self.command("kubectl")
            .args(["apply", "--server-side", "--filename"])
            .arg(folder)
            .run()
            .await?;
        self.kubectl(&["wait", "--for=condition=Established", "crds", "--all"])
            .await
            .map(drop)
    }

    /// Starts one more replica, as a process beside the cluster. It is killed when the result is dropped.
    pub fn run_agent(&self, replica: &str, flags: &[&str]) -> Result<Child> {
        let mut agent = self.command("rayfleet-agent");
        agent
            .env(MEMBER_VARIABLE, self.address.to_string())
            .args(self.exposure_flags())
            .arg(format!("--replica-name={replica}"))
            .args(flags);
        agent.start(&self.logs.join(format!("{replica}.log")))
    }

    /// Waits until a light member's agent has logged `text`.
    pub async fn until_agent_logs(&self, text: &str) -> Result<()> {
        crate::server::until_logged(&self.logs.join("agent.log"), text).await
    }

    /// The lab's `/proc` has the processes of its pods too, and no others.
    fn process_ids(&self, of_ingress: bool) -> Result<Vec<u32>> {
        let mark = format!("{MEMBER_VARIABLE}={}\0", self.address);
        let is_wanted = |id: &u32| {
            let read = |file| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default();
            let line = read("cmdline");
            let mut words = line.split('\0');
            words.next().is_some_and(|program| program.ends_with("rayfleet-agent"))
                && (words.next() == Some("ingress")) == of_ingress
                && read("environ").contains(&mark)
        };
        let ids = fs::read_dir("/proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(ids.filter(is_wanted).collect())
    }

    fn agent_id(&self) -> Result<u32> {
        let id = self.process_ids(false)?.pop();
        id.with_context(|| format!("no agent runs in {}", self.name))
    }

    async fn kill_process(&self, id: u32) -> Result<()> {
        self.command("bash")
            .args(["-c", &format!("kill -KILL {id}")])
            .run()
            .await
            .map(drop)
    }

    /// Kills so many replicas of the ingress with SIGKILL. Their kubelet starts them again.
    pub async fn crash_ingress(&self, replicas: usize) -> Result<()> {
        let ids = self.process_ids(true)?;
        for id in ids.get(..replicas).context("too few replicas of the ingress run")? {
            self.kill_process(*id).await?;
        }
        Ok(())
    }

    pub fn agent_usage(&self) -> Result<Usage> {
        self.agent_id().map(Usage::of_id)
    }

    /// Kills the agent with SIGKILL. Its kubelet starts it again.
    pub async fn crash_agent(&self) -> Result<()> {
        self.kill_process(self.agent_id()?).await
    }

    /// Starts KubeRay's operator, whose binary `$KUBERAY_OPERATOR` names. It is killed when the result is dropped.
    pub fn run_kuberay(&self) -> Result<Child> {
        ensure!(
            env::var_os("KUBERAY_CRDS").is_some(),
            "set KUBERAY_CRDS too: the operator needs all of its own CRDs"
        );
        // From outside the cluster it can reach a dashboard only through the API server.
        let flags = ["--use-kubernetes-proxy", "--leader-election-namespace=default"];
        self.command(&env::var("KUBERAY_OPERATOR")?)
            .args(flags)
            .start(&self.logs.join("kuberay.log"))
    }

    /// Kills a light member's agent, or deletes the agent's pod in a whole cluster.
    pub async fn stop_agent(&mut self) -> Result<()> {
        if self.is_light() {
            return Ok(self.agent.take().context("it is not running")?.kill().await?);
        }
        self.kubectl(&[
            "scale",
            "--namespace=rayfleet",
            "deployment/rayfleet-agent",
            "--replicas=0",
        ])
        .await?;
        self.kubectl(&[
            "wait",
            "--namespace=rayfleet",
            "--for=delete",
            "pods",
            "--selector=app.kubernetes.io/name=rayfleet-agent",
        ])
        .await
        .map(drop)
    }

    /// Starts the agent with the identity that it has saved, if any, and with these flags beside its usual ones.
    pub async fn resume_agent(&mut self, flags: &[&str]) -> Result<()> {
        if self.is_light() {
            self.agent = Some(self.run_agent("agent", flags)?);
            return Ok(());
        }
        let usual = [
            "--separate-ingress",
            "--listen=[::]:8081",
            "--wake-listen=[::]:8443",
            "--metrics-listen=[::]:9090",
        ];
        let mut arguments = self.exposure_flags();
        arguments.extend(usual.iter().chain(flags).map(ToString::to_string));
        let patch = json!([
            {"op": "replace", "path": "/spec/replicas", "value": 1},
            {"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": arguments},
        ]);
        let patch = format!("--patch={patch}");
        self.kubectl(&[
            "patch",
            "--namespace=rayfleet",
            "deployment/rayfleet-agent",
            "--type=json",
            &patch,
        ])
        .await?;
        Ok(())
    }
}
