//! What a step reads: the inputs, and the plan as the steps before it have left it. A step cannot change a view.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use rayfleet_resources::{
    names::{MemberName, RevisionNumber},
    ray::Requirements,
};

use crate::{
    CopyReason, Demand, Desired, Failovers, Failure, Fault, FaultKind, Fleet, Observed, ObservedCopy, Obstacle,
    PlannedCopy, Presence, Refusal, Report, Revisions, StartupTimes, Time, Verdict, plan::Flaps, reasons::Sufficiency,
};

/// The `preference` of a member that is not in `prefer`.
pub(crate) const NOT_PREFERRED: usize = usize::MAX;

pub(crate) struct View<'a> {
    pub desired: Desired<'a>,
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub now: Time,
    /// By member, and then those that were placed in this round.
    pub copies: Vec<CopyView<'a>>,
    pub revisions: Revisions,
    pub flaps: BTreeMap<MemberName, Flaps>,
    pub avoided: BTreeMap<MemberName, Time>,
    pub tried: BTreeSet<MemberName>,
    pub demand: Demand,
    pub startup: StartupTimes,
    pub failovers: Failovers,
    /// A drill waits for room in a member, or for the drills of other services.
    pub awaits_other_services: bool,
    /// `None` while the copies that the spec asks for have room for the load.
    pub sufficiency: Option<Sufficiency>,
    /// Why a copy that is wanted, or one that should move, has no member.
    pub unplaced: Option<Refusal>,
    /// What the rollout waits for, other than its own copies.
    pub stalled: Option<Refusal>,
}

/// A planned copy, with what is known of it and of its member. It reads as the [`PlannedCopy`].
pub(crate) struct CopyView<'a> {
    pub member: &'a MemberName,
    pub planned: PlannedCopy,
    /// The copy in the previous plan, which is what gateways may have acknowledged. `None` if it is new.
    pub before: Option<&'a PlannedCopy>,
    pub observed: &'a ObservedCopy,
    pub verdict: Verdict,
    /// A member that has been removed has always been silent.
    pub presence: Presence,
    /// The member has been removed from the fleet, so its agent takes no instruction.
    pub is_orphan: bool,
    /// The member matches `memberSelector`, and is not being drained.
    pub is_eligible: bool,
    /// The member's place in `prefer`. Lower is better.
    pub preference: usize,
}

impl Deref for CopyView<'_> {
    type Target = PlannedCopy;

    fn deref(&self) -> &PlannedCopy {
        &self.planned
    }
}

/// How soon a copy could take an active copy's traffic, soonest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TakeoverReadiness {
    Serving,
    /// The copy is at full capacity. Its agent is silent, so it could not be told to grow.
    ServingWithoutAgent,
    StartingAtFullCapacity,
    Idle,
    Starting,
    AwaitingRoom,
}

impl<'a> CopyView<'a> {
    pub fn is_live(&self) -> bool {
        self.presence == Presence::Live
    }

    /// Whether this is one of the copies that the service asks for, or could be again if its drain were cancelled.
    pub fn is_counted(&self) -> bool {
        let is_leaving = self.health.given_up || self.eviction().is_some() || self.is_removing();
        self.is_eligible && !is_leaving && !self.is_relocating()
    }

    pub fn in_service(&self) -> bool {
        self.is_counted() && !self.is_draining()
    }

    /// Whether this is an active copy that no other needs to take over from.
    pub fn holds_active_role(&self) -> bool {
        self.is_active() && self.is_counted() && self.verdict != Verdict::Lost
    }

    /// `None` if the copy is active already, or cannot be relied on to take over.
    pub fn takeover_readiness(&self) -> Option<TakeoverReadiness> {
        if self.is_active() || !self.is_counted() {
            return None;
        }
        let is_full = self.capacity_percent == 100;
        match self.verdict {
            Verdict::Serving => Some(TakeoverReadiness::Serving),
            Verdict::ManagementFault if is_full => Some(TakeoverReadiness::ServingWithoutAgent),
            Verdict::Starting if self.awaits_room() => Some(TakeoverReadiness::AwaitingRoom),
            Verdict::Starting if is_full => Some(TakeoverReadiness::StartingAtFullCapacity),
            Verdict::Idle => Some(TakeoverReadiness::Idle),
            Verdict::Starting => Some(TakeoverReadiness::Starting),
            _ => None,
        }
    }

