//! The RayService reconciler: keeps a RayCluster running the Serve config, and replaces it when it must.

mod applied_spec;
mod change_trace;
mod children;
mod cluster_set;
mod code_settings;
mod decide;
mod desired;
mod head;
mod idle_workers;
mod observer;
mod pass;
mod record;
mod redeploy;
mod resizing;
mod retirement;
mod selection;
mod stand_down;
mod status;
#[cfg(test)]
mod tests;
mod worker_share;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_reasons::member::{UnhealthyReason, WarningEvent};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayService, SETTLED, healing::Healing, is_managed_elsewhere},
};
use tracing::Instrument;

use self::{
    change_trace::ChangeTrace, children::is_serve_service, cluster_set::ClusterSet, desired::DesiredCache,
    head::HeadState, pass::Pass, retirement::Retirement, selection::Selection, status::Observed,
};
pub use self::{
    children::{serve_service, serve_service_for},
    observer::{ObservedStatus, ServeObserver},
    stand_down::{StandDown, WHY_STOOD_DOWN},
};
use crate::{
    kubernetes::{
        Caches, FLEET_LABEL, Next, Reconcile, Workers, conditions, ensure, is_deleting, key_of, owner_key,
        selected_cluster, write,
    },
    serve::{DEPLOYING_PERIOD, ServeMonitor, ServeMonitors, health::HealthIssue},
};

/// KubeRay's, which would keep a RayService that has been taken over from ever going.
const KUBERAY_FINALIZER: &str = "ray.io/rayservice-finalizer";
const NEEDS_FLEET: &str = "upgradeStrategy.type: outside a fleet, an incremental upgrade runs as NewCluster: the new \
    RayCluster starts at its full size and takes all the traffic at once";
/// Timers are looked at this often, however long the period between checks is.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Reconciler {
    caches: Arc<Caches>,
    monitors: Arc<ServeMonitors>,
}

#[derive(Default)]
pub struct State {
    /// Held so that the monitor's checks last from pass to pass.
    monitor: Option<Arc<ServeMonitor>>,
    clusters: ClusterStates,
    change_trace: ChangeTrace,
    desired: DesiredCache,
    settled_selection: Option<Selection>,
}

/// By the UID of the RayCluster.
#[derive(Default)]
pub struct ClusterStates(HashMap<Option<String>, ClusterState>);

#[derive(Default)]
struct ClusterState {
    is_watched: bool,
    head: HeadState,
    retirement: Retirement,
}

impl ClusterStates {
    fn of(&mut self, cluster: &RayCluster) -> &mut ClusterState {
        self.0.entry(cluster.uid()).or_default()
    }
}

pub fn watch_objects(caches: &Arc<Caches>, workers: &Arc<Workers<impl Reconcile>>) {
    caches
        .ray_services
        .listen(workers.waker(|service| Some(key_of(service))));
    caches.ray_clusters.listen(workers.waker(owner_key::<RayService>));
    caches.services.listen(workers.waker(owner_key::<RayService>));
    let clusters = caches.ray_clusters.clone();
    caches
        .pods
        .listen(workers.waker(move |pod| owner_key::<RayService>(&*clusters.get(&owner_key::<RayCluster>(pod)?)?)));
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayService";
    type State = State;

    fn keys(&self) -> Vec<ObjectKey> {
        self.caches.ray_services.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, state: &mut State) -> Result<Next> {
        let is_ours = |service: &Arc<RayService>| !is_managed_elsewhere(service.spec.managed_by.as_deref());
        let Some(service) = self.caches.ray_services.get(key).filter(is_ours) else {
            return Ok(Next::Forget);
        };
        if is_deleting(&*service) {
            write::set_finalizer(&self.caches.client, &*service, KUBERAY_FINALIZER, false).await?;
            return Ok(Next::Forget);
        }
        let mut clusters = self.caches.ray_clusters.owned_by(&*service);
        let mut observed = Observed {
            is_suspending: !clusters.is_empty(),
            ..Observed::default()
        };
        let taken_names = clusters.iter().map(|cluster| cluster.name_any()).collect();
        clusters.retain(|cluster| !is_deleting(&**cluster));
        state
            .clusters
            .0
            .retain(|uid, _| clusters.iter().any(|cluster| cluster.metadata.uid == *uid));

        let healing = Healing::read(service.annotations()).0;
        let desired = match state.desired.of(&service) {
            Ok(_) if service.spec.suspend => None,
            Ok(desired) => Some(desired),
            Err(problems) => {
                observed.blocker = Some(HealthIssue::starting(
                    UnhealthyReason::ValidationFailed,
                    problems.to_string(),
                ));
                None
            }
        };
        let mut pass = Pass {
            caches: &self.caches,
            dashboard: &self.monitors.dashboard,
            monitor: state.monitor.insert(self.monitors.of(&service)),
            service: &service,
            healing: healing.clone(),
            desired,
            cluster_set: ClusterSet::of(&service, desired, clusters, self.selected(&service).as_deref()),
            taken_names,
            settled_selection: &mut state.settled_selection,
        };
        let pause = healing.period.min(LONGEST_PAUSE);
        let outcome = if service.spec.suspend {
            self.remove_services(&service, &mut pass.cluster_set).await
        } else {
            let span = state.change_trace.span(&service);
            let Some(checked) = pass.check(&mut state.clusters).instrument(span.clone()).await else {
                return Ok(Next::After(pause));
            };
            pass.act(checked, &mut observed).instrument(span).await
        };
        if let Err(error) = self.report(&service, &mut observed, outcome.as_ref().err()).await {
            tracing::warn!(service = %key, cause = write::explain(&error), "cannot write the status");
            return Ok(Next::After(pause));
        }

        // A rotated RayCluster stays until its successor has inherited its record.
        if outcome.is_ok() && (service.spec.suspend || pass.cluster_set.wanted.is_some()) {
            pass.cluster_set.keep(&service, observed.issue());
            self.retire_unused(&service, &healing, &mut pass.cluster_set, &mut state.clusters)
                .await;
        }
        // No back-off: whatever failed, the applications' health still has to be watched.
        Ok(match observed.issue().map(|issue| issue.reason) {
            _ if service.spec.suspend && !observed.is_suspending && outcome.is_ok() => Next::OnChange,
            Some(UnhealthyReason::SubmittingConfig | UnhealthyReason::Deploying) => {
                Next::After(pause.min(DEPLOYING_PERIOD))
            }
            _ => Next::After(pause),
        })
    }
}

