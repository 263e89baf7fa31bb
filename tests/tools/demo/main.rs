//! `./dev demo`.

mod playground;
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
    let Options { keep, command } = Options::parse();
    match (command, sandbox::inside()) {
        (Some(Command::Kill { member }), _) => exit_code(playground::order("kill", &member).await),
        (Some(Command::Revive { member }), _) => exit_code(playground::order("revive", &member).await),
        (None, Some(folder)) => exit_code(run_inside(folder, keep).await),
        (None, None) => run_outside(keep).await.unwrap_or_else(|error| exit_code(Err(error))),
    }
}

async fn run_outside(keep: bool) -> Result<ExitCode> {
    let folder = sandbox::new_folder()?;
    sandbox::run_again_inside(&folder, &[playground::open_doors(&folder, keep).await?]).await
}

async fn run_inside(folder: PathBuf, keep: bool) -> Result<()> {
    let (lab, relays) = (Lab::open(folder).await?, playground::Relays::default());
    let life = async {
        let fleet = story::start(&lab).await?;
        let page = relays.lead_to(&fleet).await?;
        let fleet = story::tell(fleet, &page).await?;
        if keep { relays.hand_over(fleet).await } else { Ok(()) }
    };
    tokio::select! {
    outcome = life => outcome,
    outcome = relays.serve(&lab) => outcome,
    }
}
