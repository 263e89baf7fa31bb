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

use crate::kubernetes::{Cache, Caches, is_deleting, key_of, owner_key};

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
    /// The largest size of the pool. Its existing nodes are recognised by `labels`.
    max_nodes: usize,
    labels: BTreeMap<String, String>,
    /// The resources of one node, less what its DaemonSets take.
    allocatable: BTreeMap<String, Quantity>,
    #[serde(default)]
    taints: Vec<Taint>,
}

pub fn node_pool(text: &str) -> Result<NodePool, String> {
    let pool =
        NodePool::deserialize(yaml::documents(text)?.pop().unwrap_or_default()).map_err(|error| error.to_string())?;
    (pool.max_nodes <= MAX_POOL_NODES)
        .then_some(pool)
        .ok_or(format!("maxNodes must be at most {MAX_POOL_NODES}"))
}

/// All that is kept of any pod that has a node.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
struct ScheduledPod {
    metadata: ObjectMeta,
    spec: NodeAndRequests,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
struct NodeAndRequests {
    node: String,
    requests: Amounts,
}

impl From<Value> for NodeAndRequests {
    fn from(spec: Value) -> Self {
        Self {
            node: spec["nodeName"].as_str().unwrap_or_default().to_owned(),
            requests: scheduling::pod_requests(&spec),
        }
    }
}

fn trim_pod(mut pod: ScheduledPod) -> Option<ScheduledPod> {
    pod.labels_mut()
        .retain(|name, _| [labels::CLUSTER, labels::GROUP].contains(&name.as_str()));
    let ObjectMeta {
        name,
        namespace,
        labels,
        deletion_timestamp,
        ..
    } = pod.metadata;
    Some(ScheduledPod {
        metadata: ObjectMeta {
            name,
            namespace,
            labels,
            deletion_timestamp,
            ..ObjectMeta::default()
        },
        ..pod
    })
}

fn trim_node(node: core::Node) -> Option<core::Node> {
    let metadata = ObjectMeta {
        name: node.metadata.name,
        labels: node.metadata.labels,
        ..ObjectMeta::default()
    };
    let status = node.status.map(|status| core::NodeStatus {
        allocatable: status.allocatable,
        ..Default::default()
    });
    Some(core::Node {
        metadata,
        spec: node.spec,
        status,
    })
}

struct Watched {
    nodes: Arc<Cache<core::Node>>,
    pods: Arc<Cache<ScheduledPod>>,
}

pub struct Inventory {
    caches: Arc<Caches>,
    pools: Vec<NodePool>,
    watched: OnceCell<Watched>,
    has_changed: AtomicBool,
}

/// The inventory as it was last sent in one session.
#[derive(Default)]
pub struct LastSent {
    at: Option<Instant>,
    nodes: BTreeMap<String, proto::Node>,
    bound: Vec<BoundPods>,
}

impl Inventory {
    /// Returns once the nodes and pods have been listed, or that has timed out.
    pub async fn start(caches: Arc<Caches>, pools: Vec<NodePool>) -> Arc<Self> {
        let inventory = Arc::new(Self {
            caches,
            pools,
            watched: OnceCell::new(),
            has_changed: AtomicBool::new(false),
        });
        if !inventory.caches.scope.is_whole_cluster() {
            return inventory;
        }
        let filled = inventory.clone();
        let watch = tokio::spawn(async move {
            let placed = Config::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
            let client = &filled.caches.client;
            let (nodes, pods) = tokio::join!(
                Cache::start(client, Config::default(), trim_node),
                Cache::start(client, placed, trim_pod)
            );
            let _ = filled.watched.set(Watched {
                nodes: nodes.clone(),
                pods: pods.clone(),
            });
            let for_nodes = filled.clone();
            let for_pods = filled.clone();
            nodes.listen(move |_| for_nodes.has_changed.store(true, Ordering::Relaxed));
            pods.listen(move |_| for_pods.has_changed.store(true, Ordering::Relaxed));
        });
        if timeout(FIRST_LIST_TIMEOUT, watch).await.is_err() {
            tracing::warn!("nodes and pods cannot be listed yet, so copies are placed here without a look at the room");
        }
        inventory
    }

