//! One address, with what has been learned about the way there.

use std::{collections::HashSet, io, net::SocketAddr};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use crate::{Address, Dialer, Protocol, dialer::Stream, resolver::Resolver, round_trip::RoundTrip};

/// A connection is tried this often, so that neither a lost packet nor one dead pod behind a Service holds it up.
pub(crate) const ATTEMPTS: u32 = 5;
/// No more of a name's addresses are tried for one connection.
const MAX_TARGETS: usize = 16;

pub struct Endpoint {
    pub address: Address,
    dialer: Dialer,
    resolver: Resolver,
    round_trip: Mutex<RoundTrip>,
}

impl Endpoint {
    pub fn new(dialer: Dialer, address: Address) -> Self {
        let (host, port) = address.host_and_port();
        Self {
            resolver: Resolver::new(host, port),
            address,
            dialer,
            round_trip: Mutex::default(),
        }
    }

    pub async fn connect(&self, protocol: Protocol) -> io::Result<Stream> {
        self.secure(self.connect_tcp().await?, protocol).await
    }

    pub async fn connect_tcp(&self) -> io::Result<TcpStream> {
        self.connect_to_any(&self.resolve().await?).await
    }

    pub(crate) fn round_trip(&self) -> RoundTrip {
        *self.round_trip.lock()
    }

    pub(crate) async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut targets = self.resolver.addresses().await?;
        targets.truncate(MAX_TARGETS);
        Ok(targets)
    }

    /// Takes the targets in turn. Fails once each of them has refused an attempt.
    pub(crate) async fn connect_to_any(&self, targets: &[SocketAddr]) -> io::Result<TcpStream> {
        let round_trip = self.round_trip();
        let attempt = async |(&target, number): (&SocketAddr, u32)| {
            if number > 0 {
                sleep(round_trip.attempt_delay(number)).await;
            }
            let started = Instant::now();
            let stream = self.dialer.connect_tcp(target).await.map_err(|cause| (target, cause))?;
            self.round_trip.lock().record(started.elapsed());
            Ok(stream)
        };
        let turns = targets.iter().cycle().take(targets.len().max(ATTEMPTS as usize));
        let mut attempts = FuturesUnordered::new();
        for turn in turns.zip(0..) {
            attempts.push(attempt(turn));
        }
        let first_success = async {
            let mut refused = HashSet::new();
            while let Some(outcome) = attempts.next().await {
                match outcome {
                    Ok(stream) => return Ok(stream),
                    Err((target, cause)) => {
                        refused.insert(target);
                        if targets.iter().all(|target| refused.contains(target)) {
                            return Err(cause);
                        }
                    }
                }
            }
            Err(io::ErrorKind::NotFound.into())
        };
        timeout(round_trip.connect_timeout(), first_success).await?
    }

    pub(crate) async fn secure(&self, stream: TcpStream, protocol: Protocol) -> io::Result<Stream> {
        let handshake = self.dialer.secure(stream, &self.address, protocol);
        timeout(self.round_trip().handshake_timeout(), handshake).await?
    }
}

#[cfg(test)]
mod tests {
    use std::{io::ErrorKind, pin::pin, time::Duration};

    use socket2::{SockFilter, SockRef};
    use tokio::net::TcpListener;

    use super::*;
    use crate::DialOptions;

    /// The instruction "return 0".
    const DROP_ALL: SockFilter = SockFilter::new(6, 0, 0, 0);

    fn endpoint(host: &str, listener: &TcpListener, allow_loopback: bool) -> Endpoint {
        let options = DialOptions {
            allow_loopback,
            copy_ca: None,
        };
        let address = format!("http://{host}:{}", listener.local_addr().unwrap().port());
        Endpoint::new(Dialer::new(&options).unwrap(), address.parse().unwrap())
    }

    #[tokio::test]
    async fn a_name_that_resolves_to_loopback_is_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let refusal = endpoint("localhost", &listener, false).connect_tcp().await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
        endpoint("localhost", &listener, true).connect_tcp().await.unwrap();
    }

    #[tokio::test]
    async fn an_address_that_refuses_at_once_does_not_hide_one_that_is_slow() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = endpoint("127.0.0.1", &listener, true);
        let good = listener.local_addr().unwrap();
        let targets = [([127, 0, 0, 2], good.port()).into(), good];
        let socket = SockRef::from(&listener);
        socket.attach_filter(&[DROP_ALL]).unwrap();
        let mut connecting = pin!(endpoint.connect_to_any(&targets));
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
        let mut connecting = pin!(endpoint.connect_tcp());
        let before_the_last = (delay(ATTEMPTS - 2) + delay(ATTEMPTS - 1)) / 2;
        assert!(timeout(before_the_last, &mut connecting).await.is_err());
        socket.detach_filter().unwrap();
        tokio::time::resume();
        let overdue_after = endpoint.round_trip().connect_overdue_after();
        assert!(matches!(timeout(overdue_after, connecting).await, Ok(Ok(_))));
    }
}
