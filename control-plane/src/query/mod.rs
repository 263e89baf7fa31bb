//! Questions about the fleet. Each reads a snapshot or what is published, and changes nothing.

mod differences;
mod drills;
mod dry_run;
mod events;
mod explain;
mod gateways;
mod members;
pub(crate) mod restarts;
pub mod services;
mod what_if;

pub use self::{
    differences::differences,
    drills::drills,
    dry_run::dry_run,
    events::{EventFilter, events},
    explain::{explain, revisions},
    gateways::gateways,
    members::{member, members},
    what_if::what_if,
};
