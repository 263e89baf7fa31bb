//! The command lines of all four programs, as their help shows them.

use anyhow::Result;
use rayfleet_lab::{Run, releases::Facts};

use crate::build::Build;

const PROGRAMS: [&str; 4] = [
    "rayfleet",
    "rayfleet-agent",
    "rayfleet-control-plane",
    "rayfleet-gateway",
];
/// Spellings that no help shows. Without a config, none of them connects to anything.
const ALIASES: [&str; 7] = [
    "rayfleet get svc",
    "rayfleet get service",
    "rayfleet get member",
    "rayfleet get cluster",
    "rayfleet delete svc NAME",
    "rayfleet delete services NAME",
    "rayfleet delete members name",
];
const USAGE_ERROR: i32 = 2;

pub async fn of(build: &Build) -> Result<Facts> {
    let mut facts = Facts::new();
    let mut commands = PROGRAMS.map(str::to_owned).to_vec();
    while let Some(command) = commands.pop() {
        let help = build.command(&format!("{command} -h")).run().await?;
        let mut position = 0;
        for (heading, entry) in entries(&help) {
            let first_word = entry.split(' ').next().unwrap_or_default();
            let subject = match heading {
                "Commands" if first_word == "help" => continue,
                "Commands" => {
                    commands.push(format!("{command} {first_word}"));
                    continue;
                }
                "Arguments" => {
                    position += 1;
                    format!("{command} ARGUMENT{position}")
                }
                _ => {
                    format!(
                        "{command} {}",
                        entry
                            .split(' ')
                            .find(|word| word.starts_with("--"))
                            .unwrap_or(first_word)
                    )
                }
            };
            facts.extend(
                properties(&entry)
                    .into_iter()
                    .map(|property| format!("{subject} {property}")),
            );
            facts.insert(subject);
        }
        facts.insert(command);
    }
    for alias in ALIASES {
        if build.command(alias).output().await?.status.code() != Some(USAGE_ERROR) {
            facts.insert(format!("{alias} is understood"));
        }
    }
    Ok(facts)
}

/// Each subcommand, argument and flag under its heading, with its lines joined.
fn entries(help: &str) -> Vec<(&str, String)> {
    const DESCRIPTION_INDENT: &str = "        ";
    let mut entries: Vec<(&str, String)> = Vec::new();
    let mut heading = None;
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        if !line.starts_with(' ') {
            heading = line.strip_suffix(':');
        } else if let Some(heading) = heading {
            match entries.last_mut() {
                Some((_, entry)) if line.starts_with(DESCRIPTION_INDENT) => *entry += &format!("  {}", line.trim()),
                _ => entries.push((heading, line.trim().to_owned())),
            }
        }
    }
    entries
}

fn properties(entry: &str) -> Vec<String> {
    let (syntax, description) = entry.split_once("  ").unwrap_or((entry, ""));
    let tags = |name: &'static str| {
        description
            .split(name)
            .skip(1)
            .filter_map(|rest| rest.split(']').next())
    };
    let mut properties = Vec::new();
    if let Some((short, _)) = syntax.split_once(", --") {
        properties.push(format!("is short {short}"));
    }
    if syntax.starts_with('-') {
        let value = match syntax.split(' ').next_back().and_then(|word| word.chars().next()) {
            Some('<') => "a value",
            Some('[') => "an optional value",
            _ => "no value",
        };
        properties.push(format!("takes {value}"));
    }
    // A default with a space in it is prose, which may be reworded.
    properties.extend(
        tags("[default: ")
            .filter(|it| !it.contains(' '))
            .map(|it| format!("defaults to {it}")),
    );
    properties.extend(
        tags("[possible values: ")
            .flat_map(|list| list.split(", "))
            .map(|it| format!("may be {it}")),
    );
    for variable in tags("[env: ").chain(tags("Also $")) {
        let name: String = variable
            .chars()
            .take_while(|it| it.is_ascii_uppercase() || *it == '_')
            .collect();
        properties.push(format!("reads ${name}"));
    }
    properties
}
