//! The `admin.yaml` in a replica's data folder. The replica gets its certificate as any other client would.

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use rayfleet_proto::{JoinRequest, join_api_client::JoinApiClient};
use rayfleet_startup::{
    config,
    join::{self, Role},
    process::describe,
    tls::Credentials,
};
use rcgen::KeyPair;
use tokio::time::sleep;

use crate::{access::Authority, api::Settings};

const RETRY_PERIOD: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(24 * 3600);

pub async fn keep(path: &Path, authority: &Authority, settings: &Settings) -> Infallible {
    let mut complaint = None;
    loop {
        let cause = refresh(path, authority, settings).await.err().map(|error| describe(&error));
        if cause.is_some() && cause != complaint {
            tracing::warn!(path = %path.display(), cause, "cannot bring the CLI's config up to date");
        }
        sleep(if cause.is_some() { RETRY_PERIOD } else { PERIOD }).await;
        complaint = cause;
    }
}

async fn refresh(path: &Path, authority: &Authority, settings: &Settings) -> Result<()> {
    let here = Credentials {
        addresses: vec![settings.own_address.clone()],
        authority: authority.bundle.clone(),
        ..Credentials::default()
    };
    if path.exists() {
        let saved = config::read(path)?;
        let newer = Credentials { key: saved.key.clone(), ..here }.renewed().await?;
        return if saved.is_outdated_by(&newer) { config::write(path, newer) } else { Ok(()) };
    }
    let key = KeyPair::generate()?;
    let request = JoinRequest {
        secret: authority.replica_secret.clone(),
        certificate_request: join::signing_request(&key)?,
        role: Role::Admin.as_str().to_owned(),
        cluster_id: String::new(),
    };
    let certificate = JoinApiClient::new(here.connect().await?).join(request).await?.into_inner().certificate;
    config::write(
        path,
        Credentials { addresses: settings.addresses.clone(), certificate, key: key.serialize_pem(), ..here },
    )?;
    tracing::info!(path = %path.display(), "wrote the CLI's config");
    Ok(())
}
