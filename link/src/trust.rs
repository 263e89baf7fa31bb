//! Mutual TLS between gateways and members, which needs no control plane.

use std::{
    collections::HashSet,
    future::pending,
    io::{self, ErrorKind},
    pin::Pin,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use rayfleet_startup::{
    caller::Caller,
    join::{Identity, Role},
    listen,
    tls::{self, Credentials},
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::Resumption,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::verifier::PeerVerifier;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Of each role. Every peer is sent the whole list, and a member keeps it in a Secret.
pub const MAX_REVOCATIONS: usize = 5000;
/// How long a connection may go on after a CA that may have signed for its peer has been retired.
const RETIRED_CA_GRACE: Duration = Duration::from_secs(600);

/// Adds the ids that were revoked `before`, since a store that is restored from a backup has forgotten the latest.
pub fn keep_revocations(newest: &mut Vec<String>, before: &[String]) {
    let known: HashSet<_> = newest.iter().cloned().collect();
    newest.extend(before.iter().filter(|id| !known.contains(*id)).cloned());
    newest.truncate(MAX_REVOCATIONS);
}

/// This program's certificate, and whom it accepts at the other end.
pub struct Trust {
    peer_role: Role,
    /// `None` until this program has joined the fleet.
    configs: watch::Sender<Option<(TlsConnector, TlsAcceptor)>>,
    /// The CAs, in PEM.
    authorities: watch::Sender<String>,
    revoked: watch::Sender<HashSet<String>>,
}

/// A connection whose other end has proved who it is.
pub struct Session<S> {
    pub stream: TlsStream<S>,
    pub peer: Caller,
    /// Resolves when one of the CAs that it was checked against is no longer trusted. It should be replaced then.
    pub outdated: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    /// Resolves when the peer is revoked, or the connection has been outdated for too long.
    pub revoked: Pin<Box<dyn Future<Output = io::Error> + Send + Sync>>,
}

impl Trust {
    pub fn new(peer_role: Role) -> Arc<Self> {
        Arc::new(Self {
            peer_role,
            configs: watch::Sender::default(),
            authorities: watch::Sender::default(),
            revoked: watch::Sender::default(),
        })
    }

    /// Connections that are open stay so.
    pub fn set_credentials(&self, credentials: &Credentials) -> Result<()> {
        let mut roots = RootCertStore::empty();
        for authority in CertificateDer::pem_slice_iter(credentials.authority.as_bytes()) {
            roots.add(authority?)?;
        }
        let (issued, _) = credentials.validity().context("the certificate cannot be read")?;
        let verifier = Arc::new(PeerVerifier {
            chain: WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?,
            role: self.peer_role,
            revoked: self.revoked.subscribe(),
            last_renewal: UnixTime::since_unix_epoch(issued.duration_since(UNIX_EPOCH)?),
        });
        let chain = vec![CertificateDer::from_pem_slice(credentials.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(credentials.key.as_bytes())?;

        // No session is resumed, since that would skip the check of the certificate.
        let mut client = ClientConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())?;
        client.resumption = Resumption::disabled();
        client.alpn_protocols = vec!["h2".into()];
        let mut server = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec!["h2".into()];
        self.configs
            .send_replace(Some((Arc::new(client).into(), Arc::new(server).into())));
        self.authorities.send_replace(credentials.authority.clone());
        Ok(())
    }

    /// Takes up each renewal, for as long as there can be one.
    pub async fn follow(&self, mut identity: watch::Receiver<Identity>) {
        while identity.changed().await.is_ok() {
            if let Err(error) = self.set_credentials(&identity.borrow().credentials) {
                tracing::error!(%error, "cannot use the renewed certificate");
            }
        }
    }

    /// Takes the ids of all revoked peers, and ends their connections.
    pub fn set_revoked(&self, ids: &[String]) {
        self.revoked.send_replace(ids.iter().cloned().collect());
    }

    fn configs(&self) -> io::Result<(TlsConnector, TlsAcceptor)> {
        let configs = self.configs.borrow().clone();
        configs.ok_or_else(|| io::Error::other("this program has not joined a fleet yet"))
    }

    /// `host` is only sent as the server name, for proxies that route by it.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S, host: &str) -> io::Result<Session<S>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let handshake = self.configs()?.0.connect(name, stream);
        self.session(timeout(HANDSHAKE_TIMEOUT, handshake).await??.into())
    }

    /// Like [`Self::connect`], and fails unless the peer is this member.
    pub async fn connect_to_member<S>(&self, stream: S, host: &str, member: &str) -> io::Result<Session<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let session = self.connect(stream, host).await?;
        if session.peer.name != member {
            let cause = format!("it is the member {}, and not {member}", session.peer.name);
            return Err(io::Error::new(ErrorKind::InvalidData, cause));
        }
        Ok(session)
    }

    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<Session<S>> {
        let handshake = self.configs()?.1.accept(stream).into_fallible();
        match timeout(HANDSHAKE_TIMEOUT, handshake).await? {
            Ok(stream) => self.session(stream.into()),
            Err((error, stream)) => {
                listen::close_after_alert(stream).await;
                Err(error)
            }
        }
    }

    fn session<S>(&self, stream: TlsStream<S>) -> io::Result<Session<S>> {
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let peer = certificate
            .and_then(|der| Caller::from_certificate(der))
            .ok_or(ErrorKind::InvalidData)?;
        let id = peer.id.clone();
        let is_listed = until(self.revoked.subscribe(), move |ids| ids.contains(&id));
        let outdated = self.until_a_ca_is_retired();
        let revoked = async {
            tokio::select! {
                () = is_listed => {}
                () = async { outdated.await; sleep(RETIRED_CA_GRACE).await } => {}
            }
            io::Error::new(ErrorKind::PermissionDenied, "the peer is no longer trusted")
        };
        Ok(Session {
            stream,
            peer,
            outdated: Box::pin(self.until_a_ca_is_retired()),
            revoked: Box::pin(revoked),
        })
    }

    fn until_a_ca_is_retired(&self) -> impl Future<Output = ()> + use<> {
        let before = self.authorities.borrow().clone();
        until(self.authorities.subscribe(), move |now| !now.contains(&before))
    }
}

async fn until<T>(mut values: watch::Receiver<T>, is_reached: impl FnMut(&T) -> bool) {
    if values.wait_for(is_reached).await.is_err() {
        pending().await
    }
}
