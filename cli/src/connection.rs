//! How the CLI finds the control plane, and says who it is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use rayfleet_startup::{
    config,
    connect::{self, Bearer},
    files,
    renewal::AddressOptions,
    tls::Credentials,
    token::JoinToken,
};
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::{commands::CredentialsOptions, output};

pub type Connection = InterceptedService<Channel, Bearer>;

#[derive(Args)]
pub struct Login {
    /// The admin.yaml that the control plane wrote, or a config from `rayfleet credentials --public`
    #[arg(long, global = true, value_name = "FILE", env = "RAYFLEET_CONFIG")]
    config: Option<PathBuf>,
    /// An API token, which needs no config, or an OIDC token
    #[arg(long, global = true, value_name = "TOKEN", env = "RAYFLEET_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    addresses: AddressOptions,
}

impl Login {
    fn config(&self) -> Result<(&Path, Credentials)> {
        let hint = "no config: pass --config or set RAYFLEET_CONFIG to the admin.yaml in the control plane's data \
            folder, or set RAYFLEET_TOKEN to an API token";
        let path = self.config.as_deref().context(hint)?;
        Ok((path, config::read(path)?))
    }

    fn reachable(&self, credentials: Credentials) -> Credentials {
        Credentials { addresses: self.addresses.before(&credentials.addresses), ..credentials }
    }

    pub async fn connect(&self) -> Result<Connection> {
        let api_token = self.token.as_ref().and_then(|token| token.parse::<JoinToken>().ok());
        let channel = match api_token.filter(|_| self.config.is_none()) {
            Some(token) => connect::pinned(&self.addresses.before(&token.addresses), &token.authority_pin).await?,
            None if self.token.is_some() => self.reachable(self.config()?.1.public()).connect().await?,
            None => self.reachable(self.config()?.1).connect().await?,
        };
        Ok(InterceptedService::new(channel, Bearer::new(self.token.as_deref())?))
    }

    pub async fn credentials(&self, options: CredentialsOptions) -> Result<()> {
        let (path, mut credentials) = self.config()?;
        if options.renew {
            credentials = self.reachable(credentials).renewed().await?;
            config::write(path, credentials.clone())?;
            output::line(path.display())?;
        }
        if let Some(path) = options.public {
            config::write(&path, credentials.public())?;
            output::line(path.display())?;
        }
        let Some(folder) = options.out else { return Ok(()) };
        files::create_private_dir(&folder)?;
        let Credentials { authority, certificate, key, .. } = credentials;
        for (name, pem) in [("ca.crt", authority), ("tls.crt", certificate), ("tls.key", key)] {
            if !pem.is_empty() {
                files::write_private(&folder.join(name), pem.as_bytes())?;
                output::line(folder.join(name).display())?;
            }
        }
        Ok(())
    }
}
