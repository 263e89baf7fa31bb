//! One address, with what has been learned about the way there.

use std::{io, net::SocketAddr, sync::Arc};

use rayfleet_link as link;
use tokio::time::timeout;

use crate::{
    Address, Connection, Connector, Dialer, Path, Protocol, dialer::Stream, links::MemberLinks, resolver::Resolver,
    round_trip::RoundTrip,
};

/// What an address is meant to lead to. A member ingress is asked for it by name.
pub struct Destination<'a> {
    pub member: &'a str,
    pub target: link::Target,
}

pub struct Endpoint {
    pub address: Address,
    pub(crate) connector: Connector,
    way: Way,
}

enum Way {
    Direct(Resolver),
    ThroughIngress(MemberLinks, Arc<link::Target>),
}

impl Endpoint {
    pub fn new(dialer: Dialer, address: Address, destination: Destination<'_>) -> Self {
        match dialer.links.to_member(&dialer, destination.member, &address) {
            Some(links) => Self {
                way: Way::ThroughIngress(links, destination.target.into()),
                connector: Connector::new(dialer),
                address,
            },
            None => Self::direct(dialer, address),
        }
    }

    /// Connects to the address's host and port, whatever its scheme.
    pub fn direct(dialer: Dialer, address: Address) -> Self {
        let (host, port) = address.host_and_port();
        Self {
            way: Way::Direct(Resolver::new(host, port)),
            connector: Connector::new(dialer),
            address,
        }
    }

    /// A connection that is ready for HTTP.
    pub async fn connect(&self, protocol: Protocol) -> io::Result<Stream> {
        self.secure(self.open().await?, protocol).await
    }

    /// A connection without the TLS that an `https` address calls for.
    pub async fn open(&self) -> io::Result<Connection> {
        self.connector.connect_to_any(&self.paths().await?).await
    }

    /// What a direct address resolves to, without what the dialer refuses.
    pub async fn resolved(&self) -> io::Result<Vec<SocketAddr>> {
        let Way::Direct(resolver) = &self.way else {
            return Ok(Vec::new());
        };
        let mut addresses = resolver.addresses().await?;
        addresses.retain(|address| self.connector.dialer.allows(address.ip()));
        Ok(addresses)
    }

    pub(crate) fn round_trip(&self) -> RoundTrip {
        self.connector.round_trip()
    }

    pub(crate) async fn paths(&self) -> io::Result<Vec<Path>> {
        Ok(match &self.way {
            Way::Direct(resolver) => resolver.addresses().await?.into_iter().map(Path::Socket).collect(),
            Way::ThroughIngress(member, target) => {
                let links = member.set().links().await?.into_iter();
                links.map(|link| Path::Link(link, target.clone())).collect()
            }
        })
    }

    pub(crate) async fn secure(&self, connection: Connection, protocol: Protocol) -> io::Result<Stream> {
        let handshake = self.connector.dialer.secure(connection, &self.address, protocol);
        timeout(self.round_trip().handshake_timeout(), handshake).await?
    }
}

#[cfg(test)]
mod tests {
    use std::{io::ErrorKind, pin::pin, time::Duration};

    use socket2::{SockFilter, SockRef};
    use tokio::net::TcpListener;

    use super::*;
    use crate::{DialOptions, connector::ATTEMPTS};

    /// The instruction "return 0".
    const DROP_ALL: SockFilter = SockFilter::new(6, 0, 0, 0);

    fn endpoint(host: &str, listener: &TcpListener, allow_loopback: bool) -> Endpoint {
        let options = DialOptions {
            allow_loopback,
            copy_ca: None,
        };
        let address = format!("http://{host}:{}", listener.local_addr().unwrap().port());
        Endpoint::direct(Dialer::new(&options).unwrap(), address.parse().unwrap())
    }

    #[tokio::test]
    async fn a_name_that_resolves_to_loopback_is_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let refusal = endpoint("localhost", &listener, false).open().await.err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
        endpoint("localhost", &listener, true).open().await.unwrap();
    }

    #[tokio::test]
    async fn an_address_that_refuses_at_once_does_not_hide_one_that_is_slow() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = endpoint("127.0.0.1", &listener, true);
        let good = listener.local_addr().unwrap();
        let targets = [([127, 0, 0, 2], good.port()).into(), good].map(Path::Socket);
        let socket = SockRef::from(&listener);
        socket.attach_filter(&[DROP_ALL]).unwrap();
        let mut connecting = pin!(endpoint.connector.connect_to_any(&targets));
        let after_the_second_refusal = endpoint.round_trip().attempt_delay(2) + Duration::from_millis(20);
        assert!(timeout(after_the_second_refusal, &mut connecting).await.is_err());
        socket.detach_filter().unwrap();
        connecting.await.unwrap();
    }

    /// The clock is paused, so the kernel never gets to repeat a packet itself.
    #[tokio::test(start_paused = true)]
    async fn a_connection_is_made_although_all_attempts_but_the_last_are_lost() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = endpoint("127.0.0.1", &listener, true);
        let socket = SockRef::from(&listener);
        socket.attach_filter(&[DROP_ALL]).unwrap();
        let delay = |number| endpoint.round_trip().attempt_delay(number);
        let mut connecting = pin!(endpoint.open());
        let before_the_last = (delay(ATTEMPTS - 2) + delay(ATTEMPTS - 1)) / 2;
        assert!(timeout(before_the_last, &mut connecting).await.is_err());
        socket.detach_filter().unwrap();
        tokio::time::resume();
        let overdue_after = endpoint.round_trip().connect_overdue_after();
        assert!(matches!(timeout(overdue_after, connecting).await, Ok(Ok(_))));
    }
}
