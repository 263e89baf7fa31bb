//! Printing. Much of the text comes from Ray or from members, so none of it may act on a terminal.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use anyhow::Result;
use rayfleet_proto::CopyStatus;
use serde::Serialize;
use tabwriter::TabWriter;

const MAX_TROUBLE_CHARS: usize = 160;

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// A reader that stops early, as `head` does, is no error.
fn write(text: &[u8]) -> Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

pub fn line(text: impl Display) -> Result<()> {
    write((printable(&text.to_string()) + "\n").as_bytes())
}

pub fn warning(text: &str) {
    eprintln!("warning: {}", printable(text));
}

pub fn json(value: impl Serialize) -> Result<()> {
    let mut value = serde_json::to_value(value)?;
    rayfleet_proto::json::restore_integers(&mut value);
    write(format!("{value:#}\n").as_bytes())
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut table = TabWriter::new(Vec::new()).padding(3);
    for row in [header.map(str::to_owned)].into_iter().chain(rows) {
        writeln!(
            table,
            "{}",
            row.map(|cell| if cell.is_empty() { "-".to_owned() } else { printable(&cell) }).join("\t")
        )?;
    }
    write(&table.into_inner()?)
}

/// What a copy's own conditions say is holding it up, in one short line.
pub fn trouble(copy: &CopyStatus) -> String {
    let unmet = |kind| copy.conditions.iter().find(|condition| condition.r#type == kind && condition.status != "True");
    let message = ["Applied", "AddressAccepted", "Settled"]
        .into_iter()
        .find_map(unmet)
        .map_or("", |condition| &condition.message);
    message.chars().take(MAX_TROUBLE_CHARS).collect()
}
