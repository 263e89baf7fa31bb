//! When to submit a Serve config again. Ray tries an application's import and `runtime_env` three times at once, and
//! then never again, although the cause may be a package index or a bucket that was briefly away.

use std::time::Duration;

use tokio::time::Instant;

use crate::serve::{
    health::HealthIssue,
    state::{Application, ServeState},
};

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

/// A config that Ray holds, and has failed to build.
pub struct Redeploy {
    config_id: String,
    /// It stands while Ray tries again, so that the clocks which count the failure go on.
    pub issue: HealthIssue,
    pause: Duration,
    /// `None` while Ray is trying.
    due_at: Option<Instant>,
}

impl Redeploy {
    /// What follows from `before` and Ray's latest state, whose issue is `issue`.
    pub fn next(
        before: Option<Self>,
        config_id: &str,
        state: &ServeState,
        issue: Option<&HealthIssue>,
        now: Instant,
    ) -> Option<Self> {
        let before = before.filter(|before| before.config_id == config_id);
        let any = |test: fn(&Application) -> bool| state.applications.values().any(test);
        if !any(Application::has_failed_to_build) {
            return before.filter(|_| any(Application::is_building));
        }
        let (pause, due_at) = before.map_or((FIRST_PAUSE, None), |before| (before.pause, before.due_at));
        Some(Self {
            config_id: config_id.to_owned(),
            issue: issue?.clone(),
            pause,
            due_at: due_at.or(Some(now + pause)),
        })
    }

    /// Returns true once for each try.
    pub fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = self.due_at.take_if(|due_at| *due_at <= now).is_some();
        if is_due {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use rayfleet_reasons::member::UnhealthyReason;
    use serde_json::{Value, json};

    use super::*;

    fn next(before: Option<Redeploy>, config_id: &str, application: &Value, now: Instant) -> Option<Redeploy> {
        let state = serde_json::from_value(json!({"applications": {"chat": application}})).unwrap();
        let issue = HealthIssue::starting(UnhealthyReason::ApplicationFailed, "no such module");
        Redeploy::next(before, config_id, &state, Some(&issue), now)
    }

    #[test]
    fn a_failed_build_is_tried_again_with_growing_pauses() {
        let (start, mut redeploy, mut tries) = (Instant::now(), None, Vec::new());
        for second in 0..1000 {
            let now = start + Duration::from_secs(second);
            redeploy = next(redeploy, "a", &json!({"status": "DEPLOY_FAILED"}), now);
            if redeploy.as_mut().unwrap().take_turn(now) {
                tries.push(second);
            }
        }
        assert_eq!(tries, [10, 31, 72, 153, 314, 615, 916]);
    }

    #[test]
    fn the_failure_stands_until_the_application_is_built_or_the_config_changes() {
        let now = Instant::now();
        let after_failure = |config_id, application| {
            let failed = next(None, "a", &json!({"status": "DEPLOY_FAILED"}), now);
            next(failed, config_id, &application, now).is_some()
        };
        let with_deployment =
            |status, of_deployment| json!({"status": status, "deployments": {"Model": {"status": of_deployment}}});
        assert!(after_failure("a", json!({"status": "DEPLOYING"})));
        assert!(!after_failure("b", json!({"status": "DEPLOYING"})));
        assert!(!after_failure("a", with_deployment("DEPLOYING", "UPDATING")));
        assert!(!after_failure("a", with_deployment("DEPLOY_FAILED", "DEPLOY_FAILED")));
    }
}
