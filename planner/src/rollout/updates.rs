//! Gives the target revision to the copies that lack it.

use std::time::Duration;

use rayfleet_resources::{fleet::Strategy, names::RevisionNumber};

use super::{incremental, relocation};
use crate::{
    Incremental, Obstacle, Refusal, Verdict,
    decision::{CopyChange, Decision, Decisions},
    placement::dependencies,
    plan::{NewRevision, Previous},
    reasons::ServiceObstacle,
    traffic::drain,
    view::{CopyView, View},
};

/// Lower is updated first, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct UpdateRank {
    urgency: Urgency,
    is_not_vacating: bool,
    /// An update in place takes the copies without traffic first, and a relocation the active ones.
    strategy_puts_it_later: bool,
    is_failing: bool,
}

/// A stuck copy serves, but will never settle on its revision. It cannot take another's traffic, so it must not wait
/// for a copy that needs it to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    StuckWithoutTraffic,
    StuckWithTraffic,
    Normal,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    InPlace,
    NewRayCluster,
}

/// Updates every copy that has nothing to lose, and with `AllAtOnce` every copy.
pub fn update_without_waiting<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in outdated(view).into_iter().filter(|copy| needs_no_care(view, copy)) {
        decisions.push(update(view, copy, Method::InPlace));
    }
    decisions
}

/// Takes the next step with one other copy, once no earlier update is under way.
pub fn update_next<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let next = next_to_update(view);
    for copy in view.copies.iter().filter(|copy| copy.is_vacating()) {
        let is_next = next.is_some_and(|next| next.member == copy.member);
        let is_restarting = copy.revision == view.target_revision() && !copy.is_proven() && !is_halted(view);
        let may_be_next = may_update(view) && (is_next || copy.verdict.is_inconclusive());
        if !is_restarting && !may_be_next {
            decisions.change(copy, CopyChange::SetVacating(false));
        }
    }
    match next {
        Some(copy) if view.desired.spec.rollout.strategy == Strategy::Relocate && copy.verdict.is_ready() => {
            decisions.push(relocation::start(view, copy));
        }
        Some(copy) => update_with_care(view, copy, &mut decisions),
        None => {}
    }
    decisions
}

/// Whether the newest revision has failed, and is not being rolled back.
fn is_halted(view: &View<'_>) -> bool {
    view.has_failed() && view.target_revision() == view.desired.revision
}

/// A pause does not stop a rollback.
pub(super) fn may_update(view: &View<'_>) -> bool {
    let is_paused = view.desired.paused && view.target_revision() == view.desired.revision;
    // The copy that a drill has left would go first, and then get all its traffic back without a canary.
    let left = view
        .failovers
        .drill
        .as_ref()
        .and_then(|drill| view.copy_in(&drill.lost));
    let left = left.filter(|copy| copy.revision != view.target_revision() && !copy.is_vacating());
    let awaits_traffic = left.is_some_and(|copy| copy.is_active() && copy.weight == 0 && copy.verdict.is_ready());
    !view.fleet.is_frozen && !is_halted(view) && !is_paused && !awaits_traffic
}

/// The copies that may be given the target revision, in the order in which they get it.
fn outdated<'v, 'a>(view: &'v View<'a>) -> Vec<&'v CopyView<'a>> {
    if !may_update(view) {
        return Vec::new();
    }
    let target = view.target_revision();
    view.ranked(|copy| {
        let is_outdated = copy.revision != target && copy.is_live() && view.is_in_rollout(copy);
        (is_outdated && copy.incremental.is_none()).then(|| update_rank(view, copy))
    })
}

fn update_rank(view: &View<'_>, copy: &CopyView<'_>) -> UpdateRank {
    let is_stuck = copy.health.can_serve && copy.health.unhealthy_since.is_some() && !copy.is_proven();
    let urgency = match (is_stuck, copy.weight) {
        (true, 0) => Urgency::StuckWithoutTraffic,
        (true, _) => Urgency::StuckWithTraffic,
        (false, _) => Urgency::Normal,
    };
    let strategy_puts_it_later = match view.desired.spec.rollout.strategy {
        Strategy::Relocate => !copy.is_active(),
        Strategy::MemberByMember | Strategy::Incremental | Strategy::AllAtOnce => {
            copy.weight > 0 && copy.health.can_serve
        }
    };
    let is_failing = copy.verdict == Verdict::Failing;
    UpdateRank {
        urgency,
        is_not_vacating: !copy.is_vacating(),
        strategy_puts_it_later,
        is_failing,
    }
}

