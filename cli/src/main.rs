//! The `rayfleet` command.

mod answers;
mod apply;
mod commands;
mod controls;
mod get;
mod output;
mod watch;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use rayfleet_proto::{
    ApplyServicesRequest, CreateTokenRequest, FailBackRequest, FailOverRequest, ListEventsRequest, MAX_MESSAGE_BYTES,
    MemberUse, ServiceRef, create_token_request::Subject, fleet_api_client::FleetApiClient,
};
use rayfleet_startup::{config, files, process, tls::Credentials};
use tonic::transport::Channel;

use crate::commands::{Cli, Command, Token, TokenOptions};

type Client = FleetApiClient<Channel>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::exit_code(run(Cli::parse()).await)
}

async fn run(Cli { config, namespace, command }: Cli) -> Result<()> {
    let credentials = || {
        let hint =
            "no config: pass --config or set RAYFLEET_CONFIG to the admin.yaml in the control plane's data folder";
        config::read(config.as_deref().context(hint)?)
    };
    let connect =
        async || anyhow::Ok(Client::new(credentials()?.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES));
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
        Command::Token(Token::Create(options)) => create_token(connect().await?, options).await,
        Command::Credentials { out } => export(&credentials()?, &out),
    }
}

async fn create_token(mut client: Client, options: TokenOptions) -> Result<()> {
    let request = CreateTokenRequest {
        subject: options.member.map(Subject::Member).or(options.gateway.map(Subject::Gateway)),
        labels: options.label.into_iter().collect(),
        ttl: Some(options.ttl.into()),
    };
    output::line(client.create_token(request).await?.into_inner().token)
}

fn export(credentials: &Credentials, folder: &Path) -> Result<()> {
    files::create_private_dir(folder)?;
    for (name, pem) in
        [("ca.crt", &credentials.authority), ("tls.crt", &credentials.certificate), ("tls.key", &credentials.key)]
    {
        files::write_private(&folder.join(name), pem.as_bytes())?;
        output::line(folder.join(name).display())?;
    }
    Ok(())
}
