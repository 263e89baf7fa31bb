//! The RayService reconciler: keeps a RayCluster running the Serve config, and replaces it when it must.

mod beside_kuberay;
mod build;
mod cast;
mod checks;
mod children;
mod dashboard;
mod decide;
mod drain;
mod heads;
mod health;
mod pass;
mod record;
mod retirement;
mod serve_state;
mod settling;
mod stand_down;
mod status;
mod submission;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_reasons::member::{UnhealthyReason, WarningEvent};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayCluster, RayService, SETTLED, healing::Healing, is_managed_elsewhere, labels},
};

use tracing::Instrument;

pub use self::{
    beside_kuberay::{Finding, Onlooker},
    dashboard::Dashboard,
    stand_down::{StandDown, WHY_STOOD_DOWN},
    status::running_replicas,
};
use self::{
    cast::{Cast, Goal},
    checks::CHANGING_PERIOD,
    heads::HeadLink,
    health::Ailment,
    pass::Pass,
    retirement::Retirement,
    settling::Settling,
    status::Seen,
};
use crate::kubernetes::{
    Caches, Next, Reconcile, Workers, conditions, ensure, is_deleting, key_of, owner_key, selected_cluster, write,
};

/// KubeRay's, which would keep a RayService that has been taken over from ever going.
const KUBERAY_FINALIZER: &str = "ray.io/rayservice-finalizer";
/// Timers are looked at this often, however long the period between checks is.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Reconciler {
    caches: Arc<Caches>,
    dashboard: Dashboard,
}

/// By the UID of the RayCluster.
#[derive(Default)]
pub struct Memory(HashMap<Option<String>, ClusterMemory>);

#[derive(Default)]
struct ClusterMemory {
    is_watched: bool,
    head: HeadLink,
    retirement: Retirement,
}

impl Memory {
    fn of(&mut self, cluster: &RayCluster) -> &mut ClusterMemory {
        self.0.entry(cluster.uid()).or_default()
    }
}

pub fn follow_changes(caches: &Arc<Caches>, workers: &Arc<Workers<impl Reconcile>>) {
    caches.ray_services.listen(workers.waker(|service| Some(key_of(service))));
    caches.ray_clusters.listen(workers.waker(owner_key::<RayService>));
    caches.services.listen(workers.waker(owner_key::<RayService>));
    let clusters = caches.ray_clusters.clone();
    caches
        .pods
        .listen(workers.waker(move |pod| owner_key::<RayService>(&*clusters.get(&owner_key::<RayCluster>(pod)?)?)));
}

/// The one that the spec names, or else the one that it used to.
pub fn serve_service(caches: &Caches, service: &RayService) -> Option<Arc<Service>> {
    let (key, mut owned) = (children::serve_service_key(service), caches.services.owned_by(service));
    owned.retain(|owned| is_serve_service(owned));
    owned.into_iter().max_by_key(|owned| key_of(&**owned) == key)
}

fn is_serve_service(service: &Service) -> bool {
    [labels::SERVE, labels::ORIGIN_KIND].iter().all(|label| service.labels().contains_key(*label))
}

impl Reconcile for Reconciler {
    const KIND: &str = "RayService";
    type Memory = (Memory, Settling);

