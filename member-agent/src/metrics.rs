//! What the agent tells Prometheus.

use std::sync::Arc;

use rayfleet_startup::metrics::{MetricsSource, Registry};
use tokio::sync::watch;

use crate::{
    kubernetes::{Caches, FAILED_PASSES, PASS_SECONDS},
    leader_election::LeadershipState,
};

pub struct AgentMetrics {
    pub caches: Arc<Caches>,
    pub leadership: watch::Receiver<LeadershipState>,
}

impl MetricsSource for AgentMetrics {
    /// Always, once the caches are filled. Load balancers must still reach it while the Kubernetes API is away.
    fn is_ready(&self) -> bool {
        true
    }

    async fn measure(&self, registry: &mut Registry) {
        let LeadershipState {
            is_leading,
            is_api_unreachable,
            ..
        } = *self.leadership.borrow();
        let caches = &self.caches;
        registry.gauge("agent_leader", "1 while this replica holds the Lease", is_leading);
        registry.gauge(
            "agent_kubernetes_reachable",
            "1 while the Kubernetes API answers",
            !is_api_unreachable,
        );
        let counts = [
            ("RayService", caches.ray_services.count()),
            ("RayCluster", caches.ray_clusters.count()),
            ("Pod", caches.pods.count()),
        ];
        let counts = counts.map(|(kind, count)| (vec![("kind", kind.to_owned())], count as f64));
        registry.gauges("agent_objects", "The Ray objects and pods that it watches", counts);
        registry.add(
            "agent_pass_seconds",
            "The time of one pass over one object",
            PASS_SECONDS.clone(),
        );
        registry.add(
            "agent_failed_passes",
            "Those that ended in an error",
            FAILED_PASSES.clone(),
        );
    }
}
