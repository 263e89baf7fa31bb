//! A control plane or a gateway, as a process on the hub.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::{HUB, Lab, Run, Usage, until};

pub struct Server {
    pub address: SocketAddr,
    pub data_dir: PathBuf,
    pub log: PathBuf,
    /// Flags for the next start.
    pub flags: Vec<String>,
    /// Flags about the store, for the next start and for `restore`.
    pub store_flags: Vec<String>,
    pub kubeconfig: Option<PathBuf>,
    pub join_token: Option<String>,
    /// More of its environment.
    pub variables: Vec<(&'static str, String)>,
    /// A gateway then has `--tunnel-listen` at its next start.
    pub takes_tunnels: bool,
    lab: Arc<Lab>,
    program: String,
    process: Option<Child>,
}

impl Server {
    pub fn new(lab: &Arc<Lab>, folder: &str, program: &str, port: u16) -> Result<Self> {
        Ok(Self {
            address: (HUB, port).into(),
            data_dir: lab.state_folder(folder)?.join(program),
            log: lab.log_folder(folder)?.join(format!("{program}.log")),
            flags: Vec::new(),
            store_flags: Vec::new(),
            kubeconfig: None,
            join_token: None,
            variables: Vec::new(),
            takes_tunnels: false,
            lab: lab.clone(),
            program: format!("rayfleet-{program}"),
            process: None,
        })
    }

    /// The server's program, with its data folder and its store.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.lab.server_command(&self.program);
        command
            .args(arguments)
            .arg("--data-dir")
            .arg(&self.data_dir)
            .args(&self.store_flags);
        command.envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        command.envs(self.join_token.iter().map(|token| ("RAYFLEET_JOIN", token)));
        command.envs(self.variables.clone());
        command
    }

    /// Starts the server unless it is running, and waits until it listens.
    pub async fn start(&mut self) -> Result<()> {
        if self.process.is_none() {
            let mut command = self.command(&[&format!("--listen={}", self.address)]);
            if self.takes_tunnels {
                command.arg(format!("--tunnel-listen={HUB}:{}", self.address.port() + 20_000));
            }
            self.process = Some(command.args(&self.flags).start(&self.log)?);
        }
        let what = format!("{} is listening (see {})", self.address, self.log.display());
        until(&what, 60, async || {
            Ok(TcpStream::connect(self.address).await.map(drop)?)
        })
        .await
    }

    /// Restarts the server, and returns where it serves its metrics from then on.
    pub async fn expose_metrics(&mut self) -> Result<SocketAddr> {
        let address = SocketAddr::new(self.address.ip(), self.address.port() + 10_000);
        let flag = format!("--metrics-listen={address}");
        if !self.flags.contains(&flag) {
            self.flags.push(flag);
        }
        self.stop().await?;
        self.start().await.map(|()| address)
    }

    pub fn usage(&self) -> Result<Usage> {
        Usage::of(self.process.as_ref().context("it is not running")?)
    }

    /// Kills the server with SIGKILL.
    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.process.take().context("it is not running")?.kill().await?)
    }

    /// Stops the server with SIGTERM, on which it must exit with success.
    pub async fn stop(&mut self) -> Result<()> {
        self.signal("TERM").await?;
        let status = self.process.take().context("it is not running")?.wait().await?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    /// Sends a signal, such as `STOP`.
    pub async fn signal(&self, name: &str) -> Result<()> {
        let id = self.process.as_ref().and_then(Child::id).context("it is not running")?;
        self.lab
            .command("bash")
            .args(["-c", &format!("kill -{name} {id}")])
            .run()
            .await
            .map(drop)
    }

    pub async fn until_logged(&self, text: &str) -> Result<()> {
        until_logged(&self.log, text).await
    }
}

pub async fn until_logged(log: &Path, text: &str) -> Result<()> {
    until(&format!("{} has {text:?}", log.display()), 90, async || {
        ensure!(fs::read_to_string(log)?.contains(text), "it does not");
        Ok(())
    })
    .await
}
