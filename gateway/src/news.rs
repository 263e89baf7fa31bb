//! What the control plane has yet to be told. A report looks only at the services where something has happened.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Weak, atomic::Ordering},
};

use parking_lot::Mutex;
use rayfleet_proto::{AnswerCount, CopyRef, ProbeResult, ServiceRef, Tier};
use tokio::sync::Notify;

use crate::{route::Backend, service::Service, upstream::Upstream};

#[derive(Default)]
pub struct News {
    /// Their routes have changed, or their probes have found something.
    probed: Mutex<BTreeMap<ServiceRef, Weak<Service>>>,
    has_probed: Notify,
    /// They have had requests or a change since they were last found at rest.
    stirred: Mutex<Vec<Weak<Service>>>,
    /// Copies that have left the table. Each lives on for as long as a request uses it.
    retired: Mutex<Vec<(CopyRef, Weak<Upstream>)>>,
}

#[derive(Default)]
pub struct Usage {
    pub answers: Vec<AnswerCount>,
    /// The copies that the plan gives no traffic, and that still have requests in flight or may get more.
    pub draining: Vec<CopyRef>,
}

fn copy_ref(service: &Service, backend: &Backend) -> CopyRef {
    CopyRef { service: Some(service.name.clone()), member: backend.member.clone() }
}

impl News {
    pub fn note_change(&self, service: &Arc<Service>) {
        self.stir(service);
        self.probed.lock().insert(service.name.clone(), Arc::downgrade(service));
        self.has_probed.notify_one();
    }

    /// A request calls this after it has subscribed to its service, and before it chooses a copy.
    pub fn stir(&self, service: &Arc<Service>) {
        if !service.is_stirred.swap(true, Ordering::SeqCst) {
            self.stirred.lock().push(Arc::downgrade(service));
        }
    }

    pub fn retire(&self, service: &Service, backends: &[Backend]) {
        self.retired.lock().extend(backends.iter().map(|it| (copy_ref(service, it), Arc::downgrade(&it.upstream))));
    }

    /// Resolves when there are probe results to take.
    pub async fn of_probes(&self) {
        self.has_probed.notified().await;
    }

    pub fn take_probe_results(&self) -> Vec<ProbeResult> {
        let (probed, mut results) = (mem::take(&mut *self.probed.lock()), Vec::new());
        for service in probed.values().filter_map(Weak::upgrade) {
            for backend in service.route().backends.iter().filter(|backend| backend.tier != Tier::Asleep) {
                let liveness = backend.upstream.prober.liveness();
                results.extend(liveness.answers().map(|answering| ProbeResult {
                    copy: Some(copy_ref(&service, backend)),
                    address: backend.upstream.place.address.to_string(),
                    answering,
                    ever_answered: liveness.ever_answered,
                }));
            }
        }
        results
    }

    pub fn take_usage(&self) -> Usage {
        let (stirred, mut usage) = (mem::take(&mut *self.stirred.lock()), Usage::default());
        for service in stirred.iter().filter_map(Weak::upgrade) {
            // First, so that a request which comes meanwhile is either seen here or stirs it anew.
            service.is_stirred.swap(false, Ordering::SeqCst);
            let (mut is_busy, route) = (service.has_exchanges(), service.route());
            let leans_on_standbys = route.leans_on_standbys();
            for backend in &route.backends {
                // Besides its route, only requests hold an upstream.
                let is_used = Arc::strong_count(&backend.upstream) > 1
                    || (leans_on_standbys && matches!(backend.tier, Tier::Standby | Tier::Asleep));
                let (answers, errors) = backend.upstream.outcomes.lock().take_counts();
                let copy = || copy_ref(&service, backend);
                usage.draining.extend((is_used && backend.tier != Tier::Primary).then(copy));
                usage.answers.extend((answers > 0).then(|| AnswerCount { copy: Some(copy()), answers, errors }));
                is_busy |= is_used;
            }
            if is_busy {
                self.stir(&service);
            }
        }
        let mut retired = self.retired.lock();
        retired.retain(|(_, upstream)| upstream.strong_count() > 0);
        usage.draining.extend(retired.iter().map(|(copy, _)| copy.clone()));
        usage
    }
}
