//! The room in this cluster: what each node has free, and what its node autoscaler would add.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, ResourceExt, api::ObjectMeta, runtime::watcher::Config};
use rayfleet_proto::{self as proto, BoundPods, InventoryUpdate, ServiceRef};
use rayfleet_resources::{
    names::ObjectKey,
    quantity::Quantity,
    ray::{RayService, labels},
    scheduling::{self, Amounts, Taint},
    yaml,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};

use crate::kubernetes::{Cache, Caches, key_of, owner_key};

/// In a busy cluster some pod is always coming or going.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// After this the control plane is told that the room is unknown, so that it does not wait for it.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_POOL_NODES: usize = 5000;
const PODS_PER_NODE: u64 = 110_000;

/// A pool of nodes that a node autoscaler grows.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NodePool {
    /// The most that it may have. Those that exist are told by `labels`.
    max_nodes: usize,
    labels: BTreeMap<String, String>,
    /// Of one node, after what its DaemonSets take.
    allocatable: BTreeMap<String, Quantity>,
    #[serde(default)]
    taints: Vec<Taint>,
}

pub fn node_pool(text: &str) -> Result<NodePool, String> {
    let pool =
        NodePool::deserialize(yaml::documents(text)?.pop().unwrap_or_default()).map_err(|error| error.to_string())?;
    (pool.max_nodes <= MAX_POOL_NODES).then_some(pool).ok_or(format!("maxNodes must be at most {MAX_POOL_NODES}"))
}

/// All that is kept of any pod that has a node.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
struct Tenant {
    metadata: ObjectMeta,
    spec: Claim,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
struct Claim {
    node: String,
    requests: Amounts,
}

impl From<Value> for Claim {
    fn from(spec: Value) -> Self {
        Self {
            node: spec["nodeName"].as_str().unwrap_or_default().to_owned(),
            requests: scheduling::pod_requests(&spec),
        }
    }
}

fn trim_tenant(mut tenant: Tenant) -> Option<Tenant> {
    tenant.labels_mut().retain(|name, _| [labels::CLUSTER, labels::GROUP].contains(&name.as_str()));
    let ObjectMeta { name, namespace, labels, deletion_timestamp, .. } = tenant.metadata;
    Some(Tenant {
        metadata: ObjectMeta { name, namespace, labels, deletion_timestamp, ..ObjectMeta::default() },
        ..tenant
    })
}

fn trim_node(node: core::Node) -> Option<core::Node> {
    let metadata = ObjectMeta { name: node.metadata.name, labels: node.metadata.labels, ..ObjectMeta::default() };
    let status = node.status.map(|status| core::NodeStatus { allocatable: status.allocatable, ..Default::default() });
    Some(core::Node { metadata, spec: node.spec, status })
}

struct Watched {
    nodes: Arc<Cache<core::Node>>,
    tenants: Arc<Cache<Tenant>>,
}

pub struct Inventory {
    caches: Arc<Caches>,
    pools: Vec<NodePool>,
    watched: OnceCell<Watched>,
    has_changed: AtomicBool,
}

/// What one session has been told.
#[derive(Default)]
pub struct Told {
    at: Option<Instant>,
    nodes: BTreeMap<String, proto::Node>,
    bound: Vec<BoundPods>,
}

impl Inventory {
    /// Returns once it has something to tell.
    pub async fn start(caches: Arc<Caches>, pools: Vec<NodePool>) -> Arc<Self> {
        let inventory = Arc::new(Self { caches, pools, watched: OnceCell::new(), has_changed: AtomicBool::new(false) });
        if !inventory.caches.scope.is_whole_cluster() {
            return inventory;
        }
        let filled = inventory.clone();
        let watch = tokio::spawn(async move {
            let placed = Config::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
            let client = &filled.caches.client;
            let (nodes, tenants) = tokio::join!(
                Cache::start(client, Config::default(), trim_node),
                Cache::start(client, placed, trim_tenant)
            );
            let _ = filled.watched.set(Watched { nodes: nodes.clone(), tenants: tenants.clone() });
            let (for_nodes, for_tenants) = (filled.clone(), filled.clone());
            nodes.listen(move |_| for_nodes.has_changed.store(true, Ordering::Relaxed));
            tenants.listen(move |_| for_tenants.has_changed.store(true, Ordering::Relaxed));
        });
        if timeout(FIRST_LIST_TIMEOUT, watch).await.is_err() {
            tracing::warn!("nodes and pods cannot be listed yet, so copies are placed here without a look at the room");
        }
        inventory
    }

