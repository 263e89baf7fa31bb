//! Whether a copy can serve now. Every replica asks its own monitor of Serve, so the answer stays true while no
//! replica leads, and while the Kubernetes API is away.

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

use crate::{
    fleet::exposure::Exposure,
    kubernetes::{Caches, FLEET_LABEL, conditions, is_deleting, key_of},
    operator::{ray_cluster::redis, ray_service::ServeObserver},
    ray::cluster::SERVE_PORT,
    serve::{ServeMonitors, Trigger},
};

/// However many requests come, an answer is worked out at most this often.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// After this long without a request, the monitor is let go, and the next request is a first one again.
const IDLE_AFTER: Duration = Duration::from_secs(3);
/// A request waits this long for a new answer, and then gets the last one.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Readiness {
    pub caches: Arc<Caches>,
    monitors: Arc<ServeMonitors>,
    /// By the UIDs of the copies that exist and have been asked about.
    responders: Mutex<HashMap<Option<String>, Responder>>,
}

/// The channels to the task that answers for one copy. The task ends when they are dropped.
#[derive(Clone)]
struct Responder {
    requests: watch::Sender<Arc<RayService>>,
    answers: watch::Receiver<Answer>,
}

#[derive(Clone, Copy)]
struct Answer {
    can_serve: bool,
    /// `None` if it is only the stored status.
    at: Option<Instant>,
}

impl Readiness {
    pub fn new(monitors: Arc<ServeMonitors>) -> Self {
        Self {
            caches: monitors.caches.clone(),
            monitors,
            responders: Mutex::default(),
        }
    }

    pub fn copy(&self, key: &ObjectKey) -> Option<Arc<RayService>> {
        self.caches
            .ray_services
            .get(key)
            .filter(|service| service.labels().contains_key(FLEET_LABEL))
    }

    pub async fn can_serve(&self, service: Arc<RayService>) -> bool {
        if is_deleting(&*service) {
            return false;
        }
        let Responder { requests, mut answers } = self.responder(&service);
        let is_fresh = answers
            .borrow_and_update()
            .at
            .is_some_and(|at| at.elapsed() < FRESH_FOR);
        if !is_fresh {
            requests.send_replace(service);
            let _ = timeout(ANSWER_TIMEOUT, answers.changed()).await;
        }
        answers.borrow().can_serve
    }

    fn responder(&self, service: &Arc<RayService>) -> Responder {
        let mut responders = self.responders.lock();
        if let Some(known) = responders.get(&service.uid()) {
            return known.clone();
        }
        responders.retain(|uid, it| {
            self.copy(&key_of(&**it.requests.borrow()))
                .is_some_and(|copy| copy.uid() == *uid)
        });
        let can_serve = service
            .status
            .as_ref()
            .is_some_and(|status| conditions::holds(&status.conditions, SERVING));
        let (requests, incoming) = watch::channel(service.clone());
        let (outgoing, answers) = watch::channel(Answer { can_serve, at: None });
        tokio::spawn(respond(self.monitors.clone(), incoming, outgoing));
        responders
            .entry(service.uid())
            .or_insert(Responder { requests, answers })
            .clone()
    }
}

async fn respond(
    monitors: Arc<ServeMonitors>,
    mut requests: watch::Receiver<Arc<RayService>>,
    answers: watch::Sender<Answer>,
) {
    let caches = &monitors.caches;
    while requests.changed().await.is_ok() {
        let mut service = requests.borrow().clone();
        let mut observer = ServeObserver::new(monitors.of(&service), service.status.clone().unwrap_or_default());
        let mut trigger = Trigger::FirstRequest;
        loop {
            observer.update(caches, &service, trigger).await;
            let can_serve = is_ready(caches, &service, &observer.latest.status).await;
            // The requests that have come meanwhile get this answer too.
            requests.mark_unchanged();
            answers.send_replace(Answer {
                can_serve,
                at: Some(Instant::now()),
            });
            let Ok(Ok(())) = timeout(IDLE_AFTER, requests.changed()).await else {
                break;
            };
            service = requests.borrow().clone();
            // The failure threshold would turn an outage that has been announced back into a success for a while.
            if can_serve {
                trigger = Trigger::Request;
            }
        }
    }
}

async fn is_ready(caches: &Caches, service: &RayService, status: &RayServiceStatus) -> bool {
    let Some(serving) = conditions::find(&status.conditions, SERVING) else {
        return false;
    };
    if serving.status != "Unknown" {
        return serving.status == "True";
    }
    // Ray cannot be asked. Replicas outlive a dashboard, and with Redis they outlive a head too.
    let may_have_replicas = UnhealthyReason::from_name(&serving.reason) == Some(UnhealthyReason::DashboardUnreachable)
        || caches
            .ray_clusters
            .owned_by(service)
            .iter()
            .any(|cluster| redis::is_used(cluster));
    may_have_replicas && has_proxy(caches, service).await
}

/// Connects rather than reading the cached pods, which stay ready for as long as the Kubernetes API is away.
async fn has_proxy(caches: &Caches, service: &RayService) -> bool {
    let exposed = caches.services.get(&Exposure::key(&key_of(service)));
    let Some(address) = exposed.and_then(|it| it.spec.as_ref()?.cluster_ip.clone()) else {
        return false;
    };
    matches!(
        timeout(ANSWER_TIMEOUT, TcpStream::connect((address, SERVE_PORT))).await,
        Ok(Ok(_))
    )
}
