//! Debian's programs, which `./dev install` unpacks rather than installs.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tokio::process::{Child, Command};

use crate::{HUB, Lab, Member, Run};

pub fn tools_folder() -> Result<PathBuf> {
    Ok(env::var_os("RAYFLEET_TOOLS")
        .context("run this through ./dev, which installs its tools")?
        .into())
}

/// `program` is its path in the packages that were unpacked into `folder`.
pub fn unpacked(folder: &str, program: &str) -> Result<Command> {
    let root = tools_folder()?.join(folder);
    let mut command = Command::new(root.join(program));
    command.env_clear().env(
        "LD_LIBRARY_PATH",
        env::join_paths(["usr/lib/x86_64-linux-gnu", "usr/lib"].map(|it| root.join(it)))?,
    );
    Ok(command)
}

/// Starts HAProxy. Its configuration and its log go into `folder`.
pub fn start_haproxy(folder: &Path, config: &str) -> Result<Child> {
    let path = folder.join("haproxy.cfg");
    fs::write(&path, config)?;
    unpacked("proxies", "usr/sbin/haproxy")?
        .args(["-db", "-f"])
        .arg(path)
        .start(&folder.join("haproxy.log"))
}

impl Lab {
    /// Starts Traefik on the hub, with the objects of `cluster`. `provider` is `kubernetesgateway` or `kubernetesingress`.
    pub fn start_traefik(&self, cluster: &Member, provider: &str, port: u16) -> Result<Child> {
        let mut traefik = self.tool("traefik/bin/traefik");
        traefik.env("KUBECONFIG", cluster.kubeconfig()).args([
            &format!("--providers.{provider}"),
            &format!("--entrypoints.web.address={HUB}:{port}"),
            "--providers.providersthrottleduration=200ms",
            "--global.checknewversion=false",
            "--log.level=INFO",
        ]);
        traefik.start(&cluster.logs.join("traefik.log"))
    }

    pub fn start_haproxy(&self, config: &str) -> Result<Child> {
        start_haproxy(&self.log_folder(&format!("{}-haproxy", self.take_number()?))?, config)
    }
}