    /// The agent's latest report, on any revision. `None` while the agent is not connected.
    pub fn live_report(&self) -> Option<&'a Report> {
        if self.is_live() {
            self.observed.report.as_ref()
        } else {
            None
        }
    }

    /// The agent's latest report, if that is about the planned revision.
    pub fn report(&self) -> Option<&'a Report> {
        self.observed
            .report
            .as_ref()
            .filter(|report| report.revision == self.revision)
    }

    /// What keeps the copy from running the planned revision.
    pub fn fault(&self) -> Option<&'a Fault> {
        let report = self.live_report()?;
        if report.revision == self.revision || report.is_refused {
            report.fault.as_ref()
        } else {
            None
        }
    }

    /// Whether the agent has confirmed that Ray runs what the plan says.
    pub fn is_settled(&self) -> bool {
        self.incremental.is_none() && self.report_at_capacity().is_some_and(|report| report.settled)
    }

    /// The agent's latest report, if that is about the planned revision and capacity.
    pub fn report_at_capacity(&self) -> Option<&'a Report> {
        self.report()
            .filter(|report| report.capacity_percent == self.capacity_percent)
    }

    /// Whether the copy runs as many replicas as it has been told to keep, as far as it can be told.
    pub fn has_reached_its_size(&self) -> bool {
        let mut deployments = self.report().into_iter().flat_map(|report| &report.deployments);
        deployments.all(|(id, size)| {
            let least = self.size.min_replicas.get(id).copied().unwrap_or(0);
            size.running >= (least.saturating_mul(self.capacity_percent) / 100).min(size.limit)
        })
    }

    /// Whether some of the copy's pods or replicas have found no room.
    pub fn lacks_room(&self) -> bool {
        let is_short = self.is_live() && self.observed.saturation.short_since.is_some();
        is_short || self.is_unschedulable()
    }

    /// Whether the copy lacks room, was placed without any, or still waits for others to give way.
    pub fn needs_room(&self) -> bool {
        self.awaits_room() || self.lacks_room() || !self.preempts.is_empty()
    }

    pub fn is_disrupted(&self) -> bool {
        self.live_report().is_some_and(|report| report.is_disrupted)
    }

    pub fn is_unschedulable(&self) -> bool {
        self.fault().is_some_and(|fault| fault.kind == FaultKind::Unschedulable)
    }

    /// One gateway's word is enough, since the others may have too few of the service's requests to tell.
    pub fn fails_requests(&self) -> bool {
        self.observed.probes.iter().any(|probe| probe.fails_requests)
    }

    /// For a copy that is unhealthy: whether that is its member's doing, whatever its revision is worth.
    pub fn has_member_fault(&self) -> bool {
        let Some(report) = self.report() else { return false };
        let has_answered = self.is_proven() || self.observed.responses.sound() > 0;
        let is_cut_off = report.settled && report.serving && has_answered && !self.fails_requests();
        report.is_disrupted || self.lacks_room() || is_cut_off
    }

    /// Whether Ray runs the copy's revision with replicas. That counts even if no probe can reach them.
    pub fn shows_revision_works(&self) -> bool {
        self.is_settled() && matches!(self.verdict, Verdict::Serving | Verdict::Unreachable)
    }
}

/// The copies.
impl<'a> View<'a> {
    /// Those that the spec asks for, and those that have been added for overflow or for a drill.
    pub fn wanted_copies(&self) -> usize {
        let wanted = self.desired.spec.placement.wanted_copies()
            + self.count(|copy| copy.in_service() && copy.is_added_for_overflow());
        let has_drill_copy = self.failovers.running_drill().is_some()
            && self.any(|copy| copy.in_service() && copy.reason == CopyReason::Drill);
        wanted + usize::from(has_drill_copy && self.count(CopyView::in_service) > wanted)
    }

    /// Whether a drill treats the copy as lost.
    pub fn is_drilled(&self, copy: &CopyView<'_>) -> bool {
        let drill = self.failovers.running_drill();
        drill.is_some_and(|drill| drill.lost == *copy.member)
    }

    pub fn wanted_actives(&self) -> usize {
        self.desired.spec.placement.active.into()
    }

    pub fn lacks_copies(&self) -> bool {
        self.count(CopyView::is_counted) < self.wanted_copies()
    }

