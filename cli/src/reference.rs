//! Generates `docs/cli-reference.md` from the definition of the command line.

use clap::{Arg, Command, CommandFactory};

use crate::{commands::Cli, exit};

fn row(argument: &Arg) -> String {
    let takes_value = argument.get_action().takes_values();
    let mut notes: Vec<_> = argument.get_help().map(ToString::to_string).into_iter().collect();
    if takes_value {
        let choices: Vec<_> = argument
            .get_possible_values()
            .iter()
            .map(|it| it.get_name().to_owned())
            .collect();
        if !choices.is_empty() {
            notes.push(format!("One of {}", choices.join(", ")));
        }
        let defaults = argument.get_default_values().iter().filter(|value| !value.is_empty());
        notes.extend(defaults.map(|value| format!("Default: {}", value.display())));
    }
    let short = argument
        .get_short()
        .map(|letter| format!("-{letter}, "))
        .unwrap_or_default();
    format!(
        "| `{}` | {} |\n",
        format!("{short}{argument}").replace('|', "\\|"),
        notes.join(". ")
    )
}

fn section(command: &Command, path: &str) -> String {
    let is_own = |it: &&Arg| (path == "rayfleet" || !it.is_global_set()) && it.get_id() != "help";
    let rows: String = command.get_arguments().filter(is_own).map(row).collect();
    let table = if rows.is_empty() {
        rows
    } else {
        format!("\n| Argument | Meaning |\n|---|---|\n{rows}")
    };
    let subcommands = command
        .get_subcommands()
        .filter(|it| it.get_name() != "help")
        .map(|it| section(it, &format!("{path} {}", it.get_name())));
    format!(
        "\n## {path}\n\n{}.\n{table}{}",
        command.get_about().map(ToString::to_string).unwrap_or_default(),
        subcommands.collect::<String>()
    )
}

#[test]
fn generated_reference_is_that_of_the_command_line() {
    let mut command = Cli::command();
    command.build();
    let codes: String = exit::MEANINGS
        .iter()
        .enumerate()
        .map(|(code, meaning)| format!("| {code} | {meaning} |\n"))
        .collect();
    let head = "# CLI reference\n\nMade by `./dev generate`. [The CLI](cli.md) shows how the commands go together.\n";
    let text = format!(
        "{head}\n| Exit code | Meaning |\n|---|---|\n{codes}{}",
        section(&command, "rayfleet")
    );
    expect_test::expect_file!["../../docs/cli-reference.md"].assert_eq(&text);
}
