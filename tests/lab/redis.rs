//! A real Redis, outside every cluster, as one that is managed would be.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use tokio::process::Child;

use crate::{HUB, Lab, Run, tools::unpacked, until};

pub struct Redis {
    pub address: SocketAddr,
    pub password: String,
    _process: Child,
}

impl Redis {
    pub async fn start(lab: &Arc<Lab>, password: &str) -> Result<Self> {
        let number = lab.take_number()?;
        let address = SocketAddr::from((HUB, 6000 + u16::from(number)));
        let mut server = unpacked("redis", "usr/bin/redis-server")?;
        server.args([
            "--bind",
            &HUB.to_string(),
            "--port",
            &address.port().to_string(),
            "--save",
            "",
        ]);
        let log = lab.log_folder(&format!("{number}-redis"))?.join("redis.log");
        let process = server.args(["--requirepass", password]).start(&log)?;
        let redis = Self {
            address,
            password: password.to_owned(),
            _process: process,
        };
        until("Redis answers", 30, async || redis.keys().await).await?;
        Ok(redis)
    }

    pub async fn keys(&self) -> Result<Vec<String>> {
        let mut client = unpacked("redis", "usr/bin/redis-cli")?;
        client.env("REDISCLI_AUTH", &self.password);
        let keys = client
            .args(["-h", &HUB.to_string(), "-p", &self.address.port().to_string(), "--scan"])
            .run()
            .await?;
        Ok(keys.lines().map(str::to_owned).collect())
    }
}
