//! The working state of one planning pass. The steps that change it live in the other modules.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Desired, Fault, Fleet, Observed, ObservedCopy, Outcome, Plan, PlannedCopy, Presence, Refusal, Report, Revisions,
    Role, Tally, Time, Verdict, plan::Flaps, verdict,
};

/// With no probe to confirm a loss, the silence has to last longer.
const UNCONFIRMED_LOSS_AFTER: Duration = Duration::from_secs(30);
/// Heartbeats are up to a second apart, so only by then is it clear whether other members went silent too.
const LOSS_WITHOUT_GATEWAY_AFTER: Duration = Duration::from_millis(3600);
/// A copy that fails a second time gets its traffic back only after this, which doubles each time.
const FIRST_REST: Duration = Duration::from_secs(10);
static NOTHING_SEEN: ObservedCopy =
    ObservedCopy { report: None, probes: Vec::new(), has_requests: false, tally: Tally { answers: 0, errors: 0 } };

pub(crate) struct Pass<'a> {
    pub desired: Desired<'a>,
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub timers: Timers,
    pub slots: Vec<Slot<'a>>,
    pub revisions: Revisions,
    pub flaps: BTreeMap<String, Flaps>,
    pub avoided: BTreeMap<String, Time>,
    /// Why a copy that is wanted, or one that should move, has no place.
    pub unplaced: Option<Refusal>,
    /// What the rollout waits for, other than its own copies.
    pub stalled: Option<Refusal>,
}

/// One copy, with all that the steps need to know about it.
pub(crate) struct Slot<'a> {
    pub member: &'a str,
    pub copy: PlannedCopy,
    /// The copy in the previous plan, which is what gateways may have acknowledged.
    pub before: Option<&'a PlannedCopy>,
    pub seen: &'a ObservedCopy,
    pub verdict: Verdict,
    pub is_live: bool,
    /// Its member has been removed from the fleet, so its agent takes no instruction.
    pub is_orphan: bool,
    /// Its member matches `memberSelector`, and is not being drained.
    pub is_eligible: bool,
    /// Its member's place in `prefer`. Lower is better.
    pub preference: usize,
}

impl<'a> Slot<'a> {
    /// Whether it is one of the copies that the service asks for, or could be again.
    pub fn counts(&self) -> bool {
        self.is_eligible && self.stays() && self.copy.relocation.is_none()
    }

    fn stays(&self) -> bool {
        !self.copy.given_up && !self.copy.removing && self.copy.evicted.is_none()
    }

    pub fn in_service(&self) -> bool {
        self.counts() && self.copy.role != Role::Draining
    }

    pub fn is_active(&self) -> bool {
        self.copy.role == Role::Active
    }

    /// An active copy that nothing needs to take over from.
    pub fn holds_active_role(&self) -> bool {
        self.is_active() && self.counts() && self.verdict != Verdict::Lost
    }

    /// Its agent's word on the revision that the plan gives it.
    pub fn report(&self) -> Option<&'a Report> {
        self.seen.report.as_ref().filter(|report| report.revision == self.copy.revision)
    }

    pub fn fault(&self) -> Option<&'a (Fault, String)> {
        let is_current = |report: &&Report| report.revision == self.copy.revision || report.is_refused;
        self.seen.report.as_ref().filter(|report| self.is_live && is_current(report))?.fault.as_ref()
    }

    /// Its agent has confirmed that Ray runs what the plan says.
    pub fn is_settled(&self) -> bool {
        self.report().is_some_and(|report| report.settled && report.capacity_percent == self.copy.capacity_percent)
    }
}

pub(crate) struct Timers {
    pub now: Time,
    next: Option<Time>,
}

impl Timers {
    /// If it has not, the service is planned again when it has.
    pub fn has_passed(&mut self, deadline: Time) -> bool {
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
        deadline <= self.now
    }
}

impl<'a> Pass<'a> {
    pub fn judge(
        desired: Desired<'a>,
        previous: &'a Plan,
        fleet: &'a Fleet,
        observed: &'a Observed,
        now: Time,
    ) -> Self {
        let mut pass = Self {
            desired,
            fleet,
            observed,
            timers: Timers { now, next: None },
            slots: Vec::new(),
            revisions: previous.revisions.clone(),
            flaps: previous.flaps.clone(),
            avoided: previous.avoided.clone(),
            unplaced: None,
            stalled: None,
        };
        pass.avoided.retain(|_, until| !pass.timers.has_passed(*until));
        for (member, before) in &previous.copies {
            let presence = fleet.members.get(member).map_or(Presence::Silent { since: Time(0) }, |it| it.presence);
            let mut slot = pass.slot(member, before.clone());
            slot.before = Some(before);
            slot.seen = observed.copies.get(member).unwrap_or(&NOTHING_SEEN);
            slot.verdict = verdict::judge(&mut slot.copy, presence, slot.seen, fleet.members.mostly_silent());
            pass.note_absence(&mut slot, presence);
            pass.note_trouble(&mut slot, before);
            pass.slots.push(slot);
        }
        pass
    }

