//! The one monitor of Serve for each RayService. The reconciler, the observer beside KubeRay and the readiness
//! endpoint all ask it, and it asks each head at most once a period, however many of them there are.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use parking_lot::{Mutex, RwLock};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayService, healing::Healing},
};
use tokio::time::{Instant, timeout};

use super::{
    checks::{HeadChecks, Reading},
    dashboard::{Dashboard, Refusal, Target},
    prober::{ProbeResult, Prober},
    state::{Contents, ServeState},
};
use crate::{
    kubernetes::{Caches, key_of, pods},
    ray::{cluster::Group, token},
};

/// The oldest answer that a [`Trigger::FirstRequest`] is given.
const MAX_ANSWER_AGE: Duration = Duration::from_millis(100);
/// Everyone who asks about a head waits while its token is read. A leader's lease runs out sooner than this.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(15);

/// Why the monitor is asked.
#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    /// A worker's pass, which comes at least once a second.
    Pass,
    /// A load balancer or a gateway asks.
    Request,
    /// Such a request after a pause. It gets Ray's latest answer, without waiting for a failure to be repeated: at the
    /// pace of a slow health check, that would take too long.
    FirstRequest,
}

pub struct HeadReport {
    /// The RayCluster's pods, among which is the head that `reading` is about.
    pub pods: Vec<Arc<Pod>>,
    /// `None` if there is no head that is ready to be asked.
    pub reading: Option<Reading>,
    /// When the last check began.
    pub checked_at: Option<Instant>,
    pub probe: ProbeResult,
}

/// Each is called with the key of a RayService.
#[derive(Default)]
pub struct Listeners(RwLock<Vec<Listener>>);

type Listener = Box<dyn Fn(ObjectKey) + Send + Sync>;

impl Listeners {
    pub fn add(&self, listener: impl Fn(ObjectKey) + Send + Sync + 'static) {
        self.0.write().push(Box::new(listener));
    }

    fn notify(&self, key: &ObjectKey) {
        self.0.read().iter().for_each(|listener| listener(key.clone()));
    }
}

/// The monitors that are in use. Each lasts as long as somebody holds it, so nobody starts from an outdated answer.
pub struct ServeMonitors {
    pub caches: Arc<Caches>,
    pub dashboard: Dashboard,
    /// A request has caused a check, whose result should not wait for the next pass.
    pub on_request_check: Listeners,
    /// The contents are known for the first time, or have changed and some replica runs.
    pub on_replica_change: Listeners,
    by_uid: Mutex<HashMap<Option<String>, Weak<ServeMonitor>>>,
}

impl ServeMonitors {
    pub fn new(caches: Arc<Caches>) -> Arc<Self> {
        Arc::new(Self {
            caches,
            dashboard: Dashboard::default(),
            on_request_check: Listeners::default(),
            on_replica_change: Listeners::default(),
            by_uid: Mutex::default(),
        })
    }

    pub fn of(self: &Arc<Self>, service: &RayService) -> Arc<ServeMonitor> {
        let mut by_uid = self.by_uid.lock();
        let entry = by_uid.entry(service.uid()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let monitor = Arc::new(ServeMonitor {
                monitors: self.clone(),
                key: key_of(service),
                uid: service.uid(),
                heads: Mutex::default(),
            });
            *entry = Arc::downgrade(&monitor);
            monitor
        })
    }

    /// What runs in a RayCluster of `service`, by its last accepted answer. `None` before the first.
    pub fn contents(&self, service: &RayService, cluster: &str) -> Option<Contents> {
        let monitor = self.by_uid.lock().get(&service.uid())?.upgrade()?;
        let head = monitor.heads.lock().get(cluster)?.clone();
        head.contents.lock().clone()
    }
}

pub struct ServeMonitor {
    monitors: Arc<ServeMonitors>,
    key: ObjectKey,
    uid: Option<String>,
    /// By the name of the RayCluster.
    heads: Mutex<HashMap<String, Arc<Head>>>,
}

#[derive(Default)]
struct Head {
    /// Locked during a check, so that those who ask meanwhile share its result.
    poller: tokio::sync::Mutex<Poller>,
    /// Outside that lock, so that a report never waits for a slow head.
    contents: Mutex<Option<Contents>>,
}

