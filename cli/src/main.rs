//! The `rayfleet` command.

mod admin;
mod apply;
mod backup;
mod columns;
mod commands;
mod connection;
mod contexts;
mod dashboard;
mod describe;
mod diff;
mod doctor;
mod drill;
mod events;
mod exit;
mod files;
mod get;
mod logs;
mod operations;
mod output;
mod pods;
mod queries;
#[cfg(test)]
mod reference;
mod top;
mod wait;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rayfleet_proto::{MemberUse, fleet_api_client::FleetApiClient};

use crate::{
    commands::{Ca, Cli, Command, Reset, Token},
    connection::{Connection, GlobalOptions},
};

type Client = FleetApiClient<Connection>;

// The worker answers the connection's pings while a pager keeps this thread from writing.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let Cli { globals, command } = Cli::parse();
    let is_diff = matches!(command, Command::Diff(_));
    exit::code(run(globals, command).await, is_diff)
}

async fn run(globals: GlobalOptions, command: Command) -> Result<()> {
    let globals = &if matches!(command, Command::Context(_) | Command::Completion { .. }) {
        globals
    } else if matches!(command, Command::Validate(_)) {
        globals.resolve_namespace()?
    } else {
        globals.resolve()?
    };
    match command {
        Command::Validate(files) => apply::validate(&files.read()?, globals.namespace()),
        Command::Apply(options) => apply::apply(globals, options).await,
        Command::Diff(files) => diff::diff(globals, &files).await,
        Command::Get(options) => get::get(globals, options).await,
        Command::Describe { kind, name } => describe::describe(globals, kind, &name).await,
        Command::Status(format) => describe::fleet(globals.client().await?, format.output).await,
        Command::Wait(options) => wait::wait(globals, options).await,
        Command::Delete(options) => operations::delete(globals, options).await,
        Command::Rollout(action) => operations::rollout(globals, action).await,
        Command::Label(label) => operations::label(globals, label).await,
        Command::Cordon { member } => {
            operations::set_member_use(globals, &member, MemberUse::Cordoned, "is cordoned").await
        }
        Command::Uncordon { member } => {
            operations::set_member_use(globals, &member, MemberUse::Open, "is uncordoned").await
        }
        Command::Drain {
            member, dry_run: true, ..
        } => queries::preview_drain(globals.client().await?, member).await,
        Command::Drain { member, wait, .. } => operations::drain(globals, member, wait).await,
        Command::Failover {
            service,
            from,
            to,
            wait,
        } => operations::fail_over(globals, &service, from, to, wait).await,
        Command::Failback { service, wait } => operations::fail_back(globals, &service, wait).await,
        Command::Drill(options) => drill::drill(globals, options).await,
        Command::Freeze => operations::set_frozen(globals.client().await?, true).await,
        Command::Unfreeze => operations::set_frozen(globals.client().await?, false).await,
        Command::Explain { service, format } => {
            queries::explain(globals.client().await?, globals.service(&service), format.output).await
        }
        Command::Events(options) => events::events(globals, options).await,
        Command::Top(options) => top::top(globals, options).await,
        Command::Logs(options) => logs::logs(globals, options).await,
        Command::Dashboard(options) => dashboard::dashboard(globals, options).await,
        Command::WhatIf { lose, format } => queries::what_if(globals.client().await?, lose, format.output).await,
        Command::Token(Token::Create(options)) => admin::create_token(globals.connect().await?, options).await,
        Command::Identities(format) => admin::identities(globals.connect().await?, format.output).await,
        Command::Revoke { subject } => admin::revoke(globals.connect().await?, subject).await,
        Command::Reset(Reset::Member { name }) => admin::reset_member(globals.connect().await?, name).await,
        Command::Ca(Ca::Rotate(options)) => admin::rotate(globals.connect().await?, options).await,
        Command::Credentials(options) => globals.credentials(options).await,
        Command::Backup { out } => backup::run(globals.connect().await?, &out).await,
        Command::Differences(format) => admin::differences(globals.connect().await?, format.output).await,
        Command::Doctor(format) => doctor::doctor(globals.connect().await?, format.output).await,
        Command::Context(action) => contexts::run(globals, action),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rayfleet", &mut script);
            output::write(&script)
        }
    }
}
