//! Programs that run outside the lab, on loopback.

use std::{env, net::SocketAddr, path::Path};

use anyhow::Result;
use tokio::process::Command;

/// Not on 127.0.0.1, where any connection that is opened meanwhile could take the port.
pub fn free_address() -> Result<SocketAddr> {
    Ok(std::net::TcpListener::bind("127.0.0.2:0")?.local_addr()?)
}

/// One of rayfleet's, from the same build as this.
pub fn program(folder: &Path, name: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?.with_file_name(name));
    command.current_dir(folder);
    Ok(command)
}
