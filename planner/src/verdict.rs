//! Judges a copy by its two witnesses: its agent, and the probes of its address.

use crate::{Fault, ObservedCopy, PlannedCopy, Presence, Probe, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Serving,
    /// A standby at capacity 0 whose head holds the config.
    Idle,
    Starting,
    /// Its agent says that it serves, but no probe has ever reached it.
    Unreachable,
    /// Its agent reports a fault, or is there while the probes fail.
    Failing,
    /// Its agent is silent, but it answers.
    ManagementFault,
    /// Its agent is silent, and the probes fail.
    Lost,
    /// Its agent is silent or awaited, and the probes say nothing.
    Unknown,
    /// It would be lost or unknown, but so many members are silent that the fault may be the control plane's.
    Held,
}

impl Verdict {
    /// Whether it can do what its role asks.
    pub fn is_ready(self) -> bool {
        self.answers() || self == Self::Idle
    }

    pub fn answers(self) -> bool {
        matches!(self, Self::Serving | Self::ManagementFault)
    }

    /// Nothing should change on account of such a verdict.
    pub fn is_inconclusive(self) -> bool {
        matches!(self, Self::Unknown | Self::Held)
    }
}

#[derive(PartialEq)]
enum Probes {
    Answer,
    Fail { seen_by_gateway: bool },
    SayNothing,
}

fn weigh(probes: &[Probe]) -> Probes {
    if probes.iter().any(|probe| probe.answers == Some(true)) {
        return Probes::Answer;
    }
    // A prober that never got through may simply have no route there. It counts only when no better one is left.
    let any_has_reached = probes.iter().any(|probe| probe.ever_answered);
    let witnesses = || probes.iter().filter(|probe| probe.ever_answered || !any_has_reached);
    if !probes.is_empty() && witnesses().all(|probe| probe.answers == Some(false)) {
        Probes::Fail { seen_by_gateway: witnesses().any(|probe| probe.by_gateway) }
    } else {
        Probes::SayNothing
    }
}

/// Notes in the copy what must be remembered of these observations, and gives the verdict.
pub(crate) fn judge(copy: &mut PlannedCopy, presence: Presence, seen: &ObservedCopy, mostly_silent: bool) -> Verdict {
    let report = seen.report.clone().filter(|_| presence == Presence::Live).unwrap_or_default();
    // A woken copy may have requests, so it is lowered as carefully as any other.
    if report.wakes > copy.wakes {
        copy.capacity_percent = 100;
    }
    if report.address.is_some() {
        (copy.grpc_address, copy.wakes) = (report.grpc_address, report.wakes);
        copy.wake_address = report.wake_address.or(copy.wake_address.take());
    }
    copy.has_served |= report.serving && copy.capacity_percent > 0;
    let mut probes = if copy.serving_address().is_some() { weigh(&seen.probes) } else { Probes::SayNothing };
    if report.address.is_some() && report.address != copy.address {
        (copy.address, copy.reached, probes) = (report.address, false, Probes::SayNothing);
    }
    copy.reached |= probes == Probes::Answer;

    match (presence, probes) {
        (Presence::Awaited, _) => Verdict::Unknown,
        (Presence::Silent { .. }, Probes::Answer) => Verdict::ManagementFault,
        (Presence::Silent { .. }, Probes::Fail { seen_by_gateway: true }) if copy.reached => Verdict::Lost,
        (Presence::Silent { .. }, _) if mostly_silent => Verdict::Held,
        (Presence::Silent { .. }, Probes::Fail { .. }) if copy.reached => Verdict::Lost,
        (Presence::Silent { .. }, _) => Verdict::Unknown,

        (Presence::Live, _) if copy.capacity_percent == 0 && report.settled => Verdict::Idle,
        (Presence::Live, _) if !(report.serving && copy.has_served) => {
            if copy.has_served || matches!(report.fault, Some((Fault::Rejected | Fault::Ailing, _))) {
                Verdict::Failing
            } else {
                Verdict::Starting
            }
        }
        (Presence::Live, Probes::Fail { .. }) if copy.reached => Verdict::Failing,
        // Nobody probes a copy that has left the route table, so the last word on it stands.
        (Presence::Live, Probes::SayNothing) if copy.role == Role::Draining && !copy.fit => Verdict::Failing,
        (Presence::Live, _) if copy.reached => Verdict::Serving,
        (Presence::Live, Probes::SayNothing) if copy.address.is_some() => Verdict::Starting,
        (Presence::Live, _) => Verdict::Unreachable,
    }
}
