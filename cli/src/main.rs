//! The `rayfleet` command.

mod admin;
mod answers;
mod apply;
mod commands;
mod connection;
mod controls;
mod get;
mod output;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use rayfleet_proto::{
    ApplyServicesRequest, FailBackRequest, FailOverRequest, ListEventsRequest, MAX_MESSAGE_BYTES, MemberUse,
    ServiceRef, fleet_api_client::FleetApiClient,
};
use rayfleet_startup::process;

use crate::{
    commands::{Ca, Cli, Command, Reset, Token},
    connection::Connection,
};

type Client = FleetApiClient<Connection>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::exit_code(run(Cli::parse()).await)
}

async fn run(Cli { login, namespace, command }: Cli) -> Result<()> {
    let connect = async || anyhow::Ok(Client::new(login.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES));
    match command {
        Command::Validate(files) => apply::validate(&files.read()?, &namespace),
        Command::Apply { files, adopt, dry_run, wait } => {
            let manifests = files.read()?;
            apply::apply(connect().await?, ApplyServicesRequest { manifests, namespace, adopt, dry_run }, wait).await
        }
        Command::Get(options) => get::get(connect().await?, options, namespace).await,
        Command::Delete(what) => controls::delete(connect().await?, what, namespace).await,
        Command::Rollout(action) => controls::rollout(connect().await?, action, namespace).await,
        Command::Cordon { member } => {
            controls::set_member_use(&mut connect().await?, &member, MemberUse::Cordoned, "is cordoned").await
        }
        Command::Uncordon { member } => {
            controls::set_member_use(&mut connect().await?, &member, MemberUse::Open, "is uncordoned").await
        }
        Command::Drain { member, wait } => controls::drain(connect().await?, member, wait).await,
        Command::Failover { service, from, to } => {
            let service = ServiceRef::new(namespace, service);
            connect().await?.fail_over(FailOverRequest { service: Some(service.clone()), from, to }).await?;
            output::line(format_args!("{service} is failing over"))
        }
        Command::Failback { service } => {
            let service = ServiceRef::new(namespace, service);
            connect().await?.fail_back(FailBackRequest { service: Some(service.clone()) }).await?;
            output::line(format_args!("{service} is failing back"))
        }
        Command::Freeze => controls::set_frozen(connect().await?, true).await,
        Command::Unfreeze => controls::set_frozen(connect().await?, false).await,
        Command::Explain { service, format } => {
            answers::explain(connect().await?, ServiceRef::new(namespace, service), format.output).await
        }
        Command::Events { service, member, limit, format } => {
            let service = service.map(|name| ServiceRef::new(namespace, name));
            answers::events(connect().await?, ListEventsRequest { service, member, limit }, format.output).await
        }
        Command::WhatIf { lose, format } => answers::what_if(connect().await?, lose, format.output).await,
        Command::Token(Token::Create(options)) => admin::create_token(login.connect().await?, options).await,
        Command::Identities(format) => admin::identities(login.connect().await?, format.output).await,
        Command::Revoke { subject } => admin::revoke(login.connect().await?, subject).await,
        Command::Reset(Reset::Member { name }) => admin::reset_member(login.connect().await?, name).await,
        Command::Ca(Ca::Rotate(options)) => admin::rotate(login.connect().await?, options).await,
        Command::Credentials(options) => login.credentials(options).await,
        Command::Backup { out } => admin::backup(login.connect().await?, &out).await,
        Command::Differences(format) => admin::differences(login.connect().await?, format.output).await,
    }
}
