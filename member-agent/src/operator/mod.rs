//! The built-in Ray operator. It works from Ray objects alone, and does not know whether the cluster is in a fleet.

pub mod ray_cluster;
pub mod ray_service;

use std::sync::Arc;

use self::ray_cluster::FeatureGates;
use crate::{
    kubernetes::{Permit, Workers},
    serve::ServeMonitors,
};

/// Starts both reconcilers. They act while `operating` is true.
pub fn start(
    monitors: &Arc<ServeMonitors>,
    domain: String,
    gates: FeatureGates,
    operating: Permit,
    stood_down: Permit,
) {
    let caches = &monitors.caches;
    let clusters = ray_cluster::Reconciler {
        caches: caches.clone(),
        domain,
        gates,
    };
    ray_cluster::watch_objects(caches, &Workers::start(Arc::new(clusters), operating.clone()));

    let services = Workers::start(Arc::new(ray_service::Reconciler::new(monitors.clone())), operating);
    ray_service::watch_objects(caches, &services);
    monitors.on_request_check.add(move |key| services.wake(key));

    let notices = ray_service::StandDown(caches.clone());
    ray_service::watch_objects(caches, &Workers::start(Arc::new(notices), stood_down));
}
