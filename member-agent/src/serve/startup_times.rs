//! How long replicas take to start. Ray gives only the moment at which each was asked for.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::state::ServeState;

#[derive(Default)]
pub struct StartupTimes {
    /// The ids of the replicas that were starting in the last answer.
    starting: BTreeSet<String>,
    /// By deployment, for its latest replica.
    seconds: BTreeMap<String, u32>,
}

impl StartupTimes {
    pub fn record(&mut self, state: &ServeState, now: Timestamp) {
        let mut next = Self::default();
        for (id, deployment) in state.deployments() {
            let replicas = || deployment.replicas.iter();
            let started = replicas().filter(|it| it.is_running() && self.starting.contains(&it.replica_id));
            let times = started.map(|it| (now.as_duration().as_secs_f64() - it.start_time_s).ceil() as u32);
            if let Some(seconds) = times.max().or(self.seconds.get(&id).copied()) {
                next.seconds.insert(id, seconds);
            }
            let starting = replicas().filter(|replica| replica.is_starting());
            next.starting.extend(starting.map(|replica| replica.replica_id.clone()));
        }
        *self = next;
    }

    /// 0 if no replica of the deployment has been seen to start.
    pub fn seconds(&self, deployment: &str) -> u32 {
        self.seconds.get(deployment).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::samples::at;

    #[test]
    fn only_a_replica_that_was_seen_starting_is_timed() {
        let mut times = StartupTimes::default();
        let mut after = |second, state| {
            let replica = |id, state| json!({"replica_id": id, "state": state, "start_time_s": at(0).as_second()});
            let model = json!({"replicas": [replica("old", "RUNNING"), replica("new", state)]});
            let state = json!({"applications": {"chat": {"deployments": {"Model": model}}}});
            times.record(&serde_json::from_value(state).unwrap(), at(second));
            times.seconds("chat#Model")
        };
        assert_eq!(
            [after(5, "STARTING"), after(42, "RUNNING"), after(99, "RUNNING")],
            [0, 42, 42]
        );
    }
}
