//! Printing. Much of the text comes from Ray or from members, so none of it may act on a terminal.

use std::{
    env,
    fmt::Display,
    io::{self, ErrorKind, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Result;
use rayfleet_proto::CopyStatus;
use serde::Serialize;
use serde_json::{Value, json};

use crate::commands::Format;

const MAX_TROUBLE_CHARS: usize = 160;
const GAP: usize = 3;

static HAS_NO_READER: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Only on a terminal, and not with `$NO_COLOR`.
pub fn paint(text: &str, colour: Option<Colour>) -> String {
    let is_wanted = || io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    colour
        .filter(|_| is_wanted())
        .map_or_else(|| text.to_owned(), |colour| format!("\x1b[{}m{text}\x1b[0m", colour as u8))
}

fn colour_of(word: &str) -> Option<Colour> {
    match word {
        "Healthy" | "Serving" | "Idle" | "Ready" | "Good" | "ready" => Some(Colour::Green),
        "Updating" | "Degraded" | "Deleting" | "Starting" | "Awaited" | "ManagementFault" | "Unknown" | "Held" => {
            Some(Colour::Yellow)
        }
        "Unhealthy" | "Failing" | "Lost" | "Unreachable" | "Silent" | "Failed" | "failed" | "unhealthy" => {
            Some(Colour::Red)
        }
        _ => None,
    }
}

/// A reader that stops early, as `head` does, is no error.
pub fn write(text: &[u8]) -> Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => HAS_NO_READER.store(true, Ordering::Relaxed),
        result => result?,
    }
    Ok(())
}

pub fn has_no_reader() -> bool {
    HAS_NO_READER.load(Ordering::Relaxed)
}

pub fn line(text: impl Display) -> Result<()> {
    write((printable(&text.to_string()) + "\n").as_bytes())
}

pub fn warning(text: &str) {
    eprintln!("warning: {}", printable(text));
}

fn plain(value: impl Serialize) -> Result<Value> {
    let mut value = serde_json::to_value(value)?;
    rayfleet_proto::json::restore_integers(&mut value);
    Ok(value)
}

pub fn yaml(value: impl Serialize) -> Result<String> {
    Ok(rayfleet_resources::yaml::write(&plain(value)?)?)
}

/// As kubectl prints one, so that it can be applied again.
pub fn list(items: impl Serialize) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

impl Format {
    pub fn is_data(self) -> bool {
        matches!(self, Self::Json | Self::Yaml)
    }

    pub fn print(self, value: impl Serialize) -> Result<()> {
        write(if self == Self::Yaml { yaml(value)? } else { format!("{:#}\n", plain(value)?) }.as_bytes())
    }
}

/// Its columns only ever grow, so that rows which are printed later still line up.
pub struct Table {
    header: Option<Vec<String>>,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self { header: Some(header.iter().map(ToString::to_string).collect()), widths: vec![0; header.len()] }
    }

    /// Cells beyond the header's are left out.
    pub fn print(&mut self, rows: impl IntoIterator<Item = impl Into<Vec<String>>>) -> Result<()> {
        let cell = |text: &String| if text.is_empty() { "-".to_owned() } else { printable(text) };
        let rows = self.header.take().into_iter().chain(rows.into_iter().map(Into::into));
        let rows: Vec<Vec<_>> = rows.map(|row| row.iter().take(self.widths.len()).map(cell).collect()).collect();
        for row in &rows {
            self.widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&self.widths);
            let cells = cells
                .map(|(cell, width)| paint(cell, colour_of(cell)) + &" ".repeat(width - cell.chars().count() + GAP));
            cells.collect::<String>().trim_end().to_owned() + "\n"
        };
        write(rows.iter().map(line).collect::<String>().as_bytes())
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    Table::new(&header).print(rows)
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
