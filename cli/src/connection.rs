//! How the CLI finds the control plane and authenticates to it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rayfleet_proto::{MAX_MESSAGE_BYTES, ServiceRef};
use rayfleet_startup::{
    config,
    connect::{self, Bearer},
    files,
    process::describe,
    renewal::AddressOptions,
    tls::Credentials,
    token::{self, JoinToken},
};
use tokio::time::timeout;
use tonic::{Status, body::Body, codegen::http, service::interceptor::InterceptedService, transport::Channel};
use tower::{ServiceExt, util::BoxCloneSyncService};

use crate::{
    Client,
    commands::CredentialsOptions,
    contexts::{self, Contexts},
    output,
};

type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
pub type Connection = InterceptedService<Transport, Bearer>;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalOptions {
    /// The admin.yaml that the control plane wrote, or a config from `rayfleet credentials --public`. Also $RAYFLEET_CONFIG
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// An API token, which needs no config, or an OIDC token. Also $RAYFLEET_TOKEN
    #[arg(long, global = true, value_name = "TOKEN")]
    token: Option<String>,
    /// A context from `rayfleet context list` [default: the current one, unless there is a config or an API token]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace of services that do not name one [default: the context's, or default]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// How long the control plane may take to begin each answer
    #[arg(long, global = true, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
    request_timeout: Duration,
    #[command(flatten)]
    addresses: AddressOptions,
}

impl GlobalOptions {
    /// Fills in what the flags leave open: from the context that `--context` names, or else from the environment and
    /// then from the current context.
    pub fn resolve(mut self) -> Result<Self> {
        if self.context.is_none() {
            let config = std::env::var_os("RAYFLEET_CONFIG").filter(|path| !path.is_empty());
            self.config = self.config.or(config.map(PathBuf::from));
            self.token = self.token.or_else(|| std::env::var("RAYFLEET_TOKEN").ok());
            // A script whose secret is missing must not go on as someone else, who may be the admin.
            ensure!(
                self.token.as_ref().is_none_or(|token| !token.trim().is_empty()),
                "the token is empty: set --token or RAYFLEET_TOKEN to a token, or unset it"
            );
            if self.config.is_some() || self.api_token()?.is_some() {
                return Ok(self);
            }
        }
        let contexts = Contexts::read()?;
        let Some(name) = self.context.as_ref().or(contexts.current.as_ref()) else {
            return Ok(self);
        };
        let contexts::Context {
            config,
            token,
            namespace,
        } = contexts.get(name)?.clone();
        Ok(Self {
            config: self.config.or(config),
            token: self.token.or(token),
            namespace: self.namespace.or(namespace),
            ..self
        })
    }

    /// For a command that makes no call, and so should not fail for its credentials.
    pub fn resolve_namespace(self) -> Result<Self> {
        let token = self.token.clone().or_else(|| std::env::var("RAYFLEET_TOKEN").ok());
        let rules_out_context = token.is_some_and(|it| it.trim().is_empty() || it.trim().starts_with(token::PREFIX));
        if rules_out_context && self.context.is_none() {
            return Ok(self);
        }
        self.resolve()
    }

    pub fn to_context(&self) -> Result<contexts::Context> {
        let config = self
            .config
            .as_ref()
            .map(|path| config::read(path).and_then(|_| Ok(std::path::absolute(path)?)))
            .transpose()?;
        Ok(contexts::Context {
            config,
            token: self.token.clone(),
            namespace: self.namespace.clone(),
        })
    }

    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// Parses a service's `NAME`, or its `NAMESPACE/NAME` as the CLI prints it.
    pub fn service(&self, name: &str) -> ServiceRef {
        match name.split_once('/') {
            Some((namespace, name)) => ServiceRef::new(namespace, name),
            None => ServiceRef::new(self.namespace(), name),
        }
    }

    pub async fn client(&self) -> Result<Client> {
        Ok(Client::new(self.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// `None` without a token, and for an OIDC token.
    fn api_token(&self) -> Result<Option<JoinToken>> {
        let token = self.token.as_ref().filter(|it| it.trim().starts_with(token::PREFIX));
        let damaged = "the API token is damaged or cut short: use the whole output of `rayfleet token create`";
        let parsed = token.map(|it| it.parse().map_err(|_| Status::unauthenticated(damaged)));
        Ok(parsed.transpose()?)
    }

    fn config(&self) -> Result<(&Path, Credentials)> {
        let hint = "no config: pass --config or set RAYFLEET_CONFIG to the admin.yaml in the control plane's data \
            folder, or set RAYFLEET_TOKEN to an API token, or use `rayfleet context`";
        let path = self.config.as_deref().context(hint)?;
        Ok((path, config::read(path)?))
    }

    fn with_addresses(&self, credentials: Credentials) -> Credentials {
        Credentials {
            addresses: self.addresses.before(&credentials.addresses),
            ..credentials
        }
    }

    pub async fn connect(&self) -> Result<Connection> {
        let channel = if self.config.is_none()
            && let Some(token) = self.api_token()?
        {
            connect::pinned(&self.addresses.before(&token.addresses), &token.authority_pin).await
        } else {
            let (_, credentials) = self.config()?;
            // With a bearer token, the config's client certificate is not sent.
            let credentials = if self.token.is_some() {
                credentials.public()
            } else {
                credentials
            };
            self.with_addresses(credentials).connect().await
        };
        let channel = channel.map_err(|error| Status::unavailable(describe(&error)))?;
        let transport = with_deadline(channel, self.request_timeout);
        Ok(InterceptedService::new(transport, Bearer::new(self.token.as_deref())?))
    }

    pub async fn credentials(&self, options: CredentialsOptions) -> Result<()> {
        let (path, mut credentials) = self.config()?;
        if options.renew {
            let credentials_to_renew = self.with_addresses(credentials);
            let renewed = timeout(self.request_timeout, credentials_to_renew.renewed()).await;
            credentials = renewed.map_err(|_| too_late(self.request_timeout))??;
            config::write(path, credentials.clone())?;
            output::line(path.display())?;
        }
        if options.print {
            output::write(&std::fs::read(path)?)?;
        }
        if let Some(path) = options.public {
            config::write(&path, credentials.public())?;
            output::line(path.display())?;
        }
        let Some(folder) = options.out else { return Ok(()) };
        files::create_private_dir(&folder)?;
        let Credentials {
            authority,
            certificate,
            key,
            ..
        } = credentials;
        for (name, pem) in [("ca.crt", authority), ("tls.crt", certificate), ("tls.key", key)] {
            if !pem.is_empty() {
                files::write_private(&folder.join(name), pem.as_bytes())?;
                output::line(folder.join(name).display())?;
            }
        }
        Ok(())
    }
}

fn too_late(limit: Duration) -> Status {
    Status::unavailable(format!(
        "the control plane has not answered in {limit:?}, though a change may still take effect. Look at its log, or \
        raise --request-timeout"
    ))
}

fn with_deadline(channel: Channel, limit: Duration) -> Transport {
    Transport::new(tower::service_fn(move |request| {
        let response = timeout(limit, channel.clone().oneshot(request));
        async move {
            let response = response.await.map_err(|_| too_late(limit))?;
            response.map_err(|error| connection_error(error.into()))
        }
    }))
}

/// The control plane refuses a certificate only after the handshake, so a client sees just a connection that ends.
fn connection_error(error: anyhow::Error) -> Status {
    Status::unavailable(format!(
        "the connection to the control plane failed ({}). Try again. If it is running and this goes on, it refuses the \
        config's certificate, which has expired or is from another CA: get a new admin.yaml, or use a token",
        describe(&error)
    ))
}