    pub fn update(&self, told: &mut Told) -> Option<InventoryUpdate> {
        let complete = told.at.is_none();
        let is_due = told.at.is_none_or(|at| at.elapsed() >= SHORTEST_PERIOD);
        if !is_due || !(self.has_changed.swap(false, Ordering::Relaxed) || complete) {
            return None;
        }
        let (nodes, bound) = self.watched.get().map(|watched| self.survey(watched)).unwrap_or_default();
        let changed: Vec<_> = nodes.values().filter(|node| told.nodes.get(&node.name) != Some(node)).cloned().collect();
        let removed_nodes: Vec<_> = told.nodes.keys().filter(|name| !nodes.contains_key(*name)).cloned().collect();
        let is_news = complete || !changed.is_empty() || !removed_nodes.is_empty() || bound != told.bound;
        *told = Told { at: Some(Instant::now()), nodes, bound: bound.clone() };
        is_news.then_some(InventoryUpdate { complete, nodes: changed, removed_nodes, bound })
    }

    fn survey(&self, watched: &Watched) -> (BTreeMap<String, proto::Node>, Vec<BoundPods>) {
        let mut nodes: BTreeMap<_, _> =
            watched.nodes.all().iter().map(|node| (node.name_any(), describe(node))).collect();
        let mut bound = BTreeMap::<ObjectKey, BTreeMap<String, u64>>::new();
        for tenant in watched.tenants.all() {
            if let Some(node) = nodes.get_mut(&tenant.spec.node) {
                scheduling::combine(&mut node.free, &tenant.spec.requests, u64::saturating_sub);
            }
            if let Some((service, group)) = self.part_of(&tenant) {
                *bound.entry(service).or_default().entry(group).or_default() += 1;
            }
        }
        let spare: Vec<_> =
            self.pools.iter().enumerate().flat_map(|(index, pool)| pool.spare_nodes(index, &nodes)).collect();
        nodes.extend(spare.into_iter().map(|node| (node.name.clone(), node)));
        let bound = bound
            .into_iter()
            .map(|(key, groups)| BoundPods { service: Some(ServiceRef::new(key.namespace, key.name)), groups });
        (nodes, bound.collect())
    }

    /// One that is being deleted does not count: its replacement will need room again.
    fn part_of(&self, tenant: &Tenant) -> Option<(ObjectKey, String)> {
        let name = tenant.labels().get(labels::CLUSTER).filter(|_| tenant.meta().deletion_timestamp.is_none())?.clone();
        let cluster = self.caches.ray_clusters.get(&ObjectKey { name, ..key_of(tenant) })?;
        let pinned = super::clusters::is_pinned(&cluster).then(|| key_of(&*cluster).as_pinned());
        Some((pinned.or_else(|| owner_key::<RayService>(&*cluster))?, tenant.labels().get(labels::GROUP)?.clone()))
    }
}

fn describe(node: &core::Node) -> proto::Node {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).cloned();
    let taints = taints.map(|it| proto::Taint { key: it.key, value: it.value.unwrap_or_default(), effect: it.effect });
    let free = scheduling::amounts(&serde_json::json!(node.status.as_ref().map(|status| &status.allocatable)));
    proto::Node { name: node.name_any(), labels: node.labels().clone(), taints: taints.collect(), free }
}

impl NodePool {
    fn spare_nodes(&self, index: usize, real: &BTreeMap<String, proto::Node>) -> Vec<proto::Node> {
        let is_in_pool =
            |node: &&proto::Node| self.labels.iter().all(|(name, value)| node.labels.get(name) == Some(value));
        let mut free = Amounts::from([("pods".to_owned(), PODS_PER_NODE)]);
        free.extend(self.allocatable.iter().map(|(name, amount)| (name.clone(), amount.millis())));
        let taints: Vec<_> = self
            .taints
            .iter()
            .cloned()
            .map(|Taint { key, value, effect }| proto::Taint { key, value, effect })
            .collect();
        // No real node's name has a slash.
        let spare = |number| proto::Node {
            name: format!("pool-{index}/{number}"),
            labels: self.labels.clone(),
            taints: taints.clone(),
            free: free.clone(),
        };
        (real.values().filter(is_in_pool).count()..self.max_nodes).map(spare).collect()
    }
}