impl Reconciler {
    pub fn new(monitors: Arc<ServeMonitors>) -> Self {
        Self {
            caches: monitors.caches.clone(),
            monitors,
        }
    }

    async fn retire_unused(
        &self,
        service: &RayService,
        healing: &Healing,
        cluster_set: &mut ClusterSet,
        states: &mut ClusterStates,
    ) {
        let in_use = [cluster_set.active, cluster_set.wanted, cluster_set.kept];
        for (index, owned) in cluster_set.clusters.iter_mut().enumerate() {
            let retirement = &mut states.of(&owned.cluster).retirement;
            if in_use.contains(&Some(index)) {
                *retirement = Retirement::default();
            } else if let Err(error) = retirement
                .retire(&self.caches, &self.monitors.dashboard, service, healing, owned)
                .await
                && !write::is_conflict(&error)
            {
                tracing::warn!(service = %key_of(service), cause = ?write::explain(&error), "retiring a RayCluster");
            }
        }
    }

    /// The serve Service's selector is the record of which RayCluster is active. Status stands in if it is deleted.
    fn selected(&self, service: &RayService) -> Option<String> {
        let by_service = serve_service(&self.caches, service).and_then(|it| Some(selected_cluster(&it)?.to_owned()));
        by_service.or_else(|| Some(service.status.as_ref()?.active_service_status.ray_cluster_name.clone()))
    }

    /// The serve Service goes first, since others are made after its pattern.
    async fn remove_services(&self, service: &RayService, cluster_set: &mut ClusterSet) -> Result<()> {
        cluster_set.active = None;
        let mut owned = self.caches.services.owned_by(service);
        owned.sort_by_key(|owned| !is_serve_service(owned));
        for owned in owned {
            ensure::remove_child(&self.caches, service, &*owned).await?;
        }
        Ok(())
    }

    async fn report(&self, service: &RayService, observed: &mut Observed, error: Option<&anyhow::Error>) -> Result<()> {
        match error {
            // What was seen may not be what was decided, and the watch is about to bring another pass.
            Some(error) if write::is_conflict(error) => return Ok(()),
            Some(error) => {
                observed.blocker = Some(HealthIssue::starting(
                    UnhealthyReason::ReconcileFailed,
                    write::explain(error),
                ))
            }
            None => {}
        }
        let before = service.status.clone().unwrap_or_default();
        let Some(status) = status::next(service, &before, observed, Timestamp::now()) else {
            return Ok(());
        };
        if !write::status(&self.caches.client, service, &status).await? {
            return Ok(());
        }
        let [was, is] = [&before, &status].map(|status| conditions::find(&status.conditions, SETTLED));
        if let Some(is) = is.filter(|is| was.is_none_or(|was| (&was.reason, &was.message) != (&is.reason, &is.message)))
        {
            match UnhealthyReason::from_name(&is.reason) {
                Some(UnhealthyReason::ValidationFailed) => {
                    self.caches
                        .events
                        .warning(service, WarningEvent::InvalidRayServiceSpec, &is.message)
                }
                Some(UnhealthyReason::ReconcileFailed) => {
                    self.caches
                        .events
                        .warning(service, WarningEvent::ReconcileFailed, &is.message)
                }
                _ => {}
            }
        }
        if before.observed_generation != status.observed_generation {
            let is_alone = service.spec.max_surge_percent().is_some() && !service.labels().contains_key(FLEET_LABEL);
            let warnings = service.spec.warnings(service.annotations()).into_iter();
            for warning in warnings.chain(is_alone.then(|| NEEDS_FLEET.to_owned())) {
                self.caches
                    .events
                    .warning(service, WarningEvent::RayServiceSpecWarning, &format!("spec.{warning}"));
            }
        }
        Ok(())
    }
}
