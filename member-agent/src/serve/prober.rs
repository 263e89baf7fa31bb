//! Sends `health.probe` to one RayCluster's proxies in turn, in the background.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::{Probe, healing::Healing};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    dashboard::{Dashboard, ProbeAnswer},
    health::{self, HealthIssue, IssueKind, ServeHealth},
    state::ServeState,
};
use crate::kubernetes::write;

/// A result that is still open is asked for again this soon, whatever the period.
const RECHECK_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ProbeResult {
    #[default]
    Pending,
    /// Also if there is no probe, or no replica to ask.
    Passed,
    /// The application does not take this request, which is more likely the probe's fault than the copy's.
    Refused(StatusCode),
    Failed(String),
}

impl ProbeResult {
    /// The RayCluster's issue, given the one that it has by Ray's word. `must_pass` is for one that has not yet shown
    /// that its config works.
    pub fn judge(&self, issue: Option<HealthIssue>, must_pass: bool) -> Option<HealthIssue> {
        let is_only_changing = |it: &HealthIssue| {
            matches!(
                it.reason,
                UnhealthyReason::Deploying | UnhealthyReason::SubmittingConfig
            )
        };
        match self {
            Self::Failed(cause) if issue.as_ref().is_none_or(is_only_changing) => Some(HealthIssue {
                kind: IssueKind::ApplicationFailing,
                reason: UnhealthyReason::ProbeFailed,
                message: format!("health.probe fails: {cause}"),
            }),
            Self::Refused(status) if issue.is_none() => Some(HealthIssue::starting(
                UnhealthyReason::ProbeRefused,
                format!("the application answers health.probe with {status}"),
            )),
            Self::Pending if issue.is_none() && must_pass => Some(HealthIssue::starting(
                UnhealthyReason::Deploying,
                "waiting for health.probe to pass",
            )),
            _ => issue,
        }
    }
}

#[derive(Default)]
pub struct Prober {
    /// The probe, and the fingerprint of the Serve config, that the result is about.
    subject: Option<(Arc<Probe>, String)>,
    running: Option<AbortOnDropHandle<Result<ProbeAnswer>>>,
    sent_at: Option<Instant>,
    sent: usize,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    result: ProbeResult,
    has_passed: bool,
    failures: u32,
}

impl Tally {
    fn record(&mut self, answer: Result<ProbeAnswer>, threshold: u32) {
        let cause = match answer {
            Ok(ProbeAnswer::Busy) => return,
            Ok(ProbeAnswer::Status(status)) if status.is_success() => {
                *self = Self {
                    result: ProbeResult::Passed,
                    has_passed: true,
                    failures: 0,
                };
                return;
            }
            Ok(ProbeAnswer::Status(status)) if !status.is_server_error() && !self.has_passed => {
                (self.result, self.failures) = (ProbeResult::Refused(status), 0);
                return;
            }
            Ok(ProbeAnswer::Status(status)) => format!("the answer is {status}"),
            Err(error) => write::explain(&error),
        };
        self.failures = self.failures.saturating_add(1);
        if self.failures >= threshold && !self.has_failed() {
            self.result = ProbeResult::Failed(cause);
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.result, ProbeResult::Failed(_))
    }

    /// Only a pass ends a failure: a change of capacity changes the config too, and cures nothing.
    fn start_again(&mut self) {
        self.has_passed = false;
        if !self.has_failed() {
            *self = Self::default();
        }
    }

    fn is_open(&self) -> bool {
        self.result == ProbeResult::Pending || (self.failures > 0 && !self.has_failed())
    }
}

impl Prober {
    /// Takes in the last probe's answer, and sends the next one if that is due. It never waits.
    pub fn poll(
        &mut self,
        dashboard: &Dashboard,
        healing: &Healing,
        state: Option<&ServeState>,
        all: &[Arc<Pod>],
    ) -> ProbeResult {
        // A probe would wake an application that has scaled to zero.
        let (Some(probe), Some(state)) = (&healing.probe, state.filter(|it| it.running_replicas() > 0)) else {
            *self = Self::default();
            return ProbeResult::Passed;
        };
        let subject = Some((probe.clone(), state.fingerprint()));
        if self.subject != subject {
            (self.subject, self.running, self.sent_at) = (subject, None, None);
            self.tally.start_again();
        }
        let finished = self.running.take_if(|task| task.is_finished());
        if let Some(Ok(answer)) = finished.and_then(|task| tokio::task::unconstrained(task).now_or_never()) {
            self.tally.record(answer, healing.failure_threshold);
        }
        // While Ray deploys, the replicas of the config before may answer.
        if self.is_due(probe) && !state.is_deploying() && ServeHealth::of(state).all_answer {
            self.send(dashboard, probe, all);
        }
        self.tally.result.clone()
    }

    fn is_due(&self, probe: &Probe) -> bool {
        let period = if self.tally.is_open() {
            RECHECK_AFTER
        } else {
            probe.period.duration()
        };
        self.running.is_none() && self.sent_at.is_none_or(|at| at.elapsed() >= period)
    }

    fn send(&mut self, dashboard: &Dashboard, probe: &Arc<Probe>, all: &[Arc<Pod>]) {
        let endpoints: Vec<_> = all.iter().filter(|pod| health::is_endpoint(pod)).collect();
        let Some(turn) = self.sent.checked_rem(endpoints.len()) else {
            return;
        };
        let (dashboard, probe, pod) = (dashboard.clone(), probe.clone(), endpoints[turn].clone());
        let task = tokio::spawn(async move { dashboard.probe(&pod, &probe).await });
        self.running = Some(AbortOnDropHandle::new(task));
        self.sent_at = Some(Instant::now());
        self.sent = self.sent.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result_after(statuses: &[u16]) -> ProbeResult {
        let mut tally = Tally::default();
        for status in statuses {
            let answer = match status {
                0 => {
                    tally.start_again();
                    continue;
                }
                429 => ProbeAnswer::Busy,
                _ => ProbeAnswer::Status(StatusCode::from_u16(*status).unwrap()),
            };
            tally.record(Ok(answer), 3);
        }
        tally.result
    }

    #[test]
    fn only_repeated_failures_fail_a_copy_and_only_a_pass_clears_it() {
        let failed = |status| ProbeResult::Failed(format!("the answer is {status}"));
        // A 0 is a change of the config.
        for (statuses, result) in [
            (&[500, 500][..], ProbeResult::Pending),
            (&[200, 500, 500, 200, 500], ProbeResult::Passed),
            (&[200, 429, 429, 429], ProbeResult::Passed),
            (&[404, 404, 404], ProbeResult::Refused(StatusCode::NOT_FOUND)),
            (&[200, 404, 404, 404], failed(StatusCode::NOT_FOUND)),
            (&[500, 500, 500, 0], failed(StatusCode::INTERNAL_SERVER_ERROR)),
            (&[500, 500, 500, 0, 200], ProbeResult::Passed),
            (&[200, 0], ProbeResult::Pending),
        ] {
            assert_eq!(result_after(statuses), result, "{statuses:?}");
        }
    }
}
