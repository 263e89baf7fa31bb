//! The service that the soak runs.

use anyhow::Result;
use rayfleet_lab::example::{Example, NAME, WORKER_GROUPS, on_extra_node};
use serde_json::json;

use crate::streams::with_engine;

/// The last good revision.
#[derive(Default)]
pub struct Revision {
    pub code: u32,
    pub setting: u32,
}

impl Revision {
    /// Timers are shortened, so that failbacks, drains, rollbacks and scaling happen between the faults.
    pub fn example(&self) -> Result<Example> {
        let example = Example::read()?.with_code_edit("import socket", &format!("import socket  # {}", self.code));
        let deployment = json!({
            "name": "WordCount",
            "max_ongoing_requests": 200 + self.setting,
            // A replica that asks for no CPU may run on the head, where no fault of a worker reaches it.
            "ray_actor_options": {"num_cpus": 0.1},
            "autoscaling_config": {
                "min_replicas": 1,
                "max_replicas": 2,
                "target_ongoing_requests": 40,
                "look_back_period_s": 11,
                "upscale_delay_s": 1,
                "downscale_delay_s": 15,
            },
        });
        let application = json!({"name": NAME, "import_path": "word_count:app", "deployments": [deployment]});
        let config = json!({"logging_config": {"enable_access_log": false}, "applications": [application]});
        let workers = example.service["spec"]["rayService"]["rayClusterConfig"]["workerGroupSpecs"][0].clone();
        Ok(with_engine(example.with_faults())
            .with("rayService.serveConfigV2", config.to_string().into())
            .with(WORKER_GROUPS, json!([on_extra_node(workers)]))
            .with_heads_starting_in_turn()
            .with("failover.failbackAfter", json!("5s"))
            .with("failover.appAfter", json!("1m"))
            .with("traffic.drain", json!("30s"))
            .with("rayService.rayClusterDeletionDelaySeconds", json!(25)))
    }
}