fn next_to_update<'v, 'a>(view: &'v View<'a>) -> Option<&'v CopyView<'a>> {
    let next = outdated(view).into_iter().find(|copy| !needs_no_care(view, copy))?;
    // It may be starting the good revision for a failover, which an untried revision must not put at risk.
    let is_starting_safely =
        view.revisions.good == Some(next.revision) && next.verdict == Verdict::Starting && next.fault().is_none();
    if is_starting_safely || view.any(|copy| blocks_next_update(view, copy)) {
        None
    } else {
        Some(next)
    }
}

fn blocks_next_update(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let is_updating =
        view.is_in_rollout(copy) && copy.revision == view.target_revision() && !copy.is_proven() && !copy.awaits_room();
    // Going back to a good revision must not wait for a copy that has troubles of its own.
    let is_worth_waiting_for = view.has_trial() || (copy.is_live() && copy.health.unhealthy_since.is_none());
    copy.is_relocating() || (is_updating && is_worth_waiting_for)
}

fn needs_no_care(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    view.desired.spec.rollout.strategy == Strategy::AllAtOnce || has_nothing_to_lose(view, copy)
}

/// Whether neither the copy's present revision nor its replicas are worth keeping.
fn has_nothing_to_lose(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let has_never_run = !copy.health.has_served && copy.verdict != Verdict::Idle;
    // The new revision may be the very one that fits.
    let is_stuck = copy.awaits_room() && copy.is_unschedulable();
    if has_never_run && (view.revisions.good != Some(copy.revision) || is_stuck) {
        return true;
    }
    if view.revisions.good.is_none() && !copy.health.can_serve {
        return true;
    }
    // A copy is also unsettled while only its capacity changes, and its replicas may then have requests.
    let is_rebuilding = copy.previous.is_some_and(|previous| previous.rebuild != copy.rebuild);
    let is_harmless = !copy.health.can_serve || is_rebuilding || !restarts_replicas(view, copy, copy.revision);
    let is_worthless = view.awaits_rollback(copy) || (!copy.is_proven() && !copy.is_settled());
    goes_back(view, copy) && is_worthless && is_harmless
}

/// Whether the replicas that the copy had before can run the target revision, which after an undo has a new number.
fn goes_back(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let Some(previous) = copy.previous else { return false };
    let is_rebuilding = !copy.is_proven() && previous.rebuild != copy.rebuild;
    previous.revision == view.target_revision() || (is_rebuilding && !restarts_replicas(view, copy, previous.revision))
}

/// Whether going from the revision `from` to the target would restart replicas in the copy's member.
fn restarts_replicas(view: &View<'_>, copy: &CopyView<'_>, from: RevisionNumber) -> bool {
    match (
        view.requirements(copy.member, from),
        view.requirements(copy.member, view.target_revision()),
    ) {
        (Ok(old), Ok(new)) => old.restarts_replicas_for(&new),
        _ => true,
    }
}

/// A rollback does not wait for dependencies.
fn obstacle_to_update(view: &View<'_>, copy: &CopyView<'_>) -> Option<Obstacle> {
    match view.requirements(copy.member, view.target_revision()) {
        Ok(requirements) if view.has_trial() => dependencies::obstacle(view, copy.member, &requirements),
        Ok(_) => None,
        Err(obstacle) => Some(obstacle),
    }
}

