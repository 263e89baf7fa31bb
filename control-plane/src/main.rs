//! `rayfleet-control-plane`: holds what users want, decides where it runs, and tells agents and gateways.

mod api;
mod authority;
mod board;
mod clock;
mod fleet;
mod store;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, bail};
use clap::Parser;
use rayfleet_probe::{DialOptions, Dialer};
use rayfleet_startup::{config, files, process};
use tokio::net::TcpListener;
use tonic::codegen::http::uri::Authority as HostAndPort;

use crate::{authority::Authority, store::EmbeddedStore};

/// The rayfleet control plane.
#[derive(Parser)]
#[command(name = "rayfleet-control-plane", version)]
struct Options {
    /// Holds the store, and admin.yaml, which is the CLI's config
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where to serve gRPC, such as 0.0.0.0:7443
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Where agents, gateways and the CLI reach it; may be repeated [default: the --listen address]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    advertise: Vec<HostAndPort>,
    /// The member that it runs in, if any, so that `Protected` can reckon with losing it too
    #[arg(long, value_name = "MEMBER")]
    hosted_in: Option<String>,
    #[command(flatten)]
    dial: DialOptions,
}

fn host_and_port(text: &str) -> Result<HostAndPort, &'static str> {
    text.parse().ok().filter(|address: &HostAndPort| address.port().is_some()).ok_or("expected HOST:PORT")
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    process::init_logging();
    process::exit_code(run(options).await)
}

async fn run(options: Options) -> Result<()> {
    let terminated = process::termination()?;
    let listener =
        TcpListener::bind(options.listen).await.with_context(|| format!("listening on {}", options.listen))?;
    let listening = listener.local_addr()?;
    let advertised = match options.advertise {
        given if !given.is_empty() => given,
        _ if listening.ip().is_unspecified() => {
            bail!("--listen {} is no address to connect to: add --advertise HOST:PORT", options.listen)
        }
        _ => vec![listening.to_string().parse()?],
    };
    let addresses: Vec<String> = advertised.iter().map(ToString::to_string).collect();

    files::create_private_dir(&options.data_dir)?;
    let store = Arc::new(EmbeddedStore::open(&options.data_dir.join("store.redb"))?);
    let root = store::records::load_or_found_fleet(&*store, Authority::generate).await?;
    let authority = Authority::load(&root.authority)?;
    let admin_config = options.data_dir.join("admin.yaml");
    if !admin_config.exists() {
        config::write(&admin_config, authority.issue_admin(addresses.clone())?)?;
        tracing::info!(path = %admin_config.display(), "wrote the CLI's config");
    }

    let (fleet, coordinator) = fleet::open(store, &root, Dialer::new(&options.dial)?, options.hosted_in).await?;
    let hosts = advertised.iter().map(|address| address.host().trim_matches(['[', ']']).to_owned());
    let tls = authority.server_tls(hosts)?;
    tracing::info!(%listening, fleet = root.id, "serving");
    // Nothing needs a graceful end: what was acknowledged is on disk, and every client reconnects.
    tokio::select! {
        result = api::serve(listener, tls, api::Api { fleet, authority, addresses }) => result,
        result = coordinator.run() => result,
        () = terminated => Ok(()),
    }
}