impl ServeMonitor {
    /// How Serve is in one of the RayService's RayClusters. The head is asked only if a check is due.
    pub async fn check(&self, cluster: &RayCluster, healing: &Healing, trigger: Trigger) -> HeadReport {
        let ServeMonitors { caches, dashboard, .. } = &*self.monitors;
        let asked_at = Instant::now();
        let head = self.head(cluster);
        let mut poller = head.poller.lock().await;
        // Read after the wait, so that no caller takes the poller back to an earlier head.
        let all = caches.pods.owned_by(cluster);
        let Some(pod) = pods::head(&all).filter(|pod| poller.can_ask(pod)) else {
            *poller = Poller::default();
            return HeadReport {
                pods: all,
                reading: None,
                checked_at: None,
                probe: ProbeResult::Passed,
            };
        };
        if poller.run != pods::run(pod) {
            *poller = Poller {
                run: pods::run(pod),
                ..Poller::default()
            };
        }
        if poller.is_due(healing, asked_at) {
            poller
                .check(&caches.client, dashboard, cluster, pod, healing.failure_threshold)
                .await;
            self.count_replicas(&head, &poller.checks);
            if trigger != Trigger::Pass {
                self.monitors.on_request_check.notify(&self.key);
            }
        }

        let Poller { prober, checks, .. } = &mut *poller;
        let probe = prober.poll(dashboard, healing, checks.accepted(), &all);
        let checked_at = poller.started_at;
        let mut reading = poller.checks.reading(healing.failure_threshold);
        if trigger == Trigger::FirstRequest {
            let mut latest = poller.checks.latest();
            if poller.finished_at.is_none_or(|at| at.elapsed() > MAX_ANSWER_AGE) {
                // Between the checks of a long period. This one does not count towards the threshold.
                let target = poller.target(&caches.client, cluster, pod).await;
                drop(poller);
                latest = async { dashboard.read(&target?).await }.await.ok().map(Arc::new);
            }
            reading = match (latest, reading) {
                (Some(state), _) => Reading::State(state),
                (None, Reading::Unreachable(issue)) => Reading::Unreachable(issue),
                (None, _) => Reading::Undecided,
            };
        }
        HeadReport {
            pods: all,
            reading: Some(reading),
            checked_at,
            probe,
        }
    }

    /// Takes in the state that Ray gave just after a submission, unless the head has been replaced since `run`.
    pub async fn record(&self, cluster: &RayCluster, run: &pods::ContainerRun, state: ServeState, healing: &Healing) {
        let head = self.head(cluster);
        let mut poller = head.poller.lock().await;
        if poller.run == *run {
            poller.checks.record(Ok(state), healing.failure_threshold);
            self.count_replicas(&head, &poller.checks);
        }
    }

    pub async fn dashboard_target(&self, cluster: &RayCluster, pod: &Pod) -> Result<Target> {
        let head = self.head(cluster);
        let mut poller = head.poller.lock().await;
        poller.target(&self.monitors.caches.client, cluster, pod).await
    }

    fn head(&self, cluster: &RayCluster) -> Arc<Head> {
        let clusters = &self.monitors.caches.ray_clusters;
        let mut heads = self.heads.lock();
        heads.retain(|name, _| clusters.get(&ObjectKey::new(&self.key.namespace, name)).is_some());
        heads.entry(cluster.name_any()).or_default().clone()
    }

    fn count_replicas(&self, head: &Head, checks: &HeadChecks) {
        let Some(contents) = checks.contents() else {
            return;
        };
        let before = head.contents.lock().replace(contents.clone());
        // A fall to 0 changes the condition `Serving`, and must be reported with that rather than before it.
        if before.as_ref() != Some(&contents) && (contents.running_replicas > 0 || before.is_none()) {
            self.monitors.on_replica_change.notify(&self.key);
        }
    }
}

impl Drop for ServeMonitor {
    fn drop(&mut self) {
        let mut by_uid = self.monitors.by_uid.lock();
        // A successor may already have taken the entry.
        if by_uid.get(&self.uid).is_some_and(|entry| entry.strong_count() == 0) {
            by_uid.remove(&self.uid);
        }
    }
}

/// Asks one run of one head's Ray container.
#[derive(Default)]
struct Poller {
    run: pods::ContainerRun,
    /// `None` until it has been read. `Some(None)` if the head wants no token.
    token: Option<Option<String>>,
    checks: HeadChecks,
    prober: Prober,
    started_at: Option<Instant>,
    finished_at: Option<Instant>,
}

impl Poller {
    /// A head that has become unready may only be slow, so it is asked for as long as its last answer counts.
    fn can_ask(&self, pod: &Pod) -> bool {
        pods::is_ready(pod) || (pods::runs_ray(pod) && self.run == pods::run(pod) && self.checks.accepted().is_some())
    }

    fn is_due(&self, healing: &Healing, asked_at: Instant) -> bool {
        let has_waited_for_one = self.finished_at.is_some_and(|at| at > asked_at);
        !has_waited_for_one
            && self
                .started_at
                .is_none_or(|at| at.elapsed() >= self.checks.period(healing))
    }

    async fn check(&mut self, client: &Client, dashboard: &Dashboard, cluster: &RayCluster, pod: &Pod, threshold: u32) {
        self.started_at = Some(Instant::now());
        let answer = async { dashboard.read(&self.target(client, cluster, pod).await?).await }.await;
        // The Secret may have changed since the head started, so a token is kept for as long as Ray takes it.
        let refusal = answer.as_ref().err().and_then(|error| error.downcast_ref::<Refusal>());
        if refusal.is_some_and(|it| matches!(it.status.as_u16(), 401 | 403)) {
            self.token = None;
        }
        self.checks
            .record(answer.context("asking the head's dashboard"), threshold);
        self.finished_at = Some(Instant::now());
    }

