//! Keeps an identity's certificate, the CAs that it trusts and the control plane's addresses up to date.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use clap::Args;
use http::uri::Authority;
use rayfleet_proto::{RenewRequest, RenewResponse, join_api_client::JoinApiClient};
use rcgen::KeyPair;
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tonic::transport::Channel;

use crate::{
    connect::Patience,
    join::{self, Identity, IdentityStore},
    metrics,
    process::describe,
    tls::{CLOCK_SKEW, Credentials},
};

const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(600);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Default)]
pub struct AddressOptions {
    /// Try this address of the control plane before those that are known; may be repeated
    #[arg(long, global = true, value_name = "HOST:PORT", value_parser = host_and_port)]
    control_plane: Vec<Authority>,
}

pub fn host_and_port(text: &str) -> Result<Authority, &'static str> {
    text.parse()
        .ok()
        .filter(|it: &Authority| it.port().is_some() && !text.contains('@'))
        .ok_or("expected HOST:PORT")
}

impl AddressOptions {
    pub fn before(&self, known: &[String]) -> Vec<String> {
        self.control_plane
            .iter()
            .map(Authority::to_string)
            .chain(known.iter().cloned())
            .collect()
    }
}

pub(crate) async fn request_renewal(channel: Channel, request: RenewRequest) -> Result<RenewResponse> {
    let mut client = JoinApiClient::new(channel);
    let response = timeout(CALL_TIMEOUT, client.renew(request)).await;
    Ok(response.context("renewing the certificate")??.into_inner())
}

impl Credentials {
    /// Fetches a new certificate and the current CAs and addresses. The call presents no client certificate, so it
    /// works after that has expired. Credentials without a key get only the CAs and addresses.
    pub async fn renewed(&self) -> Result<Self> {
        self.renewed_through(self.public().connect().await?).await
    }

    pub async fn renewed_through(&self, channel: Channel) -> Result<Self> {
        let key = (!self.key.is_empty())
            .then(|| KeyPair::from_pem(&self.key))
            .transpose()?;
        let request = RenewRequest {
            certificate_request: key.iter().map(join::signing_request).collect::<Result<_>>()?,
            ..RenewRequest::default()
        };
        let RenewResponse {
            certificate,
            authority,
            addresses,
            ..
        } = request_renewal(channel, request).await?;
        Ok(Self {
            addresses,
            authority,
            certificate,
            key: self.key.clone(),
        })
    }

    /// When the certificate was issued, and its lifetime. `None` if it cannot be parsed.
    pub fn validity(&self) -> Option<(SystemTime, Duration)> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
        let validity = pem.parse_x509().ok()?.validity().clone();
        let time = |seconds: i64| Some(UNIX_EPOCH + Duration::from_secs(seconds.try_into().ok()?));
        let issued = time(validity.not_before.timestamp())? + CLOCK_SKEW;
        Some((
            issued,
            time(validity.not_after.timestamp())?.duration_since(issued).ok()?,
        ))
    }

    /// Renewal is due after a third of the lifetime, so that the rest can bridge an outage of the control plane.
    fn is_due_for_renewal(&self) -> bool {
        self.validity()
            .is_none_or(|(issued, lifetime)| SystemTime::now() >= issued + lifetime / 3)
    }

    /// Whether `newer` is worth saving: the certificate is due for renewal, or anything else has changed.
    pub fn is_outdated_by(&self, newer: &Self) -> bool {
        self.is_due_for_renewal()
            || self.key != newer.key
            || self.authority != newer.authority
            || self.addresses != newer.addresses
    }
}

pub struct CertificateRenewer<S> {
    store: S,
    pub identity: watch::Sender<Identity>,
    options: AddressOptions,
    is_unsaved: AtomicBool,
    /// Held while the identity is changed or saved, so that no older one is written over a newer one.
    turn: Mutex<()>,
    patience: Patience,
}

impl<S: IdentityStore> CertificateRenewer<S> {
    pub fn new(store: S, identity: Identity, options: AddressOptions) -> Self {
        Self {
            store,
            identity: watch::Sender::new(identity),
            options,
            is_unsaved: AtomicBool::new(false),
            turn: Mutex::new(()),
            patience: Patience::default(),
        }
    }

    pub fn credentials(&self) -> Credentials {
        let credentials = self.identity.borrow().credentials.clone();
        Credentials {
            addresses: self.options.before(&credentials.addresses),
            ..credentials
        }
    }

    /// Renews, and then connects. The control plane closes every connection when its CAs or addresses change, so a
    /// reconnect may need the new ones.
    pub async fn connect(&self) -> Result<Channel> {
        self.renew().await?;
        let channel = self.credentials().connect_with(&self.patience).await?;
        self.patience.reset();
        Ok(channel)
    }

    async fn renew(&self) -> Result<()> {
        let channel = self.credentials().public().connect_with(&self.patience).await?;
        let _turn = self.turn.lock().await;
        let mut identity = self.identity.borrow().clone();
        if identity.credentials.is_due_for_renewal() && identity.spare_keys.next.is_none() {
            identity = self.with_next_key(identity).await?;
        }
        let newer = identity.renewed(channel).await?;
        if identity.credentials.is_outdated_by(&newer.credentials) {
            tracing::info!(addresses = ?newer.credentials.addresses, "renewed the certificate");
            self.is_unsaved.store(true, Ordering::Relaxed);
            self.identity.send_replace(newer);
        }
        Ok(())
    }

    /// If the next key cannot be saved, the present one has to do for another lifetime.
    async fn with_next_key(&self, identity: Identity) -> Result<Identity> {
        let mut prepared = identity.clone();
        prepared.spare_keys.next = Some(KeyPair::generate()?.serialize_pem());
        if self.save(prepared.clone()).await.is_err() {
            return Ok(identity);
        }
        self.identity.send_replace(prepared.clone());
        Ok(prepared)
    }

    async fn save(&self, identity: Identity) -> Result<()> {
        let saved = timeout(CALL_TIMEOUT, join::save(&self.store, identity)).await;
        saved.context("saving")?
    }

    /// Takes up what another replica has saved in the same store.
    pub async fn reload(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        if let Some(saved) = join::load(&self.store).await? {
            self.is_unsaved.store(false, Ordering::Relaxed);
            self.identity.send_replace(saved);
        }
        Ok(())
    }

    /// Renews the certificate when it is due, and saves it, forever. A renewal that cannot be saved is still used.
    pub async fn refresh_periodically(&self) -> Infallible {
        let mut changes = self.identity.subscribe();
        loop {
            if let Err(error) = self.renew_and_save(&mut changes).await {
                tracing::warn!(
                    cause = describe(&error),
                    "cannot renew or save the certificate; trying again"
                );
            }
            metrics::record_certificate_expiry("identity", &changes.borrow().credentials.certificate);
            let lifetime = changes
                .borrow()
                .credentials
                .validity()
                .map_or(Duration::ZERO, |(_, lifetime)| lifetime);
            let _ = timeout(
                (lifetime / 10).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL),
                changes.changed(),
            )
            .await;
        }
    }

    async fn renew_and_save(&self, changes: &mut watch::Receiver<Identity>) -> Result<()> {
        let renewed = if self.credentials().is_due_for_renewal() {
            self.renew().await
        } else {
            Ok(())
        };
        let _turn = self.turn.lock().await;
        let identity = changes.borrow_and_update().clone();
        if self.is_unsaved.swap(false, Ordering::Relaxed) {
            let saved = self.save(identity).await;
            saved.inspect_err(|_| self.is_unsaved.store(true, Ordering::Relaxed))?;
        }
        renewed
    }
}
