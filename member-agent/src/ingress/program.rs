//! `rayfleet-agent ingress`: the ingress as a process of its own, which outlives any agent.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use http::uri::Authority;
use rayfleet_resources::names;
use rayfleet_startup::{
    files, listen,
    metrics::{MetricsServer, MetricsSource, Registry},
    process,
    renewal::host_and_port,
    telemetry::Telemetry,
};
use tokio::time::sleep;

use super::{Drain, Entrance, Ingress, State};
use crate::kubernetes::{self, Scope};

pub const PROGRAM: &str = "rayfleet-ingress";

#[derive(Args)]
pub struct Options {
    /// Where gateways connect [default: nowhere; the ingress dials the gateways]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The agent's --wake-listen
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    agent: Authority,
    /// Holds the member's key and its copies' addresses, for a restart while the Kubernetes API is away
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Work only in this namespace, and so need no cluster-wide right; may be repeated
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_label, value_delimiter = ',')]
    watch_namespace: Vec<String>,
    /// After SIGTERM, go on taking requests for this long while unready
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    shutdown_delay: Duration,
    /// Then give the requests in flight this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    shutdown_limit: Duration,
    #[command(flatten)]
    pub telemetry: Telemetry,
}

struct Metrics {
    state: State,
    drain: Drain,
    is_ready: AtomicBool,
    dials: bool,
}

impl MetricsSource for Metrics {
    fn is_ready(&self) -> bool {
        // A pod that cannot get out must not replace one that can.
        self.is_ready.load(Ordering::Relaxed) && !(self.dials && self.state.lacks_tunnel())
    }

    async fn measure(&self, registry: &mut Registry) {
        let copies = self.state.proxies.borrow().copies();
        registry.gauge("ingress_copies", "The copies that it knows", copies as f64);
        registry.gauge(
            "ingress_links",
            "Its open links to gateways",
            self.drain.links.len() as f64,
        );
    }
}

pub async fn run(options: Options) -> Result<()> {
    let terminated = process::termination()?;
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let client = kubernetes::connect().await?;
    files::create_private_dir(&options.data_dir)?;
    let state = State::default();
    let drain = Drain::default();
    let metrics = Arc::new(Metrics {
        is_ready: state.restore(&options.data_dir).into(),
        dials: options.listen.is_none(),
        state: state.clone(),
        drain: drain.clone(),
    });
    let entrance = match options.listen {
        Some(address) => Entrance::Listener(listen::bind(address).await?),
        None => Entrance::Tunnels,
    };
    let agent = format!("https://{}", options.agent).parse()?;
    Ingress::start(state.clone(), entrance, agent, drain.clone())?;
    MetricsServer::open(PROGRAM, options.telemetry.metrics_listen)
        .await?
        .show(metrics.clone());

    let scope = Scope(options.watch_namespace.into_iter().collect());
    let become_ready = async {
        state.follow(&client, &scope).await;
        metrics.is_ready.store(true, Ordering::Relaxed);
        tracing::info!("serving");
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = state.keep_saved(options.data_dir) => match never {},
        () = become_ready => {}
        () = terminated => {}
    }
    metrics.is_ready.store(false, Ordering::Relaxed);
    sleep(options.shutdown_delay).await;
    drain.run(options.shutdown_limit).await;
    Ok(())
}