    async fn target(&mut self, client: &Client, cluster: &RayCluster, pod: &Pod) -> Result<Target> {
        if self.token.is_none() {
            let token = timeout(TOKEN_TIMEOUT, token::read(client, pod)).await;
            self.token = Some(token.context("reading Ray's token")??);
        }
        let port = Group::head(cluster).dashboard_port_of(pod);
        Target::new(pod, port, self.token.as_ref().and_then(Option::as_deref))
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;
    use crate::fakes::{self, FakeDashboard, Reply, RunningService};

    struct Setup {
        ray: FakeDashboard,
        objects: RunningService,
        monitors: Arc<ServeMonitors>,
    }

    async fn setup() -> Setup {
        let ray = FakeDashboard::start(3).await;
        let objects = RunningService::new(&ray);
        let monitors = ServeMonitors::new(objects.caches(|_| Reply::Never).await);
        Setup { ray, objects, monitors }
    }

    async fn replicas(monitor: &ServeMonitor, cluster: &RayCluster, period_seconds: u64, trigger: Trigger) -> u32 {
        let healing = Healing {
            period: Duration::from_secs(period_seconds),
            ..Healing::default()
        };
        match monitor.check(cluster, &healing, trigger).await.reading {
            Some(Reading::State(state)) => state.running_replicas(),
            _ => panic!("Ray's state is not known"),
        }
    }

    #[tokio::test]
    async fn all_who_ask_about_a_service_share_one_check_a_period() {
        let Setup { ray, objects, monitors } = setup().await;
        let [one, other] = [(); 2].map(|()| monitors.of(&objects.service));
        let ask = |monitor, trigger| replicas(monitor, &objects.cluster, 3600, trigger);
        assert_eq!(
            tokio::join!(ask(&one, Trigger::Pass), ask(&other, Trigger::Request)),
            (3, 3)
        );
        assert_eq!(ask(&other, Trigger::Pass).await, 3);
        assert_eq!(ray.state.lock().requests, 1);
    }

    #[tokio::test]
    async fn a_token_is_kept_until_ray_refuses_it() {
        let Setup { ray, objects, .. } = setup().await;
        let (client, dashboard) = (fakes::client(|_| Reply::Never), Dashboard::default());
        let mut poller = Poller {
            token: Some(Some("token".into())),
            ..Poller::default()
        };
        for (status, is_kept) in [(StatusCode::SERVICE_UNAVAILABLE, true), (StatusCode::FORBIDDEN, false)] {
            ray.state.lock().refusal = Some(status);
            poller
                .check(&client, &dashboard, &objects.cluster, &objects.head, 1)
                .await;
            assert_eq!(poller.token.is_some(), is_kept, "{status}");
        }
    }

    #[tokio::test]
    async fn replicas_are_counted_from_the_first_answer_until_the_monitor_is_let_go() {
        let Setup { ray, objects, monitors } = setup().await;
        let count = || {
            monitors
                .contents(&objects.service, "chat")
                .map(|contents| contents.running_replicas)
        };
        let changes = Arc::new(Mutex::new(0));
        let counted = changes.clone();
        monitors.on_replica_change.add(move |_| *counted.lock() += 1);
        let monitor = monitors.of(&objects.service);
        assert_eq!(count(), None);
        for (running, changes_so_far) in [(3, 1), (3, 1), (5, 2)] {
            ray.state.lock().replicas = running as usize;
            replicas(&monitor, &objects.cluster, 0, Trigger::Pass).await;
            assert_eq!((count(), *changes.lock()), (Some(running), changes_so_far));
        }
        drop(monitor);
        assert!(count().is_none() && monitors.by_uid.lock().is_empty());
    }

    #[tokio::test]
    async fn a_first_request_sees_an_outage_that_the_reconciler_does_not_count_yet() {
        let Setup { ray, objects, monitors } = setup().await;
        let monitor = monitors.of(&objects.service);
        let ask = |period_seconds, trigger| replicas(&monitor, &objects.cluster, period_seconds, trigger);
        assert_eq!(ask(3600, Trigger::Pass).await, 3);
        ray.state.lock().replicas = 0;
        tokio::time::pause();
        tokio::time::advance(MAX_ANSWER_AGE * 2).await;
        tokio::time::resume();
        assert_eq!(
            [ask(3600, Trigger::FirstRequest).await, ask(3600, Trigger::Pass).await],
            [0, 3]
        );
        // That extra look was none of the three checks of the threshold.
        assert_eq!(
            [
                ask(0, Trigger::Pass).await,
                ask(0, Trigger::Pass).await,
                ask(0, Trigger::Pass).await
            ],
            [3, 3, 0]
        );
    }
}
