//! Ray Serve, as seen through a head's dashboard: its state, its health and its traffic.

pub mod actors;
mod checks;
pub mod dashboard;
pub mod drain;
pub mod health;
mod monitor;
pub mod prober;
pub mod shortage;
mod startup_times;
pub mod state;
pub mod submission;
#[cfg(test)]
mod tests;

pub use self::{
    checks::{DEPLOYING_PERIOD, Reading},
    monitor::{HeadReport, ServeMonitor, ServeMonitors, Trigger},
};
