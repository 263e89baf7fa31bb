//! The nodes that a node autoscaler would add, as the member's admin has declared them.

use std::collections::BTreeMap;

use rayfleet_proto as proto;
use rayfleet_resources::{
    quantity::Quantity,
    scheduling::{Amounts, Taint},
    yaml,
};
use serde::Deserialize;

const MAX_POOL_NODES: usize = 5000;
const PODS_PER_NODE: u64 = 110;

/// A pool of nodes that a node autoscaler grows.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NodePool {
    /// The largest size of the pool. Its existing nodes are recognised by `labels`.
    max_nodes: usize,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// The resources of one node, less what its DaemonSets take. Without any, a node takes one pod of any size.
    #[serde(default)]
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

impl NodePool {
    pub fn spare_nodes(&self, index: usize, real: &BTreeMap<String, proto::Node>) -> Vec<proto::Node> {
        let is_in_pool = |node: &&proto::Node| {
            self.labels
                .iter()
                .all(|(name, value)| node.labels.get(name) == Some(value))
        };
        let pods = if self.allocatable.is_empty() { 1 } else { PODS_PER_NODE };
        let mut free = Amounts::from([("pods".to_owned(), pods * 1000)]);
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
            declared: true,
        };
        (real.values().filter(is_in_pool).count()..self.max_nodes)
            .map(spare)
            .collect()
    }
}
