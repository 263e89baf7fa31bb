//! Stands in for a cloud's controller of LoadBalancer Services: it is slow, gives a host name, and changes addresses.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use serde_json::json;
use tokio::{process::Child, time::sleep};

use crate::{Lab, Member, until};

const PROVISIONING: Duration = Duration::from_secs(15);

pub struct LoadBalancer {
    pub host: String,
    /// The name has to be given this address with [`Lab::set_host_names`].
    pub address: Ipv4Addr,
    lab: Arc<Lab>,
    port: u64,
    node_port: String,
    proxy: Option<Child>,
}

impl LoadBalancer {
    /// Waits for the Service `name` in the namespace `rayfleet`, and serves its first port.
    pub async fn provision(lab: &Arc<Lab>, member: &Member, name: &str) -> Result<Self> {
        let service = format!("service/{name}");
        let (port, node_port) = until(&format!("{service} wants a load balancer"), 60, async || {
            let spec = "--output=jsonpath={.spec.type} {.spec.ports[0].port} {.spec.ports[0].nodePort}";
            let found = member.kubectl(&["get", "--namespace=rayfleet", &service, spec]).await?;
            let ports = found
                .strip_prefix("LoadBalancer ")
                .and_then(|ports| ports.split_once(' '));
            let (port, node_port) = ports.with_context(|| format!("it has {found}"))?;
            Ok((port.parse()?, format!("{}:{node_port}", member.address)))
        })
        .await?;
        sleep(PROVISIONING).await;
        let mut balancer = Self {
            host: format!("{name}.{}.balancers.test", member.name),
            address: Ipv4Addr::UNSPECIFIED,
            lab: lab.clone(),
            port,
            node_port,
            proxy: None,
        };
        balancer.change_address().await?;
        let status = json!({"status": {"loadBalancer": {"ingress": [{"hostname": balancer.host}]}}});
        let patch = format!("--patch={status}");
        member
            .kubectl(&[
                "patch",
                "--namespace=rayfleet",
                &service,
                "--subresource=status",
                "--type=merge",
                &patch,
            ])
            .await?;
        Ok(balancer)
    }

    /// Serves at a new address. Dropping the result ends the old one, with its connections.
    pub async fn change_address(&mut self) -> Result<Option<Child>> {
        self.address = Ipv4Addr::new(10, 202, 0, self.lab.take_number()?);
        self.lab.ip(&format!("address add {}/32 dev lo", self.address)).await?;
        let Self {
            address,
            port,
            node_port,
            ..
        } = &self;
        let config = format!(
            "defaults\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n\
             listen balancer\n bind {address}:{port}\n server node {node_port}\n"
        );
        Ok(self.proxy.replace(self.lab.start_haproxy(&config)?))
    }
}
