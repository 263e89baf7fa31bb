//! The built-in Ray operator. It works from Ray objects alone, and does not know whether the cluster is in a fleet.

pub mod ray_cluster;
pub mod ray_service;

use std::sync::Arc;

use crate::{
    kubernetes::{Permit, Workers},
    serve::ServeMonitors,
};

/// Starts both reconcilers. They act while `operating` is true.
pub async fn start(
    monitors: &Arc<ServeMonitors>,
    settings: ray_cluster::Settings,
    operating: Permit,
    stood_down: Permit,
) {
    let caches = &monitors.caches;
    let clusters = Arc::new(ray_cluster::Reconciler::new(caches.clone(), settings).await);
    clusters.watch_objects(&Workers::start(clusters.clone(), operating.clone()));

    let services = Workers::start(Arc::new(ray_service::Reconciler::new(monitors.clone())), operating);
    ray_service::watch_objects(caches, &services);
    monitors.on_request_check.add(move |key| services.wake(key));

    let notices = ray_service::StandDown(caches.clone());
    ray_service::watch_objects(caches, &Workers::start(Arc::new(notices), stood_down));
}
