//! How each copy is, by its two witnesses: its agent, and the probes of its address.

pub(crate) mod startup;
mod verdict;

use std::time::Duration;

use verdict::ProbeResult;

use crate::{
    CopyHealth, Endpoints, Presence, Time, Verdict,
    decision::{CopyChange, Decision, Decisions},
    view::{CopyView, View},
};

/// With no probe to confirm a loss, the silence has to last at least this long.
const UNCONFIRMED_LOSS_AFTER: Duration = Duration::from_secs(30);
/// Heartbeats are up to a second apart, so only by then is it clear whether other members went silent too.
const LOSS_WITHOUT_GATEWAY_AFTER: Duration = Duration::from_millis(3600);
/// A copy that fails a second time gets its traffic back only after this, which doubles each time.
const FIRST_BACKOFF: Duration = Duration::from_secs(10);

/// Keeps from each agent's report what must outlast a restart.
pub(crate) fn record_reports<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in &view.copies {
        let Some(report) = copy.live_report() else { continue };
        // A woken copy may have requests, so it is scaled down as carefully as any other.
        let was_woken = report.wakes > copy.endpoints.wakes;
        if was_woken {
            decisions.change(copy, CopyChange::Wake);
        }
        if report.serving && (was_woken || copy.capacity_percent > 0) && !copy.health.has_served {
            decisions.change(copy, CopyChange::MarkServed);
        }
        if report.address.is_some() || report.next_address.is_some() {
            // An agent that has lost its --node-address no longer knows the address that it is leaving.
            let (address, grpc_address) = match &report.address {
                Some(_) => (&report.address, &report.grpc_address),
                None => (&copy.endpoints.address, &copy.endpoints.grpc_address),
            };
            let endpoints = Endpoints {
                address: address.clone(),
                grpc_address: grpc_address.clone(),
                next_address: report.next_address.clone(),
                wake_address: report
                    .wake_address
                    .as_ref()
                    .or(copy.endpoints.wake_address.as_ref())
                    .cloned(),
                wakes: report.wakes,
                behind_ingress: report.behind_ingress,
                max_ongoing_requests: if report.replicas_unknown {
                    copy.endpoints.max_ongoing_requests
                } else {
                    report.max_ongoing_requests
                },
                applications: if report.replicas_unknown {
                    copy.endpoints.applications.clone()
                } else {
                    report.applications.clone()
                },
            };
            if endpoints != copy.endpoints {
                decisions.change(copy, CopyChange::SetEndpoints(endpoints));
            }
        }
    }
    decisions
}

/// Gives each copy its verdict, and keeps what follows from it.
pub(crate) fn judge_copies<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let is_mostly_silent = view.any(|copy| !copy.is_live()) && view.fleet.members.mostly_silent();
    for copy in &view.copies {
        let probes = ProbeResult::of(copy);
        let reached = copy.health.reached || probes == ProbeResult::Answered;
        let mut verdict = verdict::judge(copy, probes, reached, is_mostly_silent);
        if verdict == Verdict::Lost && !is_loss_confirmed(view, copy, &mut decisions) {
            verdict = Verdict::Unknown;
        }
        let given_up = is_given_up(view, copy, verdict, &mut decisions);
        let can_serve = if verdict.is_inconclusive() && !given_up {
            copy.health.can_serve
        } else {
            verdict.answers()
        };
        let health = CopyHealth {
            reached,
            has_served: copy.health.has_served,
            can_serve,
            given_up,
            unhealthy_since: unhealthy_since(copy, verdict, view.now),
            backoff_until: backoff_until(view, copy, can_serve, &mut decisions),
            was_rebuilt: copy.health.was_rebuilt && verdict != Verdict::Serving,
        };
        if is_flap(copy, verdict) {
            decisions.push(Decision::CountFlap(copy.member));
        }
        decisions.change(copy, CopyChange::SetVerdict(verdict));
        decisions.change(copy, CopyChange::SetHealth(health));
    }
    decisions
}

/// Without a gateway's probe, the control plane first waits to see whether it is the one that is cut off.
fn is_loss_confirmed(view: &View<'_>, copy: &CopyView<'_>, decisions: &mut Decisions<'_>) -> bool {
    let Presence::Silent { since } = copy.presence else {
        return false;
    };
    copy.observed.probes.iter().any(|probe| probe.by_gateway)
        || decisions.wait_until(since + LOSS_WITHOUT_GATEWAY_AFTER, view.now)
}

fn is_given_up(view: &View<'_>, copy: &CopyView<'_>, verdict: Verdict, decisions: &mut Decisions<'_>) -> bool {
    let member_after = view.desired.spec.failover.member_after.duration();
    let deadline = match (verdict, copy.presence) {
        (Verdict::Lost, Presence::Silent { since }) => since + member_after,
        (Verdict::Unknown, Presence::Silent { since }) if !copy.is_orphan => {
            since + member_after.max(UNCONFIRMED_LOSS_AFTER)
        }
        (Verdict::Unknown | Verdict::Held, _) => return copy.health.given_up,
        _ => return false,
    };
    decisions.wait_until(deadline, view.now) || copy.health.given_up
}

fn unhealthy_since(copy: &CopyView<'_>, verdict: Verdict, now: Time) -> Option<Time> {
    if verdict.is_inconclusive() {
        return copy.health.unhealthy_since;
    }
    // Loading a new revision's model is not failing. The agent reports a fault at `startupDeadline`.
    let is_loading = !copy.is_proven() && !copy.is_settled();
    let is_unhealthy = (verdict == Verdict::Failing && !is_loading) || copy.fault().is_some();
    is_unhealthy.then(|| copy.health.unhealthy_since.unwrap_or(now))
}

/// Whether the copy has just failed while it had traffic, or waited to get it back.
fn is_flap(copy: &CopyView<'_>, verdict: Verdict) -> bool {
    let has_just_failed = copy.health.can_serve && matches!(verdict, Verdict::Lost | Verdict::Failing);
    let was_relied_on = copy.weight > 0 || copy.is_displaced() || copy.health.backoff_until.is_some();
    has_just_failed && was_relied_on && !copy.is_vacating()
}

fn backoff_until(view: &View<'_>, copy: &CopyView<'_>, can_serve: bool, decisions: &mut Decisions<'_>) -> Option<Time> {
    let has_just_recovered = can_serve && !copy.health.can_serve;
    let until = if has_just_recovered && copy.is_active() {
        let flaps = view.flaps.get(copy.member).filter(|flaps| flaps.count > 1)?;
        // The second flap has already doubled it once.
        view.now + flaps.back_off(FIRST_BACKOFF / 2)
    } else {
        copy.health.backoff_until?
    };
    if decisions.wait_until(until, view.now) {
        None
    } else {
        Some(until)
    }
}
