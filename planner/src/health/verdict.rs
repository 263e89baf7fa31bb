//! Combines a copy's two witnesses into one verdict. `docs/failover.md` has this as a table.

use crate::{FaultKind, Presence, Verdict, view::CopyView};

/// What all probers of a copy say together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProbeResult {
    Answered,
    Failed { seen_by_gateway: bool },
    Inconclusive,
}

impl ProbeResult {
    pub fn of(copy: &CopyView<'_>) -> Self {
        let probes = &copy.observed.probes;
        // The probes are of the address in the previous plan.
        let has_moved = copy
            .before
            .is_some_and(|before| before.endpoints.address != copy.endpoints.address);
        if probes.is_empty() || has_moved || copy.serving_address().is_none() {
            return Self::Inconclusive;
        }
        if probes.iter().any(|probe| probe.answers == Some(true)) {
            return Self::Answered;
        }
        // A prober that never got through may simply have no route there. It counts only when no better one is left.
        let has_any_reached = probes.iter().any(|probe| probe.ever_answered);
        let witnesses = || probes.iter().filter(|probe| probe.ever_answered || !has_any_reached);
        if witnesses().all(|probe| probe.answers == Some(false)) {
            Self::Failed {
                seen_by_gateway: witnesses().any(|probe| probe.by_gateway),
            }
        } else {
            Self::Inconclusive
        }
    }
}

/// `reached` says whether any probe of the copy's address has ever been answered.
pub(super) fn judge(copy: &CopyView<'_>, probes: ProbeResult, reached: bool, is_mostly_silent: bool) -> Verdict {
    match copy.presence {
        Presence::Awaited => Verdict::Unknown,
        Presence::Silent { .. } => judge_without_agent(probes, reached, is_mostly_silent),
        Presence::Live => judge_with_agent(copy, probes, reached),
    }
}

fn judge_without_agent(probes: ProbeResult, reached: bool, is_mostly_silent: bool) -> Verdict {
    match probes {
        ProbeResult::Answered => Verdict::ManagementFault,
        ProbeResult::Failed { seen_by_gateway: true } if reached => Verdict::Lost,
        _ if is_mostly_silent => Verdict::Held,
        ProbeResult::Failed { .. } if reached => Verdict::Lost,
        _ => Verdict::Unknown,
    }
}

fn judge_with_agent(copy: &CopyView<'_>, probes: ProbeResult, reached: bool) -> Verdict {
    let report = copy.live_report();
    if copy.capacity_percent == 0 && report.is_some_and(|report| report.settled) {
        return Verdict::Idle;
    }
    if !copy.health.has_served {
        return match report.and_then(|report| report.fault.as_ref()).map(|fault| fault.kind) {
            Some(FaultKind::Rejected | FaultKind::Unhealthy) => Verdict::Failing,
            Some(FaultKind::Unschedulable) | None => Verdict::Starting,
        };
    }
    if copy.fails_requests() || !report.is_some_and(|report| report.serving) {
        return Verdict::Failing;
    }
    match probes {
        ProbeResult::Failed { .. } if reached => Verdict::Failing,
        // Nobody probes a copy that has left the route table, so its last verdict stands.
        ProbeResult::Inconclusive if copy.is_draining() && !copy.health.can_serve => Verdict::Failing,
        _ if reached => Verdict::Serving,
        ProbeResult::Inconclusive if copy.endpoints.address.is_some() => Verdict::Starting,
        _ => Verdict::Unreachable,
    }
}
