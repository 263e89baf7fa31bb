//! A real Redis, outside every cluster, as one that is managed would be.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use tokio::process::{Child, Command};

use crate::{HUB, Lab, Run, until};

pub struct Redis {
    pub address: SocketAddr,
    pub password: String,
    lab: Arc<Lab>,
    _process: Child,
}

fn command(lab: &Lab, program: &str) -> Command {
    let root = lab.tools.with_file_name("redis");
    let mut command = lab.command(&root.join("usr/bin").join(program).to_string_lossy());
    command.env("LD_LIBRARY_PATH", root.join("usr/lib/x86_64-linux-gnu"));
    command
}

impl Redis {
    pub async fn start(lab: &Arc<Lab>, password: &str) -> Result<Self> {
        let number = lab.take_number()?;
        let address = SocketAddr::from((HUB, 6000 + u16::from(number)));
        let mut server = command(lab, "redis-server");
        server.args(["--bind", &HUB.to_string(), "--port", &address.port().to_string(), "--save", ""]);
        let log = lab.log_folder(&format!("{number}-redis"))?.join("redis.log");
        let process = server.args(["--requirepass", password]).start(&log)?;
        let redis = Self { address, password: password.to_owned(), lab: lab.clone(), _process: process };
        until("Redis answers", 30, async || redis.keys().await).await?;
        Ok(redis)
    }

    pub async fn keys(&self) -> Result<Vec<String>> {
        let mut client = command(&self.lab, "redis-cli");
        client.env("REDISCLI_AUTH", &self.password);
        let keys =
            client.args(["-h", &HUB.to_string(), "-p", &self.address.port().to_string(), "--scan"]).run().await?;
        Ok(keys.lines().map(str::to_owned).collect())
    }
}
