//! `rayfleet-control-plane`: holds what users want, decides where it runs, and tells agents and gateways.

mod access;
mod admin_config;
mod api;
mod board;
mod clock;
mod door;
mod fleet;
mod gitops;
mod metrics;
mod options;
mod replica;
mod restore;
mod store;

use std::process::ExitCode;

use clap::Parser;

use crate::options::{Cli, Command};

const PROGRAM: &str = "rayfleet-control-plane";

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, storage, serving, telemetry } = Cli::parse();
    let metrics_listen = telemetry.metrics_listen;
    match command {
        Some(Command::Restore { from, storage }) => telemetry.around(PROGRAM, restore::run(&from, &storage)).await,
        None => telemetry.around(PROGRAM, replica::run(storage, serving, metrics_listen)).await,
    }
}
