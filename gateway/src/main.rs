//! `rayfleet-gateway`: sends each request to a copy that can answer it.

mod body;
mod certificates;
mod connections;
mod exchange;
mod grpc;
mod headers;
mod link;
mod metrics;
mod news;
mod outcomes;
mod proxy;
mod refusal;
mod release;
mod response;
mod route;
mod saved;
mod server;
mod service;
mod table;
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

use crate::{
    link::Link,
    proxy::{Proxy, Settings},
    saved::DataDir,
    server::Listener,
    table::Table,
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
    settings: Settings,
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
    options.telemetry.clone().around(PROGRAM, run(options)).await
}

async fn run(options: Options) -> Result<()> {
    // Each request needs a socket on both sides, and a failover holds thousands.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let (dialer, tls) = (Dialer::new(&options.dial)?, options.tls_dir.map(certificates::follow).transpose()?);
    let metrics_server = MetricsServer::open(PROGRAM, options.telemetry.metrics_listen).await?;
    let data = DataDir::open(options.data_dir)?;
    let identity = join::load_or_join(&data, options.join.as_deref(), Role::Gateway, "").await?;
    let identity = identity.context("this gateway has not joined a fleet yet: pass --join TOKEN")?;

    let table = Arc::new(Table::new(dialer.clone()));
    let mut fence = identity.lowest_fence();
    let saved = data.routes();
    for update in saved.load()? {
        match fence.advance(update.fence.as_ref()) {
            Ok(()) => table.apply(update),
            Err(cause) => {
                tracing::warn!(cause, "ignoring the saved route table");
                break;
            }
        }
    }

    let terminated = process::termination()?;
    let mut listeners = Vec::new();
    for (address, tls) in [(options.listen, None)].into_iter().chain(options.tls_listen.map(|address| (address, tls))) {
        let socket = listen::bind(address).await?;
        tracing::info!(listening = %socket.local_addr()?, tls = tls.is_some(), gateway = identity.name, "serving");
        listeners.push(Listener { socket, tls });
    }
    let renewer = CertificateRenewer::new(data, identity, options.addresses);
    let waker = Waker { identity: renewer.identity.subscribe(), dialer };
    let proxy = Arc::new(Proxy::new(table.clone(), options.settings, Some(waker)));
    metrics_server.show(proxy.clone());
    tokio::spawn(Link { renewer, table, hosted_in: options.hosted_in.unwrap_or_default() }.keep_up(fence, saved));
    server::serve(listeners, proxy, terminated).await;
    Ok(())
}
