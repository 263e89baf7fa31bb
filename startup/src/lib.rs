//! What every rayfleet program needs to start: logs, signals, TLS, and joining the fleet.

pub mod caller;
pub mod config;
pub mod connect;
pub mod files;
pub mod join;
mod pin;
pub mod process;
pub mod reconnect;
pub mod renewal;
pub mod tls;
pub mod token;

/// The version of the running program.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
