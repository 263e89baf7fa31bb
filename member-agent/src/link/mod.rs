//! The link to the control plane. It only writes RayServices and reads their status, so the reconcilers go on
//! without it, and do not know that it exists.

mod assignment;
mod copies;
mod delivery;
mod dependencies;
mod exposure;
mod identity;
mod inventory;
mod onlooking;
mod report;
mod session;

use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use rayfleet_resources::ray::RayService;
use rayfleet_startup::join;

use self::{
    copies::Copies,
    dependencies::Dependencies,
    exposure::Exposure,
    identity::IdentitySecret,
    inventory::{Inventory, NodePool},
    onlooking::Onlooking,
    session::Session,
};
use crate::{
    kubernetes::{Caches, Workers, key_of, owner_key},
    ray_service::{self, Dashboard},
    role::{Leadership, Role, Roles},
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// From `rayfleet token create --member`. An identity that is already in the agent's Secret wins over it;
    /// with neither, the agent is a stand-alone Ray operator
    #[arg(long, value_name = "TOKEN", env = "RAYFLEET_JOIN", hide_env_values = true)]
    join: Option<String>,
    #[command(flatten)]
    exposure: Exposure,
    /// Room that a node autoscaler would add, as `{maxNodes: 4, labels: {pool: gpu}, allocatable: {cpu: 8, ...},
    /// taints: [...]}`; may be repeated
    #[arg(long, value_name = "YAML", value_parser = inventory::node_pool)]
    node_pool: Vec<NodePool>,
}

/// Returns only if the agent was meant to join a fleet and cannot.
pub async fn run(caches: Arc<Caches>, roles: &Roles, leadership: &Leadership, options: Options) -> Result<()> {
    let Options { join: token, exposure, node_pool } = options;
    let mut leading = roles.permit(&[Role::Operating, Role::StoodDown, Role::BesideKubeRay]);
    leading.wait_for(|is_leading| *is_leading).await?;
    let Some(identity) =
        join::load_or_join(&IdentitySecret::new(&caches.client), token.as_deref(), join::Role::Member).await?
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
    let dependencies = Workers::start(Arc::new(Dependencies::new(copies)), leading.clone());
    let inventory = Inventory::start(caches, node_pool).await;
    Session { identity, copies: workers, dependencies, inventory, standing: leadership.standings() }
        .keep_up(leading)
        .await
}
