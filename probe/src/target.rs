//! Makes one probe of an address.

use std::{
    io::{self, ErrorKind},
    pin::pin,
    time::Duration,
};

use bytes::Bytes;
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use crate::{
    Address, Dialer, Health, Protocol,
    dialer::{Stream, is_out_of_files},
};

/// Answered by Serve's proxy, so a busy replica does not delay it.
const PROBE_PATH: &str = "/-/healthz";
/// A probe that takes this long takes the copy out of use, although its answer is still awaited.
pub const OVERDUE_AFTER: Duration = Duration::from_millis(500);
/// The copy's kernel accepts a connection however busy Ray is, so a connection is overdue sooner than an answer:
/// after three times what the last one took, plus this.
const CONNECT_SLACK: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Target {
    dialer: Dialer,
    pub address: Address,
    connect_overdue_after: Duration,
    has_warned: bool,
}

/// Calls `report` repeatedly once `step` is overdue. Returns `None` after [`CONNECT_TIMEOUT`].
async fn report_while_overdue<T>(
    step: impl Future<Output = T>,
    mut overdue_after: Duration,
    mut report: impl FnMut(),
) -> Option<T> {
    let mut step = pin!(timeout(CONNECT_TIMEOUT, step));
    loop {
        match timeout(overdue_after, &mut step).await {
            Ok(finished) => return finished.ok(),
            Err(_) => report(),
        }
        overdue_after = CONNECT_SLACK;
    }
}

impl Target {
    pub fn new(dialer: Dialer, address: Address) -> Self {
        Self {
            dialer,
            address,
            connect_overdue_after: OVERDUE_AFTER,
            has_warned: false,
        }
    }

    /// Returns the copy's health and whether it answered with an error, or `None` if this machine has run out of
    /// ports or files. `report` gets the health so far while the probe is overdue. Each probe opens its own
    /// connection, so that it reaches the pods that the member's Service selects now.
    pub async fn probe(&mut self, mut report: impl FnMut(Health)) -> Option<(Health, bool)> {
        let stream = match self.connect(&mut report).await {
            Ok(stream) => stream,
            Err(health) => return Some((health?, false)),
        };
        let dialer = self.dialer.clone();
        let address = self.address.clone();
        let mut answer =
            pin!(async { Ok(get_health(dialer.secure(stream, &address, Protocol::Http1).await?, &address).await) });
        let answered = match timeout(OVERDUE_AFTER, &mut answer).await {
            Ok(answered) => answered,
            Err(_) => tokio::select! {
                biased;
                answered = answer => answered,
                health = self.watch_while_late(&mut report) => return Some((health, false)),
            },
        };
        match answered {
            Ok(health) => Some((health, health == Health::Degraded)),
            Err::<_, io::Error>(cause) if cause.kind() == ErrorKind::TimedOut => Some((Health::Degraded, false)),
            Err(cause) => Some((self.classify_error(&cause)?, false)),
        }
    }

    /// A copy that has died since it took the connection must not pass for a slow one.
    async fn watch_while_late(&mut self, mut report: impl FnMut(Health)) -> Health {
        let started = Instant::now();
        report(Health::Degraded);
        while started.elapsed() < ANSWER_TIMEOUT {
            if let Err(Some(health)) = self.connect(&mut report).await {
                return health;
            }
            report(Health::Degraded);
            sleep(OVERDUE_AFTER).await;
        }
        Health::Degraded
    }

    async fn connect(&mut self, mut report: impl FnMut(Health)) -> Result<TcpStream, Option<Health>> {
        let started = Instant::now();
        let (host, port) = self.address.host_and_port();
        // The kernel would repeat a lost packet only after a second, which counts as a failure.
        let repeat = async {
            sleep(self.connect_overdue_after / 2).await;
            self.dialer.connect_tcp(host, port).await
        };
        let either = async {
            tokio::select! {
                outcome = self.dialer.connect_tcp(host, port) => outcome,
                Ok(stream) = repeat => Ok(stream),
            }
        };
        let outcome = report_while_overdue(either, self.connect_overdue_after, || report(Health::Unreachable)).await;
        let stream = outcome
            .ok_or(Health::Unreachable)?
            .map_err(|cause| self.classify_error(&cause))?;
        self.connect_overdue_after = OVERDUE_AFTER.min(3 * started.elapsed() + CONNECT_SLACK);
        Ok(stream)
    }

    /// `None` if the fault is this machine's.
    fn classify_error(&mut self, cause: &io::Error) -> Option<Health> {
        if cause.kind() == ErrorKind::AddrNotAvailable || is_out_of_files(cause) {
            return None;
        }
        // A bad certificate, or an address that is not allowed, needs a person to fix it.
        let is_misconfigured = matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied);
        if is_misconfigured && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(address = %self.address, %cause, "cannot connect to a copy");
        }
        // A failed DNS lookup says nothing about the connections that are already open.
        let is_refusing = matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound);
        Some(if is_refusing {
            Health::Refusing
        } else {
            Health::Unreachable
        })
    }
}

async fn get_health(stream: Stream, address: &Address) -> Health {
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
        let request = Request::get(PROBE_PATH)
            .header(header::HOST, address.authority().as_str())
            .header(header::USER_AGENT, rayfleet_startup::USER_AGENT)
            .header(header::CONNECTION, "close")
            .body(Empty::<Bytes>::new())
            .ok()?;
        let answer = async move { sender.send_request(request).await.map(|response| response.status()) };
        tokio::join!(answer, connection).0.ok()
    };
    match exchange.await {
        Some(status) if status.is_success() => Health::Healthy,
        Some(_) => Health::Degraded,
        None => Health::Unreachable,
    }
}

#[cfg(test)]
mod tests {
    use socket2::{SockFilter, SockRef};
    use tokio::net::TcpListener;

    use super::*;
    use crate::DialOptions;

    /// The clock is paused, so the kernel never gets to repeat the packet itself.
    #[tokio::test(start_paused = true)]
    async fn a_lost_packet_is_sent_again_before_the_copy_is_reported() {
        const RETURN: u16 = 6;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let dialer = Dialer::new(&DialOptions {
            allow_loopback: true,
            copy_ca: None,
        })
        .unwrap();
        let mut target = Target::new(
            dialer,
            format!("http://{}", listener.local_addr().unwrap()).parse().unwrap(),
        );
        SockRef::from(&listener)
            .attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])
            .unwrap();
        let mut connecting = pin!(target.connect(|health| panic!("it was reported as {health:?}")));
        assert!(timeout(OVERDUE_AFTER / 4, &mut connecting).await.is_err());
        SockRef::from(&listener).detach_filter().unwrap();
        sleep(OVERDUE_AFTER / 2).await;
        tokio::time::resume();
        assert!(connecting.await.is_ok());
    }
}
