//! Whether a copy can serve now. Every replica asks Ray itself, so the answer stays true while no replica leads, and
//! while the Kubernetes API is away.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::ResourceExt;
use parking_lot::Mutex;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayService, RayServiceStatus, SERVING},
};
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{Instant, timeout},
};

use super::{Exposure, assignment::FLEET_LABEL};
use crate::{
    kubernetes::{Caches, conditions, is_deleting, key_of},
    ray_cluster::{blueprint::SERVE_PORT, redis},
    ray_service::{Dashboard, Onlooker},
};

/// However many ask, Ray and the caches are not looked at more often.
const FRESH_FOR: Duration = Duration::from_millis(100);
const STALE_AFTER: Duration = Duration::from_secs(3);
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
        if is_deleting(&*service) {
            return false;
        }
        let witness = self.witness(&service);
        let mut verdict = witness.can_serve.subscribe();
        let idle = witness.onlooker.lock().take_if(|(_, looked)| looked.is_none_or(|at| at.elapsed() >= FRESH_FOR));
        let is_looking = witness.onlooker.lock().is_none();
        if let Some((mut onlooker, looked)) = idle {
            // It believes bad news only when repeated, which at a slow health check's pace would take too long.
            if looked.is_none_or(|at| at.elapsed() >= STALE_AFTER) {
                onlooker = Onlooker::default();
                onlooker.finding.status = service.status.clone().unwrap_or_default();
            }
            let this = self.clone();
            tokio::spawn(async move {
                onlooker.look(&this.caches, &this.dashboard, &service).await;
                let can_serve = this.judge(&service, &onlooker.finding.status).await;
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
        let is_serving = service.status.as_ref().is_some_and(|status| conditions::holds(&status.conditions, SERVING));
        let (onlooker, can_serve) = (Mutex::new(Some((Onlooker::default(), None))), watch::Sender::new(is_serving));
        let witness = Witness { key: key_of(service), onlooker, can_serve };
        witnesses.entry(service.uid()).or_insert(Arc::new(witness)).clone()
    }

    async fn judge(&self, service: &RayService, status: &RayServiceStatus) -> bool {
        let Some(serving) = conditions::find(&status.conditions, SERVING) else { return false };
        // Ray cannot be asked. Replicas outlive a dashboard, and with Redis a head too.
        let outlives_head = || self.caches.ray_clusters.owned_by(service).iter().any(|it| redis::is_used(it));
        let may_live = serving.status == "Unknown"
            && (UnhealthyReason::from_name(&serving.reason) == Some(UnhealthyReason::DashboardUnreachable)
                || outlives_head());
        serving.status == "True" || (may_live && self.has_proxy(service).await)
    }

    /// Not by the cached pods, which stay ready for as long as the Kubernetes API is away.
    async fn has_proxy(&self, service: &RayService) -> bool {
        let exposed = self.caches.services.get(&Exposure::key(&key_of(service)));
        let Some(address) = exposed.and_then(|it| it.spec.as_ref()?.cluster_ip.clone()) else { return false };
        matches!(timeout(PATIENCE, TcpStream::connect((address, SERVE_PORT))).await, Ok(Ok(_)))
    }
}
