//! The `rayfleet` command.

mod apply;
mod commands;
mod get;
mod output;
mod watch;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use rayfleet_proto::{
    ApplyServicesRequest, CreateTokenRequest, DeleteServiceRequest, MAX_MESSAGE_BYTES, ServiceRef,
    create_token_request::Subject, fleet_api_client::FleetApiClient,
};
use rayfleet_startup::{config, files, process, tls::Credentials};
use tonic::transport::Channel;

use crate::commands::{Cli, Command, Delete, Token, TokenOptions};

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
        Command::Apply { files, adopt, wait } => {
            let manifests = files.read()?;
            apply::apply(connect().await?, ApplyServicesRequest { manifests, namespace, adopt }, wait).await
        }
        Command::Get(options) => get::get(connect().await?, options, namespace).await,
        Command::Delete(Delete::Service { name, wait }) => {
            let mut client = connect().await?;
            let service = ServiceRef::new(&namespace, &name);
            client.delete_service(DeleteServiceRequest { namespace, name }).await?;
            output::line(format_args!("{service} is being deleted"))?;
            if wait.wait {
                watch::until_removed(client, &service, wait.deadline()).await?;
            }
            Ok(())
        }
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
