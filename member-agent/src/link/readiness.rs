//! Whether a copy can serve now. Every replica asks Ray itself, so the answer stays true while no replica leads, and
//! while the Kubernetes API is away.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::ResourceExt;
use parking_lot::Mutex;
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayService, RayServiceStatus, SERVING},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::assignment::FLEET_LABEL;
use crate::{
    kubernetes::{Caches, conditions, is_deleting, key_of},
    ray_cluster::redis,
    ray_service::{Dashboard, Onlooker},
};

/// However many ask, Ray and the caches are not looked at more often.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// A dashboard that is slower than this does not hold up the answer. The last one stands.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Readiness {
    pub caches: Arc<Caches>,
    dashboard: Dashboard,
    /// By the UIDs of the copies that exist and have been asked about.
    witnesses: Mutex<HashMap<Option<String>, Arc<Witness>>>,
}

struct Witness {
    key: ObjectKey,
    /// Nothing while it is looking. With the time of its last look.
    onlooker: Mutex<Option<(Onlooker, Option<Instant>)>>,
    can_serve: watch::Sender<bool>,
}

impl Readiness {
    pub fn new(caches: Arc<Caches>) -> Arc<Self> {
        Arc::new(Self { caches, dashboard: Dashboard::default(), witnesses: Mutex::default() })
    }

    pub fn copy(&self, key: &ObjectKey) -> Option<Arc<RayService>> {
        self.caches.ray_services.get(key).filter(|service| service.labels().contains_key(FLEET_LABEL))
    }

    pub async fn can_serve(self: &Arc<Self>, service: Arc<RayService>) -> bool {
        // The leader looks every second, and so notices an outage sooner than a slow health check would.
        let written = service.status.as_ref().and_then(|status| conditions::find(&status.conditions, SERVING));
        if is_deleting(&*service) || written.is_some_and(|serving| serving.status == "False") {
            return false;
        }
        let witness = self.witness(&service);
        let mut verdict = witness.can_serve.subscribe();
        let idle = witness.onlooker.lock().take_if(|(_, looked)| looked.is_none_or(|at| at.elapsed() >= FRESH_FOR));
        let is_looking = witness.onlooker.lock().is_none();
        if let Some((mut onlooker, _)) = idle {
            let this = self.clone();
            tokio::spawn(async move {
                onlooker.look(&this.caches, &this.dashboard, &service).await;
                let can_serve = this.judge(&service, &onlooker.finding.status);
                *witness.onlooker.lock() = Some((onlooker, Some(Instant::now())));
                witness.can_serve.send_replace(can_serve);
            });
        }
        if is_looking {
            let _ = timeout(PATIENCE, verdict.changed()).await;
        }
        *verdict.borrow()
    }

    fn witness(&self, service: &RayService) -> Arc<Witness> {
        let mut witnesses = self.witnesses.lock();
        if let Some(known) = witnesses.get(&service.uid()) {
            return known.clone();
        }
        witnesses.retain(|uid, witness| self.copy(&witness.key).is_some_and(|copy| copy.uid() == *uid));
        let mut onlooker = Onlooker::default();
        onlooker.finding.status = service.status.clone().unwrap_or_default();
        let can_serve = watch::Sender::new(self.judge(service, &onlooker.finding.status));
        let witness = Witness { key: key_of(service), onlooker: Mutex::new(Some((onlooker, None))), can_serve };
        witnesses.entry(service.uid()).or_insert(Arc::new(witness)).clone()
    }

    fn judge(&self, service: &RayService, status: &RayServiceStatus) -> bool {
        let Some(serving) = conditions::find(&status.conditions, SERVING) else { return false };
        // Ray cannot be asked, but proxies are ready. Replicas outlive a dashboard, and with Redis a head too.
        let outlives_head = || self.caches.ray_clusters.owned_by(service).iter().any(|it| redis::is_used(it));
        serving.status == "True"
            || (serving.status == "Unknown" && (serving.reason == "DashboardUnreachable" || outlives_head()))
    }
}
