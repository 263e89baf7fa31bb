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

use crate::{api::Settings, identity::Authority};

const RETRY_PERIOD: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(24 * 3600);

pub async fn keep_current(path: &Path, authority: &Authority, settings: &Settings) -> Infallible {
    let mut last_cause = None;
    // Kept from attempt to attempt, so that a disk which is full does not leave a trail of trusted keys.
    let mut new_key = None;
    loop {
        let cause = refresh(path, authority, settings, &mut new_key)
            .await
            .err()
            .map(|error| describe(&error));
        if cause.is_some() && cause != last_cause {
            tracing::warn!(path = %path.display(), cause, "cannot bring the CLI's config up to date");
        }
        sleep(if cause.is_some() { RETRY_PERIOD } else { PERIOD }).await;
        last_cause = cause;
    }
}

async fn refresh(path: &Path, authority: &Authority, settings: &Settings, new_key: &mut Option<KeyPair>) -> Result<()> {
    let here = Credentials {
        authority: authority.bundle.clone(),
        ..Credentials::default()
    };
    let channel = here.connect_directly(settings.listening).await?;
    if path.exists() {
        let saved = config::read(path)?;
        let newer = saved.renewed_through(channel).await?;
        return if saved.is_outdated_by(&newer) {
            config::write(path, newer)
        } else {
            Ok(())
        };
    }
    let key = match new_key {
        Some(key) => key,
        None => new_key.insert(KeyPair::generate()?),
    };
    let request = JoinRequest {
        secret: authority.replica_secret.clone(),
        certificate_request: join::signing_request(key)?,
        role: Role::Admin.as_str().to_owned(),
        cluster_id: String::new(),
    };
    let certificate = JoinApiClient::new(channel)
        .join(request)
        .await?
        .into_inner()
        .certificate;
    config::write(
        path,
        Credentials {
            addresses: settings.addresses.clone(),
            certificate,
            key: key.serialize_pem(),
            ..here
        },
    )?;
    tracing::info!(path = %path.display(), "wrote the CLI's config");
    Ok(())
}