    pub fn update(&self, last_sent: &mut LastSent) -> Option<InventoryUpdate> {
        let complete = last_sent.at.is_none();
        let is_due = last_sent.at.is_none_or(|at| at.elapsed() >= SHORTEST_PERIOD);
        if !is_due || !(self.has_changed.swap(false, Ordering::Relaxed) || complete) {
            return None;
        }
        let (nodes, bound) = self
            .watched
            .get()
            .map(|watched| self.summarize(watched))
            .unwrap_or_default();
        let changed: Vec<_> = nodes
            .values()
            .filter(|node| last_sent.nodes.get(&node.name) != Some(node))
            .cloned()
            .collect();
        let removed_nodes: Vec<_> = last_sent
            .nodes
            .keys()
            .filter(|name| !nodes.contains_key(*name))
            .cloned()
            .collect();
        let has_update = complete || !changed.is_empty() || !removed_nodes.is_empty() || bound != last_sent.bound;
        *last_sent = LastSent {
            at: Some(Instant::now()),
            nodes,
            bound: bound.clone(),
        };
        has_update.then_some(InventoryUpdate {
            complete,
            nodes: changed,
            removed_nodes,
            bound,
        })
    }

    fn summarize(&self, watched: &Watched) -> (BTreeMap<String, proto::Node>, Vec<BoundPods>) {
        let mut nodes: BTreeMap<_, _> = watched
            .nodes
            .all()
            .iter()
            .map(|node| (node.name_any(), describe(node)))
            .collect();
        let mut bound = BTreeMap::<ObjectKey, BTreeMap<String, u64>>::new();
        for pod in watched.pods.all() {
            if let Some(node) = nodes.get_mut(&pod.spec.node) {
                scheduling::combine(&mut node.free, &pod.spec.requests, u64::saturating_sub);
            }
            if let Some((service, group)) = self.owner_and_group(&pod) {
                *bound.entry(service).or_default().entry(group).or_default() += 1;
            }
        }
        let spare: Vec<_> = self
            .pools
            .iter()
            .enumerate()
            .flat_map(|(index, pool)| pool.spare_nodes(index, &nodes))
            .collect();
        nodes.extend(spare.into_iter().map(|node| (node.name.clone(), node)));
        let bound = bound.into_iter().map(|(key, groups)| BoundPods {
            service: Some(ServiceRef::new(key.namespace, key.name)),
            groups,
        });
        (nodes, bound.collect())
    }

    /// A pod that is being deleted does not count: its replacement will need room again.
    fn owner_and_group(&self, pod: &ScheduledPod) -> Option<(ObjectKey, String)> {
        if is_deleting(pod) {
            return None;
        }
        let name = pod.labels().get(labels::CLUSTER)?.clone();
        let cluster = self.caches.ray_clusters.get(&ObjectKey { name, ..key_of(pod) })?;
        let pinned = super::pinned_clusters::is_pinned(&cluster).then(|| key_of(&*cluster).pinned_cluster_key());
        Some((
            pinned.or_else(|| owner_key::<RayService>(&*cluster))?,
            pod.labels().get(labels::GROUP)?.clone(),
        ))
    }
}

fn describe(node: &core::Node) -> proto::Node {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).cloned();
    let taints = taints.map(|it| proto::Taint {
        key: it.key,
        value: it.value.unwrap_or_default(),
        effect: it.effect,
    });
    let free = scheduling::amounts(&serde_json::json!(
        node.status.as_ref().map(|status| &status.allocatable)
    ));
    proto::Node {
        name: node.name_any(),
        labels: node.labels().clone(),
        taints: taints.collect(),
        free,
    }
}

impl NodePool {
    fn spare_nodes(&self, index: usize, real: &BTreeMap<String, proto::Node>) -> Vec<proto::Node> {
        let is_in_pool = |node: &&proto::Node| {
            self.labels
                .iter()
                .all(|(name, value)| node.labels.get(name) == Some(value))
        };
        let mut free = Amounts::from([("pods".to_owned(), PODS_PER_NODE)]);
        free.extend(
            self.allocatable
                .iter()
                .map(|(name, amount)| (name.clone(), amount.millis())),
        );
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
        (real.values().filter(is_in_pool).count()..self.max_nodes)
            .map(spare)
            .collect()
    }
}
