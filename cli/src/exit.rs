//! Exit codes, which let a script tell one kind of failure from another.

use std::{fmt, process::ExitCode};

use rayfleet_startup::process::describe;
use tonic::{Code, Status};

use crate::output;

#[cfg(test)]
pub const MEANINGS: [&str; 8] = [
    "It is done",
    "It failed, as for a wrong manifest or a failed rollout. For `diff`: there are differences",
    "The command line is wrong. For `diff`: also what would otherwise be 1",
    "There is no such thing",
    "The caller is unknown, or lacks the role",
    "The control plane cannot be reached, or cannot act",
    "The time for waiting ran out",
    "The service has changed since it was read, or exists already",
];

/// The outcome of a `diff` that has found something.
#[derive(Debug)]
pub struct Differs;

impl fmt::Display for Differs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("there are differences")
    }
}

pub fn code(outcome: anyhow::Result<()>, is_diff: bool) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.is::<Differs>() {
        return ExitCode::FAILURE;
    }
    describe(&error).lines().for_each(|line| eprintln!("error: {}", output::printable(line)));
    ExitCode::from(match error.downcast_ref().map(Status::code) {
        Some(Code::NotFound) => 3,
        Some(Code::Unauthenticated | Code::PermissionDenied) => 4,
        Some(Code::Unavailable) => 5,
        Some(Code::DeadlineExceeded) => 6,
        Some(Code::Aborted | Code::AlreadyExists) => 7,
        _ if is_diff => 2,
        _ => 1,
    })
}
