//! `rayfleet-gateway`: sends each request to a copy that can answer it.
//!
//! A request enters through [`listener`]. [`proxy`] finds its service with [`routing`], and then does what [`retry`]
//! says: it sends the request through [`upstream`] to the copy that [`balance`] chose, or holds it in the [`queue`].

mod balance;
mod control;
mod listener;
mod memory;
mod message;
mod metrics;
mod outlier;
mod proxy;
mod quarantine;
mod queue;
mod retry;
mod routing;
#[cfg(test)]
mod tests;
mod upstream;
mod wake;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Parser;
use rayfleet_probe::{DialOptions, Dialer};
use rayfleet_startup::{
    join::{self, Role},
    listen,
    metrics::MetricsServer,
    process,
    renewal::{AddressOptions, CertificateRenewer},
    telemetry::Telemetry,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    control::{DataDir, Link},
    listener::{Listener, ListenerOptions, certificates},
    proxy::{Proxy, ProxyOptions},
    routing::RouteTable,
    wake::Waker,
};

const PROGRAM: &str = "rayfleet-gateway";

/// The rayfleet failover proxy.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
struct Options {
    /// From `rayfleet token create --gateway`; needed only until the data folder holds an identity
    #[arg(long, value_name = "TOKEN", env = "RAYFLEET_JOIN", hide_env_values = true)]
    join: Option<String>,
    /// Holds this replica's identity and its last route table
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where to serve HTTP/1.1 and HTTP/2, such as 0.0.0.0:8080
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Where to serve them over TLS
    #[arg(long, value_name = "ADDR", requires = "tls_dir")]
    tls_listen: Option<SocketAddr>,
    /// Holds tls.crt and tls.key, or folders that each do. Changes are picked up within seconds
    #[arg(long, value_name = "DIR", requires = "tls_listen")]
    tls_dir: Option<PathBuf>,
    /// The member that it runs in, if any, so that `Protected` can reckon with losing it too
    #[arg(long, value_name = "MEMBER")]
    hosted_in: Option<String>,
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    listener: ListenerOptions,
    #[command(flatten)]
    dial: DialOptions,
    #[command(flatten)]
    addresses: AddressOptions,
    #[command(flatten)]
    telemetry: Telemetry,
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    options.telemetry.clone().run_program(PROGRAM, run(options)).await
}

async fn run(options: Options) -> Result<()> {
    // Each request needs a socket on both sides, and a failover holds thousands.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    // Before the join, which may wait for ever: the first process of a container ignores a signal that it does not handle.
    let mut terminated = Box::pin(process::termination()?);
    let dialer = Dialer::new(&options.dial)?;
    let tls = options.tls_dir.map(certificates::acceptor).transpose()?;
    let metrics_server = MetricsServer::open(PROGRAM, options.telemetry.metrics_listen).await?;
    let data = DataDir::open(options.data_dir)?;
    let identity = tokio::select! {
        identity = join::load_or_join(&data, options.join.as_deref(), Role::Gateway, "") => identity?,
        () = &mut terminated => return Ok(()),
    };
    let identity = identity.context("this gateway has not joined a fleet yet: pass --join TOKEN")?;

    let table = Arc::new(RouteTable::new(dialer.clone()));
    let link = Link::restore(
        table.clone(),
        &data,
        identity.initial_fence(),
        options.hosted_in.unwrap_or_default(),
    )?;

    let mut listeners = vec![bind(options.listen, None, &identity.name).await?];
    if let Some(address) = options.tls_listen {
        listeners.push(bind(address, tls, &identity.name).await?);
    }
    let renewer = CertificateRenewer::new(data, identity, options.addresses);
    let waker = Waker {
        identity: renewer.identity.subscribe(),
        dialer,
    };
    let proxy = Arc::new(Proxy::new(table, options.proxy, Some(waker)));
    metrics_server.show(proxy.clone());
    tokio::spawn(link.run(renewer));
    proxy.serve(listeners, options.listener, terminated).await;
    Ok(())
}

async fn bind(address: SocketAddr, tls: Option<TlsAcceptor>, gateway: &str) -> Result<Listener> {
    let socket = listen::bind(address).await?;
    tracing::info!(listening = %socket.local_addr()?, tls = tls.is_some(), gateway, "serving");
    Ok(Listener { socket, tls })
}
