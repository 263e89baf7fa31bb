//! One copy, as this gateway replica knows it: its connections, its probes and its requests in flight.

mod attempt;
mod evidence;
mod in_flight;
mod outcomes;
mod outgoing;
mod pending_finding;
mod pool;
mod response_body;
mod unread;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Duration,
};

use http::HeaderValue;
use parking_lot::Mutex;
use rayfleet_link::{Port, Target};
use rayfleet_probe::{Address, Destination, Dialer, Endpoint, Health, ProbeGroup, Prober};
use rayfleet_proto::ServiceRef;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

pub use self::{
    attempt::{Answer, Attempt},
    evidence::{Counts, Finding},
    in_flight::InFlightGuard,
    pool::{MAX_CONNECTION_AGE, SendError},
    response_body::ResponseBody,
};
use self::{
    evidence::{Evidence, SWITCH_TIME},
    in_flight::InFlightCount,
    outcomes::Outcomes,
    pool::Pool,
};
#[cfg(test)]
pub use self::{
    outcomes::EJECTION_THRESHOLD,
    pool::{HTTP2_CONNECTIONS, MAX_IDLE_TIME},
};
use crate::message::BoxError;

const NEW_CLUSTER_SUFFIX: &str = "/new";

/// The name by which the control plane knows an [`Upstream::member`].
pub fn member_name(member: &str) -> &str {
    member.strip_suffix(NEW_CLUSTER_SUFFIX).unwrap_or(member)
}

/// When any of a copy's addresses changes, it becomes a new [`Upstream`], since nothing known of the old one holds.
#[derive(PartialEq)]
pub struct Addresses {
    pub http: Address,
    pub grpc: Option<Address>,
    /// The address that the copy is about to move to.
    pub next: Option<Address>,
    /// The address of the member's agent, if the copy is a warm standby.
    pub wake: Option<Address>,
    /// The name of a second RayCluster in the copy, for which the member ingress is asked in place of the copy's.
    pub new_cluster: Option<String>,
    /// The addresses are those of the member's own ingress, which routes by its own name for the copy.
    pub is_ingress: bool,
}

impl Addresses {
    /// The `Host` of the requests to one of these addresses. `None` keeps the client's.
    fn host_for(&self, address: &Address) -> Option<HeaderValue> {
        let host = self.is_ingress.then(|| address.authority().as_str())?;
        HeaderValue::from_str(host).ok()
    }
}

pub struct Upstream {
    /// The member's name, which ends in [`NEW_CLUSTER_SUFFIX`] for a copy's second RayCluster.
    pub member: Arc<str>,
    pub addresses: Addresses,
    pub prober: Prober,
    /// Probes [`Addresses::next`].
    pub next_prober: Option<Prober>,
    pub outcomes: Mutex<Outcomes>,
    /// Held by the one attempt that may go on after another copy has answered its request.
    pub late_answer_slot: Arc<Semaphore>,
    evidence: Mutex<Evidence>,
    pub http: Arc<Endpoint>,
    grpc: Option<Endpoint>,
    member_header: Option<HeaderValue>,
    /// The `Host` of the requests to `http`. `None` keeps the client's.
    http_host: Option<HeaderValue>,
    pool: Arc<Pool>,
    in_flight: InFlightCount,
    is_woken: AtomicBool,
    revision: AtomicU32,
}

