//! Makes one probe of an address.

use std::{
    future::pending,
    io::{self, ErrorKind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, future::ready, stream::FuturesUnordered};
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, timeout};

use crate::{Connection, Endpoint, Health, Protocol, dialer::is_out_of_files};

/// Answered by Serve's proxy, so a busy replica does not delay it.
const PROBE_PATH: &str = "/-/healthz";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often an overdue connection is reported again.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// While an answer is late, a connection is made this often.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
/// A Service sends each connection to any of its pods. So a failure stands only if this many more probes fail too.
const CONFIRMATIONS_OF_FAILURE: usize = 8;
/// Fewer, since the copy may be late because it is overloaded.
const CONFIRMATIONS_OF_LATENESS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finding {
    pub health: Health,
    /// The copy answered with an error, and was not just late.
    pub got_error: bool,
}

impl From<Health> for Finding {
    fn from(health: Health) -> Self {
        Self {
            health,
            got_error: false,
        }
    }
}

pub struct Target {
    pub endpoint: Arc<Endpoint>,
    has_warned: AtomicBool,
}

impl Target {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            has_warned: AtomicBool::new(false),
        }
    }

    /// Returns `None` if this machine has run out of ports or files. `report` gets the health so far while the probe
    /// is overdue. With `confirms`, further probes are made when this one is slow or fails, and any of them may pass.
    pub async fn probe(&self, confirms: bool, mut report: impl FnMut(Health)) -> Option<Finding> {
        let finding = match self.connect(&mut report).await {
            Ok(stream) => self.await_answer(stream, confirms, &mut report).await?,
            // Every one of its attempts went unanswered.
            Err(cause) if cause.kind() == ErrorKind::TimedOut => return Some(Health::Unreachable.into()),
            Err(cause) => self.classify_error(&cause)?.into(),
        };
        let was_late = finding == Health::Degraded.into();
        if confirms && finding.health != Health::Healthy && !was_late {
            let round_trip = self.endpoint.round_trip();
            let limit = round_trip.connect_overdue_after() + round_trip.answer_overdue_after();
            if timeout(limit, self.any_passes(CONFIRMATIONS_OF_FAILURE)).await == Ok(true) {
                return Some(Health::Healthy.into());
            }
        }
        Some(finding)
    }

    /// Each probe opens its own connection, so that it reaches the pods that would get a request now.
    async fn connect(&self, mut report: impl FnMut(Health)) -> io::Result<Connection> {
        let paths = self.endpoint.paths().await?;
        let mut connecting = pin!(self.endpoint.connector.connect_to_any(&paths));
        let mut overdue_after = self.endpoint.round_trip().connect_overdue_after();
        loop {
            match timeout(overdue_after, &mut connecting).await {
                Ok(outcome) => return outcome,
                Err(_) => report(Health::Unreachable),
            }
            overdue_after = REPORT_INTERVAL;
        }
    }

    async fn await_answer(&self, stream: Connection, confirms: bool, report: impl FnMut(Health)) -> Option<Finding> {
        let overdue_after = self.endpoint.round_trip().answer_overdue_after();
        let another_passes = async {
            sleep(overdue_after / 2).await;
            if !(confirms && self.any_passes(CONFIRMATIONS_OF_LATENESS).await) {
                pending::<()>().await;
            }
        };
        let given_up = async {
            sleep(overdue_after).await;
            self.watch_while_late(report).await
        };
        tokio::select! {
            biased;
            answer = self.ask(stream) => match answer {
                Ok(finding) => Some(finding),
                Err(cause) if cause.kind() == ErrorKind::TimedOut => Some(Health::Degraded.into()),
                Err(cause) => self.classify_error(&cause).map(Finding::from),
            },
            () = another_passes => Some(Health::Healthy.into()),
            health = given_up => Some(health.into()),
        }
    }

    async fn any_passes(&self, count: usize) -> bool {
        let probe = async |_| {
            let stream = self.endpoint.open().await.ok()?;
            Some(self.ask(stream).await.ok()?.health)
        };
        let probes: FuturesUnordered<_> = (0..count).map(probe).collect();
        probes.any(|health| ready(health == Some(Health::Healthy))).await
    }

    /// A copy that has died since it took the connection must not pass for a slow one.
    async fn watch_while_late(&self, mut report: impl FnMut(Health)) -> Health {
        let started = Instant::now();
        report(Health::Degraded);
        while started.elapsed() < ANSWER_TIMEOUT {
            if let Err(cause) = self.connect(&mut report).await
                && let Some(health) = self.classify_error(&cause)
            {
                return health;
            }
            report(Health::Degraded);
            sleep(RECONNECT_INTERVAL).await;
        }
        Health::Degraded
    }

    /// `None` if the fault is this machine's.
    fn classify_error(&self, cause: &io::Error) -> Option<Health> {
        if cause.kind() == ErrorKind::AddrNotAvailable || is_out_of_files(cause) {
            return None;
        }
        // A bad certificate, or an address that is not allowed, needs a person to fix it.
        let is_misconfigured = matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied);
        if is_misconfigured && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(address = %self.endpoint.address, %cause, "cannot connect to a copy");
        }
        // A name without an address says nothing about the connections that are already open.
        let is_refusing = matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound);
        Some(if is_refusing {
            Health::Refusing
        } else {
            Health::Unreachable
        })
    }

    /// Returns an error if the TLS handshake fails.
    async fn ask(&self, stream: Connection) -> io::Result<Finding> {
        let stream = self.endpoint.secure(stream, Protocol::Http1).await?;
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
            let request = Request::get(PROBE_PATH)
                .header(header::HOST, self.endpoint.address.authority().as_str())
                .header(header::USER_AGENT, rayfleet_startup::USER_AGENT)
                .header(header::CONNECTION, "close")
                .body(Empty::<Bytes>::new())
                .ok()?;
            let answer = async move { sender.send_request(request).await.map(|response| response.status()) };
            tokio::join!(answer, connection).0.ok()
        };
        Ok(match exchange.await {
            Some(status) if status.is_success() => Health::Healthy.into(),
            Some(_) => Finding {
                health: Health::Degraded,
                got_error: true,
            },
            None => Health::Unreachable.into(),
        })
    }
}
