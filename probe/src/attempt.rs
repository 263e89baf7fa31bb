//! One probe.

use std::{io::ErrorKind, pin::pin, time::Duration};

use bytes::Bytes;
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{Address, Dialer, Health, Protocol, dialer::Stream};

/// Answered by Serve's proxy, so a busy replica does not delay it.
const PROBE_PATH: &str = "/-/healthz";
/// A probe that takes this long takes the copy out of use, although its answer is still awaited.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);
/// The copy's kernel takes a connection however busy Ray is. So that is overdue sooner: this long after three times
/// what it took last.
const CONNECT_SLACK: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// ENFILE and EMFILE.
const OUT_OF_FILES: [i32; 2] = [23, 24];

pub struct Target {
    dialer: Dialer,
    address: Address,
    connect_patience: Duration,
    has_warned: bool,
}

/// Nothing after the time-out.
async fn await_or_report<T>(step: impl Future<Output = T>, patience: Duration, mut report: impl FnMut()) -> Option<T> {
    let (mut step, mut patience) = (pin!(timeout(PROBE_TIMEOUT, step)), patience);
    loop {
        match timeout(patience, &mut step).await {
            Ok(finished) => return finished.ok(),
            Err(_) => report(),
        }
        patience = CONNECT_SLACK;
    }
}

impl Target {
    pub fn new(dialer: Dialer, address: Address) -> Self {
        Self { dialer, address, connect_patience: OVERDUE_AFTER, has_warned: false }
    }

    /// Returns what it found, and whether the copy itself answered with an error; or nothing if this machine has no
    /// port or file for it. `report` hears how things stand while it is overdue. Each probe opens its own connection,
    /// so that it follows the member's Service to the pods that it selects now.
    pub async fn probe(&mut self, mut report: impl FnMut(Health)) -> Option<(Health, bool)> {
        let started = Instant::now();
        let stream = match self.connect(&mut report).await {
            Ok(stream) => stream,
            Err(health) => return Some((health?, false)),
        };
        let mut answer = pin!(ask(stream, self.address.clone()));
        let late = async {
            report(Health::Ailing);
            // A copy that died just after it took the connection must not pass for a slow one.
            let health = self.connect(&mut report).await.err().flatten().filter(|it| *it == Health::Unreachable);
            if health.is_none() {
                report(Health::Ailing);
                await_or_report(std::future::pending::<()>(), CONNECT_SLACK, || report(Health::Ailing)).await;
            }
            health.unwrap_or(Health::Ailing)
        };
        let health = match timeout_at(started + OVERDUE_AFTER, &mut answer).await {
            Ok(health) => health,
            Err(_) => tokio::select! {
                biased;
                health = answer => health,
                health = late => return Some((health, false)),
            },
        };
        Some((health, health == Health::Ailing))
    }

    async fn connect(&mut self, mut report: impl FnMut(Health)) -> Result<Stream, Option<Health>> {
        let (started, connect) = (Instant::now(), self.dialer.connect(&self.address, Protocol::Http1));
        let outcome = await_or_report(connect, self.connect_patience, || report(Health::Unreachable)).await;
        let cause = match outcome.ok_or(Health::Unreachable)? {
            Ok(stream) => {
                self.connect_patience = OVERDUE_AFTER.min(3 * started.elapsed() + CONNECT_SLACK);
                return Ok(stream);
            }
            Err(cause) => cause,
        };
        if cause.kind() == ErrorKind::AddrNotAvailable
            || cause.raw_os_error().is_some_and(|code| OUT_OF_FILES.contains(&code))
        {
            return Err(None);
        }
        // A bad certificate, or an address that is not allowed, will not mend itself.
        let is_mistake = matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied);
        if is_mistake && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(address = %self.address, %cause, "cannot connect to a copy");
        }
        // No name service says nothing of the connections that are open.
        let is_refusing = matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound);
        Err(Some(if is_refusing { Health::Refusing } else { Health::Unreachable }))
    }
}

async fn ask(stream: Stream, address: Address) -> Health {
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
        let request = Request::get(PROBE_PATH)
            .header(header::HOST, address.authority().as_str())
            .header(header::CONNECTION, "close")
            .body(Empty::<Bytes>::new())
            .ok()?;
        let answer = async move { sender.send_request(request).await.map(|response| response.status()) };
        tokio::join!(answer, connection).0.ok()
    };
    match exchange.await {
        Some(status) if status.is_success() => Health::Answering,
        Some(_) => Health::Ailing,
        None => Health::Unreachable,
    }
}
