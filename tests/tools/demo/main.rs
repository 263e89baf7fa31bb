//! `./dev demo`.

mod relay;
mod scenario;
mod story;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use rayfleet_lab::{Lab, sandbox};
use rayfleet_startup::process::exit_code;

/// Starts three Kubernetes clusters, and kills the one that is serving.
#[derive(Parser)]
#[command(bin_name = "./dev demo")]
struct Options {
    /// Afterwards, leave the fleet up to play with until Ctrl-C
    #[arg(long)]
    keep: bool,
    /// Serve a real language model, and kill its cluster in the middle of a story
    #[arg(long)]
    llm: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Kill a cluster of a demo that was started with --keep
    Kill { member: String },
    /// Start it again
    Revive { member: String },
}

#[tokio::main]
async fn main() -> ExitCode {
    let Options { keep, llm, command } = Options::parse();
    match (command, sandbox::inside()) {
        (Some(Command::Kill { member }), _) => exit_code(relay::send_command("kill", &member).await),
        (Some(Command::Revive { member }), _) => exit_code(relay::send_command("revive", &member).await),
        (None, Some(folder)) => exit_code(run_inside(folder, keep, llm).await),
        (None, None) => run_outside(keep).await.unwrap_or_else(|error| exit_code(Err(error))),
    }
}

async fn run_outside(keep: bool) -> Result<ExitCode> {
    let folder = sandbox::new_folder()?;
    sandbox::run_again_inside(&folder, &[relay::forward_ports(&folder, keep).await?]).await
}

async fn run_inside(folder: PathBuf, keep: bool, llm: bool) -> Result<()> {
    let (lab, relays) = (Lab::open(folder).await?, relay::Relays::default());
    let demo = async {
        let fleet = scenario::start(&lab).await?;
        let page = relays.set_targets(&fleet).await?;
        let fleet = scenario::run(fleet, &page, llm).await?;
        if keep { relays.keep_running(fleet).await } else { Ok(()) }
    };
    tokio::select! {
    outcome = demo => outcome,
    outcome = relays.serve(&lab) => outcome,
    }
}
