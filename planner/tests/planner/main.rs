//! The planner, driven through whole scenarios.

mod capacity;
mod controls;
mod demand;
mod drills;
mod events;
mod evidence;
mod faults;
mod incremental;
mod migration;
mod overflow;
mod placement;
mod preemption;
mod protection;
mod rollouts;
mod waiting;
mod world;

use serde_json::{Value, json};

fn with_standby(capacity_percent: u32, failback: &str) -> Value {
    json!({"placement": {"standby": {"count": 1, "capacityPercent": capacity_percent}}, "failover": {"failback": failback}})
}

fn hot() -> Value {
    with_standby(100, "Never")
}

fn warm() -> Value {
    with_standby(0, "Never")
}
