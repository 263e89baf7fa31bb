//! Probes one address again and again, and publishes what that shows.

use std::{
    io::ErrorKind,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{Address, Dialer, Protocol};

/// Answered by Serve's proxy, so a busy replica does not delay it.
const PROBE_PATH: &str = "/-/healthz";
const FAST_PERIOD: Duration = Duration::from_millis(200);
const IDLE_PERIOD: Duration = Duration::from_secs(2);
/// A probe that takes this long takes the copy out of use, although its answer is still awaited.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Others are told only of a fault that lasts, because they act on it at a higher cost than a re-sent request.
const FAILING_AFTER: Duration = Duration::from_millis(900);

/// ENFILE and EMFILE.
const OUT_OF_FILES: [i32; 2] = [23, 24];

/// What the latest probe found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Untried,
    Answering,
    /// It takes connections, but its answer is late or is an error.
    Ailing,
    /// No new connection can be made, but those that are open may still work.
    Refusing,
    Unreachable,
}

impl Health {
    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Untried | Self::Answering)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Liveness {
    pub health: Health,
    /// It is ailing by its own word, and is not just late.
    pub is_erring: bool,
    pub ever_answered: bool,
    /// It has not answered for long enough to tell the planner.
    pub failing: bool,
    /// Since when it has been [`Health::Unreachable`].
    pub silent_since: Option<Instant>,
    /// When it last answered again after it had been `failing`.
    pub recovered_at: Option<Instant>,
}

impl Liveness {
    /// Whether it answers, or nothing while it is too early to tell.
    pub fn answers(&self) -> Option<bool> {
        (self.failing || self.ever_answered).then_some(!self.failing)
    }
}

/// Probes until it is dropped: fast while the address is in use or in doubt, and otherwise slowly.
pub struct Prober {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    liveness: watch::Sender<Liveness>,
    used: AtomicBool,
    use_resumed: Notify,
}

impl Prober {
    /// `on_change` runs after each change of [`Self::liveness`].
    pub fn start(dialer: Dialer, address: Address, on_change: impl Fn() + Send + Sync + 'static) -> Self {
        let shared = Arc::new(Shared {
            liveness: watch::Sender::default(),
            used: AtomicBool::new(false),
            use_resumed: Notify::new(),
        });
        let task = tokio::spawn(keep_probing(shared.clone(), dialer, address, on_change));
        Self { shared, task }
    }

    pub fn liveness(&self) -> Liveness {
        *self.shared.liveness.borrow()
    }

    /// The address counts as in use for as long as the receiver is held.
    pub fn subscribe(&self) -> watch::Receiver<Liveness> {
        self.note_use();
        self.shared.liveness.subscribe()
    }

    /// Says that a request depends on this address.
    pub fn note_use(&self) {
        if !self.shared.used.load(Ordering::Relaxed) && !self.shared.used.swap(true, Ordering::Relaxed) {
            self.shared.use_resumed.notify_one();
        }
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn keep_probing(shared: Arc<Shared>, dialer: Dialer, address: Address, on_change: impl Fn()) {
    let mut unanswered_since = None;
    let (mut last_used, mut has_warned) = (None, false);
    loop {
        let started = Instant::now();
        let mut record = |health, is_erring| {
            let before = *shared.liveness.borrow();
            let answered = health == Health::Answering;
            unanswered_since = if answered { None } else { unanswered_since.or(Some(started)) };
            let after = Liveness {
                health,
                is_erring,
                ever_answered: before.ever_answered || answered,
                failing: unanswered_since.is_some_and(|since| since.elapsed() >= FAILING_AFTER),
                silent_since: (health == Health::Unreachable).then(|| before.silent_since.unwrap_or(started)),
                recovered_at: if answered && before.failing && before.ever_answered {
                    Some(Instant::now())
                } else {
                    before.recovered_at
                },
            };
            if after != before {
                shared.liveness.send_replace(after);
                on_change();
            }
        };

        let connected = AtomicBool::new(false);
        let so_far = || if connected.load(Ordering::Relaxed) { Health::Ailing } else { Health::Unreachable };
        let mut probe = pin!(timeout(PROBE_TIMEOUT, probe(&dialer, &address, &connected, &mut has_warned)));
        let finished = loop {
            match timeout(OVERDUE_AFTER, &mut probe).await {
                Ok(finished) => break finished,
                Err(_) => record(so_far(), false),
            }
        };
        let (is_erring, health) = (finished == Ok(Health::Ailing), finished.unwrap_or_else(|_| so_far()));
        record(health, is_erring);

        sleep(FAST_PERIOD).await;
        if shared.used.swap(false, Ordering::Relaxed) || shared.liveness.receiver_count() > 0 {
            last_used = Some(Instant::now());
        }
        let undecided = health != Health::Answering && !shared.liveness.borrow().failing;
        let in_use = last_used.is_some_and(|at| at.elapsed() < IDLE_PERIOD);
        if !in_use && !undecided {
            let _ = timeout(IDLE_PERIOD - FAST_PERIOD, shared.use_resumed.notified()).await;
        }
    }
}

/// Each probe opens its own connection, so that it follows the member's Service to the pods that it selects now.
async fn probe(dialer: &Dialer, address: &Address, connected: &AtomicBool, has_warned: &mut bool) -> Health {
    let stream = match dialer.connect(address, Protocol::Http1).await {
        Ok(stream) => stream,
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Health::Refusing,
        // No name service, port or file descriptor here says nothing of the connections that are open.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AddrNotAvailable) => {
            return Health::Refusing;
        }
        Err(error) if error.raw_os_error().is_some_and(|code| OUT_OF_FILES.contains(&code)) => return Health::Refusing,
        Err(cause) => {
            // A bad certificate, or an address that is not allowed, will not mend itself.
            let is_mistake = matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied);
            if is_mistake && !std::mem::replace(has_warned, true) {
                tracing::warn!(%address, %cause, "cannot connect to a copy");
            }
            return Health::Unreachable;
        }
    };
    connected.store(true, Ordering::Relaxed);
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