    pub fn count(&self, test: impl Fn(&CopyView<'a>) -> bool) -> usize {
        self.copies.iter().filter(|copy| test(copy)).count()
    }

    pub fn any(&self, test: impl Fn(&CopyView<'a>) -> bool) -> bool {
        self.copies.iter().any(test)
    }

    pub fn copy_in(&self, member: &MemberName) -> Option<&CopyView<'a>> {
        self.copies.iter().find(|copy| copy.member == member)
    }

    /// The copies that have a rank, lowest first. Preference, then the member's name, breaks ties.
    pub fn ranked<R: Ord>(&self, rank: impl Fn(&CopyView<'a>) -> Option<R>) -> Vec<&CopyView<'a>> {
        let mut ranked: Vec<_> = self
            .copies
            .iter()
            .filter_map(|copy| Some((rank(copy)?, copy)))
            .collect();
        ranked.sort_by(|(rank, copy), (other_rank, other)| {
            (rank, copy.preference, copy.member).cmp(&(other_rank, other.preference, other.member))
        });
        ranked.into_iter().map(|(_, copy)| copy).collect()
    }

    /// The copies that pass the test, by preference and then by name.
    pub fn preferred_first(&self, test: impl Fn(&CopyView<'a>) -> bool) -> Vec<&CopyView<'a>> {
        self.ranked(|copy| test(copy).then_some(()))
    }

    pub fn least_preferred_active(&self) -> Option<&CopyView<'a>> {
        self.copies
            .iter()
            .filter(|copy| copy.holds_active_role())
            .max_by_key(|copy| (copy.preference, copy.member))
    }
}

/// The members.
impl View<'_> {
    /// The member's place in `prefer`. Lower is better.
    pub fn preference(&self, member: &str) -> usize {
        self.desired
            .spec
            .placement
            .prefer
            .iter()
            .position(|name| name == member)
            .unwrap_or(NOT_PREFERRED)
    }

    /// What a revision requires in a member, after that member's overrides.
    pub fn requirements(&self, member: &str, revision: RevisionNumber) -> Result<Arc<Requirements>, Obstacle> {
        let member = self.fleet.members.get(member).ok_or(Obstacle::MemberSilent)?;
        let requirements = self.desired.catalog.requirements(revision, &member.labels);
        requirements.map_err(|cause| Obstacle::OverrideInvalid { cause })
    }

    /// The member whose agent must report before a new copy can be placed.
    pub fn awaited_member(&self) -> Option<&MemberName> {
        self.refusals().find_map(Refusal::awaited_member)
    }

    /// Whether a change in any member could let the service make progress.
    pub fn waits_for_members(&self) -> bool {
        self.refusals().next().is_some() || self.any(CopyView::needs_room) || self.awaits_other_services
    }

    fn refusals(&self) -> impl Iterator<Item = &Refusal> {
        let of_overflow = match &self.sufficiency {
            Some(Sufficiency::OverflowRefused { refusal }) => Some(refusal),
            _ => None,
        };
        self.unplaced.iter().chain(&self.stalled).chain(of_overflow)
    }
}

/// The revisions.
impl View<'_> {
    /// Why the newest revision has failed, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.revisions.failures.get(&self.desired.revision)
    }

    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    /// The revision that every copy should come to run.
    pub fn target_revision(&self) -> RevisionNumber {
        let rolls_back = self.has_failed() && self.desired.spec.rollout.auto_rollback;
        if rolls_back {
            self.safe_revision()
        } else {
            self.desired.revision
        }
    }

    /// The revision that a failover can rely on.
    pub fn safe_revision(&self) -> RevisionNumber {
        self.revisions.good.unwrap_or(self.desired.revision)
    }

    /// Whether the newest revision is taking the place of a good one, and has neither passed nor failed.
    pub fn has_trial(&self) -> bool {
        self.safe_revision() != self.desired.revision && !self.has_failed()
    }

    pub fn is_on_trial(&self, copy: &CopyView<'_>) -> bool {
        self.is_untried(copy) && !copy.is_draining()
    }

    /// Unlike a trial, this goes for a draining copy too, since it may be recalled.
    pub fn is_untried(&self, copy: &CopyView<'_>) -> bool {
        copy.revision == self.desired.revision && self.has_trial()
    }

    pub fn bake_time(&self) -> Duration {
        if self.has_trial() {
            self.desired.spec.rollout.bake.duration()
        } else {
            Duration::ZERO
        }
    }

    /// Whether the copy still has the revision that is being rolled back.
    pub fn awaits_rollback(&self, copy: &CopyView<'_>) -> bool {
        copy.revision == self.desired.revision && copy.revision != self.target_revision()
    }

    /// Whether the copy is planned with a revision that is being rolled back, or still answers with one.
    pub fn has_bad_revision(&self, copy: &CopyView<'_>) -> bool {
        self.awaits_rollback(copy) || copy.runs_failed_revision
    }

    /// Whether the copy should come to run the target revision. A copy in a member that is no longer wanted should
    /// only while nothing has been found to take its place.
    pub fn is_in_rollout(&self, copy: &CopyView<'_>) -> bool {
        let is_leaving = copy.is_orphan || copy.health.given_up || copy.eviction().is_some() || copy.is_draining();
        !is_leaving && !copy.is_relocating() && (copy.is_eligible || self.lacks_copies())
    }

    /// Whether the copy's revision is known to work, so that the copy's trouble is its member's.
    pub fn revision_works_elsewhere(&self, copy: &CopyView<'_>) -> bool {
        let shows_it = |other: &CopyView<'_>| {
            other.member != copy.member
                && other.revision == copy.revision
                && other.is_proven()
                && other.shows_revision_works()
        };
        self.revisions.good == Some(copy.revision) || self.any(shows_it)
    }
}
