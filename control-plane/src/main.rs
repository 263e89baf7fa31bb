//! `rayfleet-control-plane`: holds what users want, decides where it runs, and tells agents and gateways.

mod access;
mod admin_config;
mod api;
mod board;
mod clock;
mod door;
mod fleet;
mod options;
mod replica;
mod restore;
mod store;

use std::process::ExitCode;

use clap::Parser;
use rayfleet_startup::process;

use crate::options::{Cli, Command};

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, storage, serving } = Cli::parse();
    process::init_logging();
    process::exit_code(match command {
        Some(Command::Restore { from, storage }) => restore::run(&from, &storage).await,
        None => replica::run(storage, serving).await,
    })
}