    fn keys(&self) -> Vec<ObjectKey> {
        self.caches.ray_services.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, (memory, settling): &mut Self::Memory) -> Result<Next> {
        let is_ours = |service: &Arc<RayService>| !is_managed_elsewhere(service.spec.managed_by.as_deref());
        let Some(service) = self.caches.ray_services.get(key).filter(is_ours) else { return Ok(Next::Forget) };
        if is_deleting(&*service) {
            write::set_finalizer(&self.caches.client, &*service, KUBERAY_FINALIZER, false).await?;
            return Ok(Next::Forget);
        }
        let mut clusters = self.caches.ray_clusters.owned_by(&*service);
        let mut seen = Seen { is_suspending: !clusters.is_empty(), ..Seen::default() };
        let taken_names = clusters.iter().map(|cluster| cluster.name_any()).collect();
        clusters.retain(|cluster| !is_deleting(&**cluster));
        memory.0.retain(|uid, _| clusters.iter().any(|cluster| cluster.metadata.uid == *uid));

        let (healing, goal) = (Healing::read(service.annotations()).0, Goal::of(&service));
        seen.obstacle = goal
            .as_ref()
            .err()
            .map(|problems| Ailment::starting(UnhealthyReason::ValidationFailed, problems.to_string()));
        let goal = goal.ok().filter(|_| !service.spec.suspend);
        let cast = Cast::of(&service, goal.as_ref(), clusters, self.selected(&service).as_deref());
        let mut pass = Pass { reconciler: self, service: &service, healing, goal: goal.as_ref(), cast, taken_names };
        let pause = healing.period.min(LONGEST_PAUSE);
        let outcome = if service.spec.suspend {
            self.remove_services(&service, &mut pass.cast).await
        } else {
            let span = settling.span(&service);
            let Some(checked) = pass.check(memory).instrument(span.clone()).await else {
                return Ok(Next::After(pause));
            };
            pass.act(checked, &mut seen).instrument(span).await
        };
        self.report(&service, &mut seen, outcome.as_ref().err()).await?;

        // A condemned RayCluster stays until its successor has inherited its record.
        if outcome.is_ok() && (service.spec.suspend || pass.cast.wanted.is_some()) {
            let Cast { members, active, wanted } = &mut pass.cast;
            for (index, member) in members.iter_mut().enumerate() {
                let retirement = &mut memory.of(&member.cluster).retirement;
                if [*active, *wanted].contains(&Some(index)) {
                    *retirement = Retirement::default();
                } else if let Err(error) = self.retire(&service, &healing, member, retirement).await
                    && !write::is_stale(&error)
                {
                    tracing::warn!(service = %key, cause = ?write::explain(&error), "retiring a RayCluster");
                }
            }
        }
        // No back-off: whatever failed, the applications' health still has to be watched.
        Ok(match seen.ailment().map(|ailment| ailment.reason) {
            _ if service.spec.suspend && !seen.is_suspending && outcome.is_ok() => Next::OnChange,
            Some(UnhealthyReason::SubmittingConfig | UnhealthyReason::Deploying) => {
                Next::After(pause.min(CHANGING_PERIOD))
            }
            _ => Next::After(pause),
        })
    }
}

impl Reconciler {
    pub fn new(caches: Arc<Caches>) -> Self {
        Self { caches, dashboard: Dashboard::default() }
    }

    /// The serve Service's selector is the record of which RayCluster is active. Status stands in if it is deleted.
    fn selected(&self, service: &RayService) -> Option<String> {
        let by_service = serve_service(&self.caches, service).and_then(|it| Some(selected_cluster(&it)?.to_owned()));
        by_service.or_else(|| Some(service.status.as_ref()?.active_service_status.ray_cluster_name.clone()))
    }

    /// The serve Service goes first, since others are made after its pattern.
    async fn remove_services(&self, service: &RayService, cast: &mut Cast) -> Result<()> {
        cast.active = None;
        let mut owned = self.caches.services.owned_by(service);
        owned.sort_by_key(|owned| !is_serve_service(owned));
        for owned in owned {
            ensure::remove_child(&self.caches, service, &*owned).await?;
        }
        Ok(())
    }

    async fn report(&self, service: &RayService, seen: &mut Seen, error: Option<&anyhow::Error>) -> Result<()> {
        match error {
            // What was seen may not be what was decided, and the watch is about to bring another pass.
            Some(error) if write::is_stale(error) => return Ok(()),
            Some(error) => {
                seen.obstacle = Some(Ailment::starting(UnhealthyReason::ReconcileFailed, write::explain(error)))
            }
            None => {}
        }
        let before = service.status.clone().unwrap_or_default();
        let Some(status) = status::next(service, &before, seen, Timestamp::now()) else { return Ok(()) };
        if !write::status(&self.caches.client, service, &status).await? {
            return Ok(());
        }
        let [was, is] = [&before, &status].map(|status| conditions::find(&status.conditions, SETTLED));
        if let Some(is) = is.filter(|is| was.is_none_or(|was| (&was.reason, &was.message) != (&is.reason, &is.message)))
        {
            match UnhealthyReason::from_name(&is.reason) {
                Some(UnhealthyReason::ValidationFailed) => {
                    self.caches.events.warning(service, WarningEvent::InvalidRayServiceSpec, &is.message)
                }
                Some(UnhealthyReason::ReconcileFailed) => {
                    self.caches.events.warning(service, WarningEvent::ReconcileFailed, &is.message)
                }
                _ => {}
            }
        }
        if before.observed_generation != status.observed_generation {
            for warning in service.spec.warnings(service.annotations()) {
                self.caches.events.warning(service, WarningEvent::RayServiceSpecWarning, &format!("spec.{warning}"));
            }
        }
        Ok(())
    }
}
