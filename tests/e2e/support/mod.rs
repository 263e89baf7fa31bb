//! Code that the end-to-end tests share. No test is in this folder.

pub mod curl;
pub mod example;
pub mod fake_ray;
pub mod join;
pub mod monitoring;
pub mod objects;
pub mod runner;

use anyhow::Result;
use rayfleet_startup::process::describe;

/// The error's text with its causes, or an empty string if `outcome` is a success.
pub fn failure<T>(outcome: Result<T>) -> String {
    outcome.err().as_ref().map(describe).unwrap_or_default()
}
