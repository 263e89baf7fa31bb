//! Delay and loss between the hub and one member.
//!
//! Not every kernel has netem. So policy routing sends the TCP packets of both directions into a TUN device, and
//! `assets/link.py` writes them back later. They then take their usual route.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::process::Child;

use crate::{HUB, Lab, Run, lab::BRIDGE, node::Node, repository, until};

/// The rules come between the two priorities of the rule for the hub's own addresses.
const FIRST_PRIORITY: u32 = 0;
const LAST_PRIORITY: u32 = 100;

/// One link at a time can be far.
pub struct FarLink {
    lab: Arc<Lab>,
    rules: Vec<String>,
    delay_line: Child,
}

impl FarLink {
    /// `loss` is the chance for each packet, in each direction.
    pub(crate) async fn start(lab: &Arc<Lab>, node: &Node, round_trip: Duration, loss: f64) -> Result<Self> {
        let device = format!("far-{}", node.interface());
        let delay_line = lab
            .server_command("python")
            .arg(repository().join("tests/assets/link.py"))
            .args([
                device.clone(),
                (round_trip / 2).as_secs_f64().to_string(),
                loss.to_string(),
            ])
            .start(&node.logs.join("link.log"))?;
        until("the TUN device exists", 30, async || {
            lab.ip(&format!("link set {device} up txqueuelen 10000")).await
        })
        .await?;
        // The packets that come back have the hub's own address, or one that belongs on another device.
        for (setting, value) in [("accept_local", "1"), ("rp_filter", "0"), ("send_redirects", "0")] {
            for device in ["all", &device] {
                fs::write(format!("/proc/sys/net/ipv4/conf/{device}/{setting}"), value)?;
            }
        }
        // The kernel would find a packet's local socket before it routes it, and then refuse to forward it.
        fs::write("/proc/sys/net/ipv4/ip_early_demux", "0")?;

        let sources = [Some(node.address.to_string()), node.pod_range.clone()];
        let rules_for = |peer| {
            [
                format!("iif lo to {peer}"),
                format!("iif {BRIDGE} from {peer} to {HUB}"),
            ]
        };
        let rules: Vec<_> = sources
            .into_iter()
            .flatten()
            .flat_map(rules_for)
            .map(|selector| format!("priority 10 {selector} ipproto tcp lookup 10"))
            .collect();
        let mut commands = vec![
            format!("route replace default dev {device} src {HUB} table 10"),
            format!("rule add priority {LAST_PRIORITY} lookup local"),
            format!("rule delete priority {FIRST_PRIORITY} lookup local"),
        ];
        commands.extend(rules.iter().map(|rule| format!("rule add {rule}")));
        lab.ip(&commands.join("\n")).await?;
        Ok(Self {
            lab: lab.clone(),
            rules,
            delay_line,
        })
    }

    pub(crate) async fn stop(mut self) -> Result<()> {
        let mut commands: Vec<_> = self.rules.iter().map(|rule| format!("rule delete {rule}")).collect();
        commands.push(format!("rule add priority {FIRST_PRIORITY} lookup local"));
        commands.push(format!("rule delete priority {LAST_PRIORITY} lookup local"));
        self.lab.ip(&commands.join("\n")).await?;
        Ok(self.delay_line.kill().await?)
    }
}
