//! The `rayfleet` command.

mod admin;
mod answers;
mod apply;
mod cells;
mod commands;
mod connection;
mod contexts;
mod controls;
mod describe;
mod diff;
mod exit;
mod files;
mod get;
mod output;
#[cfg(test)]
mod reference;
mod wait;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rayfleet_proto::{ListEventsRequest, MemberUse, fleet_api_client::FleetApiClient};

use crate::{
    commands::{Ca, Cli, Command, Reset, Token},
    connection::{Connection, Login},
};

type Client = FleetApiClient<Connection>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { login, command } = Cli::parse();
    let is_diff = matches!(command, Command::Diff(_));
    exit::code(run(login, command).await, is_diff)
}

async fn run(login: Login, command: Command) -> Result<()> {
    let login = &if matches!(command, Command::Context(_) | Command::Completion { .. }) {
        login
    } else {
        login.in_context()?
    };
    match command {
        Command::Validate(files) => apply::validate(&files.read()?, login.namespace()),
        Command::Apply(options) => apply::apply(login, options).await,
        Command::Diff(files) => diff::diff(login, &files).await,
        Command::Get(options) => get::get(login, options).await,
        Command::Describe { kind, name } => describe::describe(login, kind, &name).await,
        Command::Status(format) => describe::fleet(login.client().await?, format.output).await,
        Command::Wait(options) => wait::wait(login, options).await,
        Command::Delete(options) => controls::delete(login, options).await,
        Command::Rollout(action) => controls::rollout(login, action).await,
        Command::Cordon { member } => {
            controls::set_member_use(login, &member, MemberUse::Cordoned, "is cordoned").await
        }
        Command::Uncordon { member } => {
            controls::set_member_use(login, &member, MemberUse::Open, "is uncordoned").await
        }
        Command::Drain { member, wait } => controls::drain(login, member, wait).await,
        Command::Failover { service, from, to } => controls::fail_over(login, &service, from, to).await,
        Command::Failback { service } => controls::fail_back(login, &service).await,
        Command::Freeze => controls::set_frozen(login.client().await?, true).await,
        Command::Unfreeze => controls::set_frozen(login.client().await?, false).await,
        Command::Explain { service, format } => {
            answers::explain(login.client().await?, login.service(&service), format.output).await
        }
        Command::Events { service, member, limit, format } => {
            let service = service.map(|name| login.service(&name));
            answers::events(login.client().await?, ListEventsRequest { service, member, limit }, format.output).await
        }
        Command::WhatIf { lose, format } => answers::what_if(login.client().await?, lose, format.output).await,
        Command::Token(Token::Create(options)) => admin::create_token(login.connect().await?, options).await,
        Command::Identities(format) => admin::identities(login.connect().await?, format.output).await,
        Command::Revoke { subject } => admin::revoke(login.connect().await?, subject).await,
        Command::Reset(Reset::Member { name }) => admin::reset_member(login.connect().await?, name).await,
        Command::Ca(Ca::Rotate(options)) => admin::rotate(login.connect().await?, options).await,
        Command::Credentials(options) => login.credentials(options).await,
        Command::Backup { out } => admin::backup(login.connect().await?, &out).await,
        Command::Differences(format) => admin::differences(login.connect().await?, format.output).await,
        Command::Context(action) => contexts::run(login, action),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rayfleet", &mut script);
            output::write(&script)
        }
    }
}