/// Replicas are restarted only in a copy that has no requests. The only copy that serves gets a new RayCluster.
fn update_with_care<'a>(view: &View<'a>, copy: &CopyView<'a>, decisions: &mut Decisions<'a>) {
    // Even a copy that is failing may answer some requests.
    let is_in_use = copy.health.can_serve || (copy.weight > 0 && copy.report().is_some_and(|report| report.serving));
    if !is_in_use || !restarts_replicas(view, copy, copy.revision) || obstacle_to_update(view, copy).is_some() {
        decisions.change(copy, CopyChange::SetVacating(false));
        decisions.push(update(view, copy, Method::InPlace));
    } else if incremental::surge_for_start(view, copy).is_some() {
        decisions.change(copy, CopyChange::SetVacating(false));
        decisions.push(update(view, copy, Method::NewRayCluster));
    } else if copy.weight > 0 && !view.any(|other| other.member != copy.member && can_stand_in(view, other)) {
        decisions.change(copy, CopyChange::SetVacating(false));
        if view
            .requirements(copy.member, view.target_revision())
            .is_ok_and(|new| new.can_rebuild)
        {
            decisions.push(update(view, copy, Method::NewRayCluster));
        } else {
            decisions.push(Decision::ReportStalled(Refusal::Service(
                ServiceObstacle::WouldRestartOnlyCopy,
            )));
        }
    } else {
        vacate_then_update(view, copy, decisions);
    }
}

fn can_stand_in(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let is_able_standby = copy.is_live() && copy.takeover_readiness().is_some() && !copy.awaits_room();
    let is_serving_active = copy.holds_active_role() && copy.verdict == Verdict::Serving;
    (is_able_standby || is_serving_active) && !copy.is_draining() && !view.has_bad_revision(copy)
}

fn vacate_then_update<'a>(view: &View<'a>, copy: &CopyView<'a>, decisions: &mut Decisions<'a>) {
    decisions.change(copy, CopyChange::SetVacating(true));
    let gateways_know = view.observed.route_acknowledged
        && !copy.gets_requests()
        && copy.before.is_some_and(|before| before.is_vacating());
    if !gateways_know || !drain::wait_for_requests(view, copy, decisions) {
        return;
    }
    // The last copy of the good revision waits while the new one bears the traffic, so that errors can still show.
    let is_last = view.count(|other| other.health.can_serve && other.revision == copy.revision) == 1;
    let wait = if is_last { view.bake_time() } else { Duration::ZERO };
    if decisions.wait_until(copy.drain_started.unwrap_or(view.now) + wait, view.now) {
        decisions.push(update(view, copy, Method::InPlace));
    }
}

/// Gives the copy the target revision, or says why that must wait.
fn update<'a>(view: &View<'a>, copy: &CopyView<'a>, method: Method) -> Decision<'a> {
    let rebuild = match copy.previous {
        // The RayCluster from before still serves.
        Some(previous) if previous.rebuild != copy.rebuild && goes_back(view, copy) => previous.rebuild,
        _ if method == Method::NewRayCluster => copy.rebuild.saturating_add(1),
        _ => copy.rebuild,
    };
    deploy(view, copy, running(copy), rebuild)
}

/// For a copy whose incremental update has been given up, and whose `old` RayCluster has all its traffic again.
pub(super) fn start_over<'a>(view: &View<'a>, copy: &CopyView<'a>, old: Previous) -> Decision<'a> {
    let needs_rebuild = restarts_replicas(view, copy, old.revision);
    deploy(view, copy, old, old.rebuild.saturating_add(needs_rebuild.into()))
}

fn running(copy: &CopyView<'_>) -> Previous {
    Previous {
        revision: copy.revision,
        rebuild: copy.rebuild,
    }
}

/// `old` is what answers at the copy's address.
fn deploy<'a>(view: &View<'a>, copy: &CopyView<'a>, old: Previous, rebuild: u32) -> Decision<'a> {
    if let Some(obstacle) = obstacle_to_update(view, copy) {
        return Decision::ReportStalled(Refusal::by(copy.member, obstacle));
    }
    let revision = view.target_revision();
    let previous = match copy.previous {
        Some(previous) if view.revisions.good != Some(old.revision) => previous,
        _ => old,
    };
    let surge = incremental::surge_for_start(view, copy).filter(|_| revision != old.revision);
    let new = NewRevision {
        revision,
        rebuild,
        previous,
        incremental: surge.map(|surge| Incremental::first_step(old, surge).into()),
    };
    Decision::Change(copy.member, CopyChange::Deploy(new))
}
