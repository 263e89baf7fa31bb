//! The addresses that members report, and which of them may be dialled.

use std::{
    fmt,
    io::{self, ErrorKind},
    net::IpAddr,
    str::FromStr,
    time::Duration,
};

use http::{Uri, uri::Authority};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

const MAX_ADDRESS_BYTES: usize = 300;
/// Long enough for one lost SYN to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

const KEEP_ALIVE: Duration = Duration::from_secs(3);
/// When one of a copy's nodes dies, its probes reach the others. Only TCP can tell that this peer is gone.
#[cfg(target_os = "linux")]
const DEAD_PEER_AFTER: Duration = Duration::from_secs(30);

/// A copy's address: `http://HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Authority);

#[derive(Debug, thiserror::Error)]
#[error("a copy's address must look like http://HOST:PORT")]
pub struct AddressError;

impl Address {
    pub fn authority(&self) -> &Authority {
        &self.0
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let uri: Uri = text.parse().map_err(|_| AddressError)?;
        let authority = uri.authority().ok_or(AddressError)?;
        let is_plain = text.len() <= MAX_ADDRESS_BYTES
            && text.strip_prefix("http://") == Some(authority.as_str())
            && authority.port_u16().is_some()
            && !text.contains('@');
        is_plain.then(|| Self(authority.clone())).ok_or(AddressError)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.0)
    }
}

/// Opens connections to copies. A member chooses the address, so it must not be able to point one at the
/// dialling machine itself, or at the link-local range where clouds serve credentials.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialer {
    pub allow_loopback: bool,
}

impl Dialer {
    pub async fn connect(self, address: &Address) -> io::Result<TcpStream> {
        let connect = async {
            let mut outcome = Err(io::Error::new(ErrorKind::NotFound, "the name has no address"));
            // Checked after resolving, and dialled by IP, so that DNS cannot slip past the check.
            for target in lookup_host(address.0.as_str()).await? {
                outcome = if self.allows(target.ip()) {
                    TcpStream::connect(target).await
                } else {
                    Err(io::Error::new(ErrorKind::PermissionDenied, "it is a loopback or link-local address"))
                };
                if outcome.is_ok() {
                    break;
                }
            }
            outcome
        };
        let stream = timeout(CONNECT_TIMEOUT, connect).await??;
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE).with_interval(KEEP_ALIVE))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(DEAD_PEER_AFTER))?;
        Ok(stream)
    }

    fn allows(self, ip: IpAddr) -> bool {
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

    #[test]
    fn only_a_plain_host_and_port_is_an_address() {
        for good in ["http://10.0.0.1:8000", "http://[fd00::1]:80", "http://serve.example.com:30080"] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in ["", "host:80", "http://host", "https://host:443", "http://host:80/path", "http://user@host:80"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }

    #[test]
    fn link_local_is_never_allowed_and_loopback_only_on_request() {
        let allows = |allow_loopback, ip: &str| Dialer { allow_loopback }.allows(ip.parse().unwrap());
        for ip in ["169.254.0.1", "::ffff:169.254.0.1", "fe80::1"] {
            assert!(!allows(true, ip), "{ip}");
        }
        for ip in ["127.0.0.1", "127.8.8.8", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1"] {
            assert!(!allows(false, ip) && allows(true, ip), "{ip}");
        }
        assert!(allows(false, "192.0.2.1"));
    }

    #[tokio::test]
    async fn a_name_that_resolves_to_loopback_is_refused() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://localhost:{}", listener.local_addr().unwrap().port()).parse().unwrap();
        assert_eq!(Dialer::default().connect(&address).await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        Dialer { allow_loopback: true }.connect(&address).await.unwrap();
    }
}
