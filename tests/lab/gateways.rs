//! Two gateway replicas behind a load balancer, as the chart runs them.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::process::Child;

use crate::{Fleet, HUB, Server, get, until};

pub struct Gateways {
    /// The load balancer's.
    pub address: SocketAddr,
    monitor: SocketAddr,
    /// The first replica is the fleet's own.
    second: Server,
    _haproxy: Child,
}

impl Gateways {
    pub async fn start(fleet: &mut Fleet) -> Result<Self> {
        // The chart's default.
        fleet.gateway.flags.push("--shutdown-delay=5s".to_owned());
        fleet.gateway.stop().await?;
        fleet.gateway.start().await?;
        let mut second = Server::new(&fleet.lab, "second-replica", "gateway", 8300)?;
        second.flags.clone_from(&fleet.gateway.flags);
        second.join_token.clone_from(&fleet.gateway.join_token);
        second.takes_tunnels = fleet.gateway.takes_tunnels;
        second.start().await?;

        let address = SocketAddr::from((HUB, 9080));
        let monitor = SocketAddr::from((HUB, 9081));
        // It passes TCP through and never retries, so it hides no failure.
        let config = format!(
            "defaults
               timeout connect 30s
               timeout check 30s
               timeout client 10m
               timeout server 10m
               retries 0
             listen gateways
               bind {address}
               balance roundrobin
               option httpchk GET /-/rayfleet/ready
               default-server check inter 1s fall 1 rise 1
               server first {}
               server second {}
             frontend monitor
               mode http
               bind {monitor}
               monitor-uri /both
               monitor fail if {{ nbsrv(gateways) lt 2 }}\n",
            fleet.gateway.address, second.address
        );
        Ok(Self {
            address,
            monitor,
            second,
            _haproxy: fleet.lab.start_haproxy(&config)?,
        })
    }

    pub async fn restart_in_turn(&mut self, fleet: &mut Fleet) -> Result<()> {
        for replica in [&mut fleet.gateway, &mut self.second] {
            replica.stop().await?;
            // Without its token, so that it cannot get by with a new identity.
            replica.join_token = None;
            replica.start().await?;
            until("the load balancer uses both replicas", 60, async || {
                let answer = get(self.monitor, "/both").await?;
                ensure!(answer.starts_with("200"), "it does not");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}
