//! Opens connections to copies.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use rayfleet_link::LinkStatus;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use crate::{Address, Connection, Links, Scheme};

const KEEP_ALIVE: Duration = Duration::from_secs(3);
/// When one of a copy's nodes dies, its probes reach the others. Only TCP can tell that this peer is gone.
#[cfg(target_os = "linux")]
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(30);

pub type Stream = Either<Connection, Box<TlsStream<Connection>>>;

#[derive(Args, Default)]
pub struct DialOptions {
    /// Connect to copies at loopback addresses, for a fleet on one machine
    #[arg(long)]
    pub allow_loopback: bool,
    /// Trust only the CAs in this PEM file for copies at https addresses [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub copy_ca: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    Http1,
    Http2,
}

/// Connects to the addresses that members report. A member must not be able to point one at the dialling machine
/// itself, or at the link-local range where clouds serve credentials.
#[derive(Clone)]
pub struct Dialer {
    allow_loopback: bool,
    /// By [`Protocol`].
    tls: [TlsConnector; 2],
    pub links: Arc<Links>,
}

/// `None` unless the stream passes through a member ingress.
pub fn link_status(stream: &Stream) -> Option<LinkStatus> {
    match stream {
        Either::Left(Either::Right(stream)) => Some(stream.link.clone()),
        _ => None,
    }
}

/// Whether the error is ENFILE or EMFILE.
pub fn is_out_of_files(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(23 | 24))
}

impl Dialer {
    pub fn new(options: &DialOptions) -> Result<Self> {
        let config = rayfleet_startup::tls::external_client_config(options.copy_ca.as_deref()).context("--copy-ca")?;
        let tls = ["http/1.1", "h2"].map(|protocol| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.into()];
            TlsConnector::from(Arc::new(config))
        });
        Ok(Self {
            allow_loopback: options.allow_loopback,
            tls,
            links: Links::new(),
        })
    }

    pub(crate) async fn secure(&self, stream: Connection, address: &Address, protocol: Protocol) -> io::Result<Stream> {
        if address.scheme() != Scheme::Https {
            return Ok(Either::Left(stream));
        }
        let name = ServerName::try_from(address.host_and_port().0.to_owned()).map_err(io::Error::other)?;
        let handshake = self.tls[protocol as usize].connect(name, stream);
        Ok(Either::Right(Box::new(Box::pin(handshake).await?)))
    }

    /// It takes an IP address, so that DNS cannot slip past the check.
    pub(crate) async fn connect_tcp(&self, target: SocketAddr) -> io::Result<TcpStream> {
        if !self.allows(target.ip()) {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "it is a loopback or link-local address",
            ));
        }
        let stream = TcpStream::connect(target).await?;
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE).with_interval(KEEP_ALIVE))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(TCP_USER_TIMEOUT))?;
        Ok(stream)
    }

    pub(crate) fn allows(&self, ip: IpAddr) -> bool {
        match ip.to_canonical() {
            // Linux treats the unspecified address as loopback.
            ip if ip.is_loopback() || ip.is_unspecified() => self.allow_loopback,
            IpAddr::V4(ip) => !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dialer(allow_loopback: bool) -> Dialer {
        Dialer::new(&DialOptions {
            allow_loopback,
            copy_ca: None,
        })
        .unwrap()
    }

    #[test]
    fn link_local_is_never_allowed_and_loopback_only_on_request() {
        let dialers = [false, true].map(dialer);
        let allows = |allow_loopback: bool, ip: &str| dialers[usize::from(allow_loopback)].allows(ip.parse().unwrap());
        for ip in ["169.254.0.1", "::ffff:169.254.0.1", "fe80::1"] {
            assert!(!allows(true, ip), "{ip}");
        }
        for ip in ["127.0.0.1", "127.8.8.8", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1"] {
            assert!(!allows(false, ip) && allows(true, ip), "{ip}");
        }
        assert!(allows(false, "192.0.2.1"));
    }
}
