//! The link to the control plane. It only writes RayServices and reads their status, so the reconcilers go on
//! without it, and do not know that it exists.

mod assignment;
mod copies;
mod delivery;
mod exposure;
mod identity;
mod onlooking;
mod report;
mod session;

use std::sync::Arc;

use anyhow::Result;
use rayfleet_resources::ray::RayService;
use rayfleet_startup::join;

pub use self::exposure::Exposure;
use self::{copies::Copies, identity::IdentitySecret, onlooking::Onlooking};
use crate::{
    kubernetes::{Caches, Workers, key_of, owner_key},
    ray_service::{self, Dashboard},
    role::{Leadership, Role, Roles},
};

/// Returns only if the agent was meant to join a fleet and cannot.
pub async fn run(
    caches: Arc<Caches>,
    roles: &Roles,
    leadership: &Leadership,
    token: Option<&str>,
    exposure: Exposure,
) -> Result<()> {
    let mut leading = roles.permit(&[Role::Operating, Role::StoodDown, Role::BesideKubeRay]);
    leading.wait_for(|is_leading| *is_leading).await?;
    let Some(identity) = join::load_or_join(&IdentitySecret::new(&caches.client), token, join::Role::Member).await?
    else {
        tracing::info!("no identity and no --join: running as a stand-alone Ray operator");
        return std::future::pending().await;
    };
    if !exposure.is_chosen() {
        tracing::warn!(
            "neither --node-address nor --load-balancer is set, so no gateway can reach this member's copies"
        );
    }
    let copies = Arc::new(Copies::new(caches.clone(), identity.fleet_id.clone(), exposure, roles));
    let workers = Workers::start(copies.clone(), leading.clone());
    caches.ray_services.listen(workers.waker(|service| Some(key_of(service))));
    caches.services.listen(workers.waker(owner_key::<RayService>));
    let onlooking = Arc::new(Onlooking { copies: copies.clone(), dashboard: Dashboard::default() });
    ray_service::follow_changes(
        &caches,
        &Workers::start(onlooking, roles.permit(&[Role::StoodDown, Role::BesideKubeRay])),
    );
    session::keep_up(&identity, &copies, &workers, leading, leadership.standings()).await
}
