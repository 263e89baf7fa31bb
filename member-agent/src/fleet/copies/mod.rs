//! The fleet's copies in this member: writing them as instructed, and reporting how they are.

mod apply;
pub mod assignment;
mod beside_kuberay;
mod companions;
mod config_maps;
mod delivery;
mod drift;
mod new_cluster;
mod ownership;
mod reconciler;
mod report;
mod reporter;
mod table;

use std::sync::Arc;

use rayfleet_resources::ray::RayService;
use tokio::sync::Notify;

use self::{beside_kuberay::BesideKubeRay, reconciler::CopyReconciler, reporter::Reporter, table::CopyTable};
use super::{exposure::Exposure, membership::Membership};
use crate::{
    kubernetes::{Permit, Workers, is_agents_own, key_of, owner_key},
    mode::{Mode, ModeSwitch},
    operator::ray_service,
    serve::ServeMonitors,
};

pub struct Copies {
    pub table: Arc<CopyTable>,
    pub workers: Arc<Workers<CopyReconciler>>,
    pub reporter: Arc<Reporter>,
}

impl Copies {
    pub fn start(
        membership: &Arc<Membership>,
        monitors: Arc<ServeMonitors>,
        exposure: Arc<Exposure>,
        modes: &ModeSwitch,
        leading: Permit,
        reports_ready: Arc<Notify>,
    ) -> Self {
        let caches = &membership.caches;
        let table = Arc::new(CopyTable::new(reports_ready));

        let reconciler = CopyReconciler {
            membership: membership.clone(),
            exposure: exposure.clone(),
            table: table.clone(),
        };
        let workers = Workers::start(Arc::new(reconciler), leading);
        caches
            .ray_services
            .listen(workers.waker(|service| Some(key_of(service))));
        caches.services.listen(workers.waker(owner_key::<RayService>));
        let for_replicas = workers.clone();
        monitors.on_replica_change.add(move |key| for_replicas.wake(key));

        let observers = BesideKubeRay {
            membership: membership.clone(),
            monitors: monitors.clone(),
            table: table.clone(),
        };
        let observers = Workers::start(
            Arc::new(observers),
            modes.permit(&[Mode::StoodDown, Mode::BesideKubeRay]),
        );
        ray_service::watch_objects(caches, &observers);
        monitors.on_request_check.add(move |key| observers.wake(key));

        let reporter = Arc::new(Reporter {
            membership: membership.clone(),
            monitors,
            exposure,
            table: table.clone(),
            is_operating: modes.permit(&[Mode::Operating]),
            is_stood_down: modes.permit(&[Mode::StoodDown]),
        });
        // Every report holds an address that comes from one of the agent's own Services.
        let for_address = reporter.clone();
        caches.services.listen(move |service| {
            if is_agents_own(service) {
                for_address.report_everything();
            }
        });
        Self {
            table,
            workers,
            reporter,
        }
    }
}
