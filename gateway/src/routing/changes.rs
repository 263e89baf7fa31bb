//! Remembers where something has happened, so that a report need not visit every service.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Weak, atomic::Ordering},
};

use parking_lot::Mutex;
use rayfleet_proto::{CopyRef, ServiceRef};
use tokio::sync::Notify;

use super::{Service, SharedDetector};
use crate::{outlier::OutlierDetector, upstream::Upstream};

/// A service is in each list at most once.
#[derive(Default)]
pub struct Changes {
    /// The services with a new route or a new probe result.
    dirty: Mutex<BTreeMap<ServiceRef, Weak<Service>>>,
    has_dirty: Notify,
    /// The services that have had a request or a change since they were last found idle.
    active: Mutex<Vec<Weak<Service>>>,
    /// The copies that left the table with requests in flight.
    removed: Mutex<Vec<(CopyRef, Weak<Upstream>)>>,
}

impl Changes {
    pub fn mark_dirty(&self, service: &Arc<Service>) {
        self.mark_active(service);
        self.dirty.lock().insert(service.name.clone(), Arc::downgrade(service));
        self.has_dirty.notify_one();
    }

    /// Runs `update`, which returns whether a copy's standing has changed, and tells those whom that concerns.
    pub fn update_outliers(
        &self,
        service: &Arc<Service>,
        outliers: &SharedDetector,
        update: impl FnOnce(&mut OutlierDetector) -> bool,
    ) {
        let mut outliers = outliers.lock();
        let failing_before = outliers.failing_copies();
        let has_changed = update(&mut outliers);
        let needs_report = outliers.failing_copies() != failing_before;
        drop(outliers);
        if has_changed {
            service.notify_subscribers();
        }
        if needs_report {
            self.mark_dirty(service);
        }
    }

    /// Resolves when there may be dirty services to take.
    pub async fn until_dirty(&self) {
        self.has_dirty.notified().await;
    }

    pub fn take_dirty(&self) -> Vec<Arc<Service>> {
        let dirty = mem::take(&mut *self.dirty.lock());
        dirty.values().filter_map(Weak::upgrade).collect()
    }

    /// A request calls this after it has taken its in-flight guard. So whoever takes the active services either
    /// sees that guard, or finds the service active again next time.
    pub fn mark_active(&self, service: &Arc<Service>) {
        // Reading first spares most requests a write to memory that all cores share.
        if !service.is_active.load(Ordering::SeqCst) && !service.is_active.swap(true, Ordering::SeqCst) {
            self.active.lock().push(Arc::downgrade(service));
        }
    }

    pub fn take_active(&self) -> Vec<Arc<Service>> {
        let active = mem::take(&mut *self.active.lock());
        let services: Vec<_> = active.iter().filter_map(Weak::upgrade).collect();
        for service in &services {
            service.is_active.store(false, Ordering::SeqCst);
        }
        services
    }

    /// Call this once no request can choose the copy any more.
    pub(super) fn mark_removed(&self, service: &Service, upstream: &Arc<Upstream>) {
        if upstream.in_flight() > 0 {
            self.removed
                .lock()
                .push((service.copy_ref(upstream), Arc::downgrade(upstream)));
        }
    }

    /// The copies that have left the table and still have requests in flight. The others are forgotten.
    pub fn removed_but_in_use(&self) -> Vec<CopyRef> {
        let mut removed = self.removed.lock();
        removed.retain(|(_, upstream)| upstream.upgrade().is_some_and(|upstream| upstream.in_flight() > 0));
        removed.iter().map(|(copy, _)| copy.clone()).collect()
    }
}
