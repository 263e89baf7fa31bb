//! The state of a service that outlives the changes of its route.

use std::{
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use rayfleet_proto::{CopyRef, ServiceRef};
use tokio::sync::{Semaphore, watch};
use tower::retry::budget::TpsBudget;

use super::Route;
use crate::{
    engines::Engines,
    memory::Usage,
    metrics::ServiceMetrics,
    quarantine::Quarantine,
    queue::{Queue, Turns},
    upstream::Upstream,
};

/// At most this many requests are hedged at once from copies that are slow, rather than down. They may be slow
/// because the service is overloaded, and doubling its requests would then overload the other copies too.
pub const MAX_HEDGES: usize = 16;

/// Each of a service's two budgets for retries: this many, plus [`RETRY_RATIO`] of all.
pub const MIN_RETRIES_PER_MINUTE: u32 = 600;
const RETRY_RATIO: f32 = 0.2;

/// So many continuations of token streams may be waiting for their first token, since each is a whole prefill.
pub const MAX_PREFILLS: usize = 32;
/// One that takes longer than this holds up the next no more.
const PREFILL_TURN: Duration = Duration::from_secs(5);

pub struct Service {
    pub name: ServiceRef,
    pub queue: Queue,
    pub hedge_slots: Semaphore,
    /// For the requests that were lost on a copy which is still up.
    pub retry_budget: TpsBudget,
    /// For those that were answered with an error. It is apart, so that bad requests cannot use up the other.
    pub error_budget: TpsBudget,
    pub quarantine: Quarantine,
    pub engines: Engines,
    pub prefills: Turns,
    /// The service's part of `--memory-limit`.
    pub memory: Arc<Usage>,
    /// A task is keeping one of the service's warm standbys awake.
    pub is_waking: AtomicBool,
    /// Made with the first request, so that an unused route costs no series.
    pub metrics: OnceLock<ServiceMetrics>,
    /// The service is in the active list of [`super::Changes`].
    pub(super) is_active: AtomicBool,
    route: watch::Sender<Arc<Route>>,
}

impl Service {
    pub(super) fn new(name: ServiceRef) -> Self {
        let budget = || TpsBudget::new(Duration::from_secs(60), MIN_RETRIES_PER_MINUTE / 60, RETRY_RATIO);
        Self {
            name,
            queue: Queue::default(),
            hedge_slots: Semaphore::new(MAX_HEDGES),
            retry_budget: budget(),
            error_budget: budget(),
            quarantine: Quarantine::default(),
            engines: Engines::default(),
            prefills: Turns::new(MAX_PREFILLS, PREFILL_TURN),
            memory: Arc::default(),
            is_waking: AtomicBool::new(false),
            metrics: OnceLock::new(),
            is_active: AtomicBool::new(false),
            route: watch::Sender::default(),
        }
    }

    pub fn copy_ref(&self, upstream: &Upstream) -> CopyRef {
        CopyRef {
            service: Some(self.name.clone()),
            member: upstream.member_name().to_owned(),
        }
    }

    pub fn route(&self) -> Arc<Route> {
        self.route.borrow().clone()
    }

    /// The receiver is notified when the route changes, and when the state of one of its copies does.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Route>> {
        self.route.subscribe()
    }

    /// Waits for the subscribers that have borrowed the old route. A request takes its in-flight guard during that
    /// borrow, so once this returns, every request that the old route sent anywhere is counted.
    pub(super) fn set_route(&self, route: Route) {
        self.route.send_replace(Arc::new(route));
    }

    /// Tells the subscribers that the state of a copy has changed.
    pub fn notify_subscribers(&self) {
        self.route.send_modify(|_| {});
    }
}