    /// The slot of a copy about which nothing has been observed.
    pub fn slot(&self, member: &'a str, copy: PlannedCopy) -> Slot<'a> {
        let (known, selector) = (self.fleet.members.get(member), &self.desired.spec.placement.member_selector);
        Slot {
            member,
            copy,
            before: None,
            seen: &NOTHING_SEEN,
            verdict: Verdict::Starting,
            is_live: known.is_some_and(|member| member.presence == Presence::Live),
            is_orphan: known.is_none(),
            is_eligible: known.is_some_and(|member| !member.is_draining && selector.matches(&member.labels)),
            preference: self.preference(member),
        }
    }

    pub fn preference(&self, member: &str) -> usize {
        self.desired.spec.placement.prefer.iter().position(|name| name == member).unwrap_or(usize::MAX)
    }

    fn note_absence(&mut self, slot: &mut Slot<'_>, presence: Presence) {
        let member_after = self.desired.spec.failover.member_after.duration();
        if let (Verdict::Lost, Presence::Silent { since }) = (slot.verdict, presence)
            && !slot.seen.probes.iter().any(|probe| probe.by_gateway)
            && !self.timers.has_passed(since + LOSS_WITHOUT_GATEWAY_AFTER)
        {
            slot.verdict = Verdict::Unknown;
        }
        let copy = &mut slot.copy;
        match (slot.verdict, presence) {
            (Verdict::Lost, Presence::Silent { since }) => {
                copy.given_up |= self.timers.has_passed(since + member_after)
            }
            (Verdict::Unknown, Presence::Silent { since }) if !slot.is_orphan => {
                copy.given_up |= self.timers.has_passed(since + member_after.max(UNCONFIRMED_LOSS_AFTER));
            }
            (Verdict::Unknown | Verdict::Held, _) => {}
            _ => copy.given_up = false,
        }
        copy.displaced |= copy.given_up;
        if copy.given_up || !slot.verdict.is_inconclusive() {
            copy.fit = slot.verdict.answers();
        }
    }

    fn note_trouble(&mut self, slot: &mut Slot<'_>, before: &PlannedCopy) {
        let now = self.timers.now;
        if !slot.verdict.is_inconclusive() {
            // Loading a new revision's model is not failing. Its agent reports a fault at `startupDeadline`.
            let is_loading = !slot.copy.proven && !slot.is_settled();
            let is_troubled = (slot.verdict == Verdict::Failing && !is_loading) || slot.fault().is_some();
            slot.copy.troubled_since = is_troubled.then(|| slot.copy.troubled_since.unwrap_or(now));
        }
        let has_failed = before.fit && matches!(slot.verdict, Verdict::Lost | Verdict::Failing);
        if has_failed && !before.vacating && (before.weight > 0 || before.displaced || before.rests_until.is_some()) {
            let failback_after = self.desired.spec.failover.failback_after.duration();
            self.flaps.entry(slot.member.to_owned()).or_default().add(now, failback_after);
        }
        if slot.copy.fit && !before.fit && slot.is_active() {
            let rest = self.flaps.get(slot.member).filter(|flaps| flaps.count > 1).map(|it| it.stretch(FIRST_REST / 2));
            slot.copy.rests_until = rest.map(|rest| now + rest);
        }
        slot.copy.rests_until.take_if(|until| self.timers.has_passed(*until));
    }

    pub fn wanted_actives(&self) -> usize {
        self.desired.spec.placement.active.into()
    }

    pub fn count(&self, test: impl Fn(&Slot<'a>) -> bool) -> usize {
        self.slots.iter().filter(|slot| test(slot)).count()
    }

    pub fn find(&self, member: &str) -> Option<usize> {
        self.slots.iter().position(|slot| slot.member == member)
    }

    /// The indices of the slots that have a rank, lowest rank first. Preference, then name, breaks ties.
    pub fn ranked<R: Ord>(&self, rank: impl Fn(&Slot<'a>) -> Option<R>) -> Vec<usize> {
        let slots = self.slots.iter().enumerate();
        let mut ranked: Vec<_> =
            slots.filter_map(|(index, slot)| Some((rank(slot)?, slot.preference, slot.member, index))).collect();
        ranked.sort();
        ranked.into_iter().map(|(.., index)| index).collect()
    }

    pub fn into_outcome(self) -> Outcome {
        Outcome {
            summary: self.summarize(),
            checks: self.checks(),
            awaited: self.awaited().map(str::to_owned),
            waits_for_members: self.unplaced.is_some() || self.stalled.is_some(),
            verdicts: self.slots.iter().map(|slot| (slot.member.to_owned(), slot.verdict)).collect(),
            replan_at: self.timers.next,
            plan: self.into_plan(),
        }
    }

    pub fn into_plan(self) -> Plan {
        let Self { slots, revisions, mut flaps, avoided, .. } = self;
        let copies: BTreeMap<_, _> = slots.into_iter().map(|slot| (slot.member.to_owned(), slot.copy)).collect();
        flaps.retain(|member, _| copies.contains_key(member));
        Plan { copies, revisions, flaps, avoided }
    }
}
