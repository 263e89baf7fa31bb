//! `rayfleet-gateway`: sends each request to a copy that can answer it.

mod body;
mod exchange;
mod headers;
mod link;
mod response;
mod route;
mod saved;
mod server;
mod table;
#[cfg(test)]
mod tests;
mod upstream;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Parser;
use rayfleet_probe::Dialer;
use rayfleet_startup::{
    join::{self, Role},
    process,
};
use tokio::net::TcpListener;

use crate::{saved::DataDir, table::Table};

/// The rayfleet failover proxy.
#[derive(Parser)]
#[command(name = "rayfleet-gateway", version)]
struct Options {
    /// From `rayfleet token create --gateway`; needed only until the data folder holds an identity
    #[arg(long, value_name = "TOKEN", env = "RAYFLEET_JOIN", hide_env_values = true)]
    join: Option<String>,
    /// Holds this replica's identity and its last route table
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where to serve HTTP, such as 0.0.0.0:8080
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// The member that it runs in, if any, so that `Protected` can reckon with losing it too
    #[arg(long, value_name = "MEMBER")]
    hosted_in: Option<String>,
    /// Connect to copies at loopback addresses, for a fleet on one machine
    #[arg(long)]
    allow_loopback: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    process::init_logging();
    process::exit_code(run(options).await)
}

async fn run(options: Options) -> Result<()> {
    // Each request needs a socket on both sides, and a failover holds thousands.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let data = DataDir::open(options.data_dir)?;
    let identity = join::load_or_join(&data, options.join.as_deref(), Role::Gateway).await?;
    let identity = identity.context("this gateway has not joined a fleet yet: pass --join TOKEN")?;

    let table = Arc::new(Table::new(Dialer { allow_loopback: options.allow_loopback }));
    let mut fence = identity.lowest_fence();
    if let Some(saved) = data.load_routes()? {
        match fence.advance(saved.fence.as_ref()) {
            Ok(()) => table.apply(saved),
            Err(cause) => tracing::warn!(cause, "ignoring the saved route table"),
        }
    }

    let terminated = process::termination()?;
    let listener =
        TcpListener::bind(options.listen).await.with_context(|| format!("listening on {}", options.listen))?;
    tracing::info!(listening = %listener.local_addr()?, gateway = identity.name, "serving");
    tokio::spawn(
        link::Link { identity, fence, data, table: table.clone(), hosted_in: options.hosted_in.unwrap_or_default() }
            .keep_up(),
    );
    server::serve(listener, table, terminated).await;
    Ok(())
}
