//! Programs that run outside the lab, on loopback.

use std::{net::SocketAddr, path::Path};

use anyhow::Result;
use rayfleet_lab::programs_under_test;
use tokio::process::Command;

/// A free port, but not on 127.0.0.1, where any connection that is opened meanwhile could take it.
pub fn free_address() -> Result<SocketAddr> {
    Ok(std::net::TcpListener::bind("127.0.0.2:0")?.local_addr()?)
}

/// One of rayfleet's programs under test, to be run in `folder`.
pub fn program(folder: &Path, name: &str) -> Result<Command> {
    let mut command = Command::new(programs_under_test()?.join(name));
    command.current_dir(folder);
    Ok(command)
}
