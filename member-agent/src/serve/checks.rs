//! The results of one head's checks. A failure counts only once it has been repeated.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::healing::Healing;
use tokio::time::Instant;

use super::{
    dashboard::AnswerTimeout,
    health::{HealthIssue, IssueKind, ServeHealth},
    startup_times::StartupTimes,
    state::{Contents, ServeState},
};
use crate::kubernetes::write;

/// Ray has no watch, so it is asked this often while an application deploys.
pub const DEPLOYING_PERIOD: Duration = Duration::from_millis(400);
/// A busy head answers late while its workers go on serving. So time-outs do not count for this long after an answer.
const SLOW_HEAD_GRACE: Duration = Duration::from_secs(120);
/// While Serve's controller recovers, the answer from before counts for up to this long.
pub const RECOVERY_GRACE: Duration = Duration::from_secs(30);

pub enum Reading {
    State(Arc<ServeState>),
    Unreachable(HealthIssue),
    /// Checks have failed, but fewer than the threshold, and there is no earlier answer to go by.
    Undecided,
}

#[derive(Default)]
pub struct HeadChecks {
    /// The answer that counts. It is older than `latest` while failures are below the threshold.
    accepted: Option<Arc<ServeState>>,
    /// `None` if the last check failed.
    latest: Option<Arc<ServeState>>,
    failures: u32,
    cause: String,
    last_answer: Option<Instant>,
    recovering_since: Option<Instant>,
    startup_times: StartupTimes,
}

impl HeadChecks {
    pub fn accepted(&self) -> Option<&ServeState> {
        self.accepted.as_deref()
    }

    /// What runs, by the accepted answer.
    pub fn contents(&self) -> Option<Contents> {
        let mut contents = self.accepted()?.contents();
        for (id, size) in &mut contents.deployments {
            size.startup_seconds = self.startup_times.seconds(id);
        }
        Some(contents)
    }

    pub fn latest(&self) -> Option<Arc<ServeState>> {
        self.latest.clone()
    }

    /// The time from one check to the next.
    pub fn period(&self, healing: &Healing) -> Duration {
        let is_deploying = self.failures == 0 && self.accepted().is_some_and(ServeState::is_deploying);
        if is_deploying {
            healing.period.min(DEPLOYING_PERIOD)
        } else {
            healing.period
        }
    }

    pub fn record(&mut self, answer: Result<ServeState>, threshold: u32) {
        match answer {
            Ok(state) => self.record_state(Arc::new(state), threshold),
            Err(error) => self.record_error(&error, threshold),
        }
    }

    fn record_state(&mut self, state: Arc<ServeState>, threshold: u32) {
        self.last_answer = Some(Instant::now());
        self.startup_times.record(&state, Timestamp::now());
        self.recovering_since = state
            .is_recovering()
            .then(|| self.recovering_since.unwrap_or_else(Instant::now));
        if self.accepted.is_some()
            && self
                .recovering_since
                .is_some_and(|since| since.elapsed() < RECOVERY_GRACE)
        {
            self.latest = self.accepted.clone();
            return;
        }
        self.latest = Some(state.clone());
        if self.failures.saturating_add(1) < threshold && self.is_new_outage(&state) {
            self.failures += 1;
        } else {
            self.accepted = Some(state);
            self.failures = 0;
        }
    }

    fn record_error(&mut self, error: &anyhow::Error, threshold: u32) {
        self.latest = None;
        if error.is::<AnswerTimeout>() && self.last_answer.is_some_and(|at| at.elapsed() < SLOW_HEAD_GRACE) {
            return;
        }
        // The cause is fixed at the threshold, so that a status does not flicker between a refusal and a time-out.
        if self.failures < threshold {
            self.cause = write::explain(error);
        }
        self.failures = self.failures.saturating_add(1);
        if self.failures >= threshold {
            self.accepted = None;
        }
    }

    fn is_new_outage(&self, state: &ServeState) -> bool {
        self.accepted().is_some_and(|before| {
            ServeHealth::of(before).all_answer
                && ServeHealth::of(state).has_outage
                && before.fingerprint() == state.fingerprint()
        })
    }

    pub fn reading(&self, threshold: u32) -> Reading {
        match &self.accepted {
            Some(state) => Reading::State(state.clone()),
            None if self.failures < threshold => Reading::Undecided,
            None => Reading::Unreachable(HealthIssue {
                kind: IssueKind::HeadFailing,
                reason: UnhealthyReason::DashboardUnreachable,
                message: self.cause.clone(),
            }),
        }
    }
}