impl Upstream {
    /// Starts to probe the copy. `on_change` runs whenever the probes find something new.
    pub fn start(
        service: &ServiceRef,
        member: &str,
        addresses: Addresses,
        dialer: Dialer,
        group: Arc<ProbeGroup>,
        on_change: impl Fn() + Clone + Send + Sync + 'static,
    ) -> Arc<Self> {
        let pool = Arc::<Pool>::default();
        let endpoint = |address: &Address, port| {
            let target = Target::Copy {
                namespace: service.namespace.clone(),
                name: addresses.new_cluster.as_ref().unwrap_or(&service.name).clone(),
                port,
            };
            Endpoint::new(dialer.clone(), address.clone(), Destination { member, target })
        };
        let http = Arc::new(endpoint(&addresses.http, Port::Http));
        let grpc = addresses.grpc.as_ref().map(|address| endpoint(address, Port::Grpc));
        let next = addresses.next.as_ref().map(|address| endpoint(address, Port::Http));
        let next_prober = next.map(|next| Prober::start(next.into(), group.clone(), on_change.clone()));
        let probed_pool = pool.clone();
        let prober = Prober::start(http.clone(), group, move || {
            probed_pool.discard_all();
            on_change();
        });
        let suffix = addresses.new_cluster.as_ref().map_or("", |_| NEW_CLUSTER_SUFFIX);
        Arc::new(Self {
            member: format!("{member}{suffix}").into(),
            http_host: addresses.host_for(&addresses.http),
            addresses,
            prober,
            next_prober,
            outcomes: Mutex::default(),
            late_answer_slot: Arc::new(Semaphore::new(1)),
            evidence: Mutex::default(),
            http,
            grpc,
            member_header: HeaderValue::from_str(member).ok(),
            pool,
            in_flight: InFlightCount::default(),
            is_woken: AtomicBool::new(false),
            revision: AtomicU32::new(0),
        })
    }

    /// The member's name, as the control plane knows it.
    pub fn member_name(&self) -> &str {
        member_name(&self.member)
    }

    /// What the latest probe found.
    pub fn health(&self) -> Health {
        self.prober.status().health
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// Whether the copy is a warm standby whose agent has not said that it serves.
    pub fn is_asleep(&self) -> bool {
        self.addresses.wake.is_some() && !self.is_woken.load(Ordering::Relaxed)
    }

    /// Records whether a warm standby serves, and returns whether that is a change.
    pub fn set_woken(&self, is_woken: bool) -> bool {
        self.is_woken.swap(is_woken, Ordering::Relaxed) != is_woken
    }

    /// 0 if it is not known. It is kept here, since a stream may need it after its copy has left the route.
    pub fn revision(&self) -> u32 {
        self.revision.load(Ordering::Relaxed)
    }

    /// A connection stays with its pod, so after a change none of the open ones is used again.
    pub fn set_revision(&self, revision: u32) {
        let mut evidence = self.evidence.lock();
        if self.revision.swap(revision, Ordering::Relaxed) != revision {
            let now = Instant::now();
            *evidence = Evidence::of_new_revision(now);
            self.pool.discard_all_now_and_at(now + SWITCH_TIME);
        }
    }

    /// What goes wrong while the copy fails its probes is the member's fault, or the network's.
    pub fn record_finding(&self, finding: Finding, sent: Instant) {
        let is_bad = matches!(finding, Finding::Error | Finding::Break);
        if !is_bad || !self.health().is_unhealthy() {
            self.evidence.lock().record(finding, sent, Instant::now());
        }
    }

    /// Records that the copy had more requests than it can run.
    fn record_overload(&self, at: Instant) {
        self.evidence.lock().record_overload(at);
    }

    /// The counts since the last call, and the revision that they are about.
    pub fn take_counts(&self) -> (u32, Counts) {
        let mut evidence = self.evidence.lock();
        (self.revision(), evidence.take_counts())
    }

    pub fn close_old_connections(&self) {
        self.pool.close_old();
    }

    /// Resolves once the copy has been unreachable for `limit`. A slow answer alone never counts as that.
    pub async fn until_silent(self: Arc<Self>, limit: Duration) -> BoxError {
        let started = Instant::now();
        let mut status = self.prober.subscribe();
        loop {
            let unreachable_since = status.borrow_and_update().unreachable_since;
            let has_changed = match unreachable_since {
                Some(since) => matches!(
                    timeout_at(since.max(started) + limit, status.changed()).await,
                    Ok(Ok(()))
                ),
                None => status.changed().await.is_ok(),
            };
            if !has_changed {
                return format!("the copy has been silent for {limit:?}").into();
            }
        }
    }
}
