//! The link to the control plane. It meets the reconcilers only in Ray objects and their status, so they go on
//! without it, and do not know that it exists.

mod assignment;
mod clusters;
mod copies;
mod delivery;
mod dependencies;
mod exposure;
mod health_checks;
mod identity;
mod incoming;
mod inventory;
mod ledger;
mod onlooking;
mod readiness;
mod report;
mod session;
mod waking;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use clap::Args;
use rayfleet_resources::{names, namespaces::NamespacePolicy, ray::RayService};
use rayfleet_startup::{
    join,
    listen::bind,
    renewal::{AddressOptions, CertificateRenewer},
};

use self::{
    clusters::Clusters,
    copies::Copies,
    dependencies::Dependencies,
    exposure::Exposure,
    identity::IdentitySecret,
    inventory::{Inventory, NodePool},
    onlooking::Onlooking,
    readiness::Readiness,
    session::Session,
};
use crate::{
    kubernetes::{AGENT_SERVICE, Caches, Workers, controller, key_of, owner_key},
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
    addresses: AddressOptions,
    /// Let the fleet use only such namespaces, as in `ml` or `team-*`; may be repeated. Those called kube-*, and the
    /// agent's own, must be named in full [default: all but those]
    #[arg(long, value_name = "PATTERN", value_parser = pattern, value_delimiter = ',')]
    allow_namespace: Vec<String>,
    /// Where to serve /ready/NAMESPACE/NAME to load balancers, and /healthz
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Where to let the fleet's gateways wake a warm standby
    #[arg(long, value_name = "ADDR")]
    wake_listen: Option<SocketAddr>,
    #[command(flatten)]
    exposure: Exposure,
    /// Room that a node autoscaler would add, as `{maxNodes: 4, labels: {pool: gpu}, allocatable: {cpu: 8, ...},
    /// taints: [...]}`; may be repeated
    #[arg(long, value_name = "YAML", value_parser = inventory::node_pool)]
    node_pool: Vec<NodePool>,
}

fn pattern(text: &str) -> Result<String, String> {
    names::dns_label(&text.strip_suffix('*').map_or(text.to_owned(), |start| format!("{start}x")))
        .map(|()| text.to_owned())
}

fn namespace_policy(allowed: Vec<String>, own: &str) -> NamespacePolicy {
    // A kubeconfig that names no namespace puts the agent where services go that name none.
    if own == "default" {
        tracing::warn!("the agent keeps its identity in the namespace default, where the fleet's pods can read it");
    }
    let reserved = ["kube-*", "rayfleet", own].into_iter().filter(|name| *name != "default").map(str::to_owned);
    NamespacePolicy { allowed, reserved: reserved.collect() }
}

/// Returns only if the agent cannot listen, or was meant to join a fleet and cannot.
pub async fn run(caches: Arc<Caches>, roles: &Roles, leadership: &Leadership, options: Options) -> Result<()> {
    let readiness = Readiness::new(caches.clone());
    if let Some(address) = options.listen {
        tokio::spawn(health_checks::serve(bind(address).await?, readiness.clone()));
    }
    let wake_listen = options.wake_listen;
    let waking = async {
        let Some(address) = wake_listen else { return Ok(()) };
        waking::serve(bind(address).await?, readiness).await
    };
    tokio::try_join!(waking, lead(caches, roles, leadership, options)).map(drop)
}

async fn lead(caches: Arc<Caches>, roles: &Roles, leadership: &Leadership, options: Options) -> Result<()> {
    let Options { join: token, exposure, node_pool, addresses, allow_namespace, .. } = options;
    let mut leading = roles.permit(&[Role::Operating, Role::StoodDown, Role::BesideKubeRay]);
    leading.wait_for(|is_leading| *is_leading).await?;
    let (secret, cluster_id) = (IdentitySecret::new(&caches.client), identity::of_cluster(&caches.client).await?);
    let Some(identity) = join::load_or_join(&secret, token.as_deref(), join::Role::Member, &cluster_id).await? else {
        tracing::info!("no identity and no --join: running as a stand-alone Ray operator");
        return std::future::pending().await;
    };
    if !exposure.is_chosen() {
        tracing::warn!(
            "no gateway can reach this member's copies: set --node-address, --load-balancer or --url-template"
        );
    }
    let allowed = allow_namespace.into_iter().chain(caches.scope.0.clone()).collect();
    let namespaces = namespace_policy(allowed, caches.client.default_namespace());
    let copies = Arc::new(Copies::new(caches.clone(), identity.fleet_id.clone(), exposure, namespaces, roles));
    let workers = Workers::start(copies.clone(), leading.clone());
    caches.ray_services.listen(workers.waker(|service| Some(key_of(service))));
    caches.services.listen(workers.waker(owner_key::<RayService>));
    let (own_service_changed, mut changes) = tokio::sync::watch::channel(());
    caches.services.listen(move |service| {
        own_service_changed.send_if_modified(|()| key_of(service).name == AGENT_SERVICE);
    });
    let reporting = copies.clone();
    tokio::spawn(async move {
        while changes.changed().await.is_ok() {
            reporting.report_everything();
        }
    });
    let onlooking = Arc::new(Onlooking { copies: copies.clone(), dashboard: Dashboard::default() });
    ray_service::follow_changes(
        &caches,
        &Workers::start(onlooking, roles.permit(&[Role::StoodDown, Role::BesideKubeRay])),
    );
    let clusters = Workers::start(Arc::new(Clusters::new(copies.clone())), leading.clone());
    caches.ray_clusters.listen(clusters.waker(|cluster| controller(cluster).is_none().then(|| key_of(cluster))));
    let dependencies = Workers::start(Arc::new(Dependencies::new(copies)), leading.clone());
    let inventory = Inventory::start(caches, node_pool).await;
    let (renewer, standing) = (CertificateRenewer::new(secret, identity, addresses), leadership.standings());
    let session = Session { renewer, cluster_id, copies: workers, clusters, dependencies, inventory, standing };
    tokio::select! {
        outcome = session.keep_up(leading) => outcome,
        never = session.renewer.keep_fresh() => match never {},
    }
}
