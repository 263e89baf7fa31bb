//! The working state of one planning pass. The steps that change it live in the other modules.

use std::time::Duration;

use crate::{
    Desired, Members, Observed, ObservedCopy, Outcome, Plan, PlannedCopy, Presence, Role, Time, Verdict, verdict,
};

/// With no probe to confirm a loss, the silence has to last longer.
const UNCONFIRMED_LOSS_AFTER: Duration = Duration::from_secs(30);
/// Heartbeats are up to a second apart, so only by then is it clear whether other members went silent too.
const LOSS_WITHOUT_GATEWAY_AFTER: Duration = Duration::from_millis(3600);
static NOTHING_SEEN: ObservedCopy = ObservedCopy { report: None, probes: Vec::new(), has_requests: false };

pub(crate) struct Pass<'a> {
    pub desired: Desired<'a>,
    pub members: &'a Members,
    pub route_acknowledged: bool,
    pub timers: Timers,
    pub slots: Vec<Slot<'a>>,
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
    /// Its member matches `memberSelector`.
    pub is_eligible: bool,
    /// Its member's place in `prefer`. Lower is better.
    pub preference: usize,
}

impl Slot<'_> {
    /// Whether it is one of the copies that the service asks for, or could be again.
    pub fn counts(&self) -> bool {
        self.is_eligible && !self.copy.given_up && !self.copy.removing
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
        members: &'a Members,
        observed: &'a Observed,
        now: Time,
    ) -> Self {
        let timers = Timers { now, next: None };
        let mut pass =
            Self { desired, members, route_acknowledged: observed.route_acknowledged, timers, slots: vec![] };
        for (member, before) in &previous.copies {
            let presence = members.get(member).map_or(Presence::Awaited, |member| member.presence);
            let mut slot = pass.slot(member, before.clone());
            slot.before = Some(before);
            slot.seen = observed.copies.get(member).unwrap_or(&NOTHING_SEEN);
            slot.verdict = verdict::judge(&mut slot.copy, presence, slot.seen, members.mostly_silent());
            pass.note_absence(&mut slot, presence);
            pass.slots.push(slot);
        }
        pass
    }

    /// The slot of a copy about which nothing has been observed.
    pub fn slot(&self, member: &'a str, copy: PlannedCopy) -> Slot<'a> {
        let placement = &self.desired.spec.placement;
        let known = self.members.get(member);
        Slot {
            member,
            copy,
            before: None,
            seen: &NOTHING_SEEN,
            verdict: Verdict::Starting,
            is_live: known.is_some_and(|member| member.presence == Presence::Live),
            is_eligible: known.is_some_and(|member| placement.member_selector.matches(&member.labels)),
            preference: placement.prefer.iter().position(|name| name == member).unwrap_or(usize::MAX),
        }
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
            (Verdict::Unknown, Presence::Silent { since }) => {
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

    pub fn wanted_actives(&self) -> usize {
        self.desired.spec.placement.active.into()
    }

    pub fn count(&self, test: impl Fn(&Slot<'a>) -> bool) -> usize {
        self.slots.iter().filter(|slot| test(slot)).count()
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
            verdicts: self.slots.iter().map(|slot| (slot.member.to_owned(), slot.verdict)).collect(),
            plan: Plan { copies: self.slots.into_iter().map(|slot| (slot.member.to_owned(), slot.copy)).collect() },
            replan_at: self.timers.next,
        }
    }
}
