//! What the control plane has stored and heard. Like the real one, it plans a service only when told that it must.

use std::{collections::BTreeMap, time::Duration};

use rayfleet_planner::{Fleet, Member, Observed, Outcome, Plan, Presence, Time};

const SILENT_AFTER: Duration = Duration::from_millis(2500);
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ControlPlane {
    pub is_dead: bool,
    pub fleet: Fleet,
    pub services: Vec<Kept>,
    pub started: Time,
    pub heartbeats: BTreeMap<String, Time>,
    pub gateway_heard: Time,
}

/// Of one service.
#[derive(Default)]
pub struct Kept {
    pub plan: Plan,
    pub observed: Observed,
    pub outcome: Option<Outcome>,
    pub is_stale: bool,
    /// What `outcome` was planned from.
    pub planned_from: Observed,
}

impl Kept {
    pub fn is_due(&self, now: Time) -> bool {
        let has_timer_fired = |outcome: &Outcome| outcome.replan_at.is_some_and(|at| at <= now);
        self.is_stale || self.observed != self.planned_from || self.outcome.as_ref().is_none_or(has_timer_fired)
    }
}

impl ControlPlane {
    /// Only what was stored is left.
    pub fn restart(&mut self, now: Time) {
        for kept in &mut self.services {
            let stored = serde_json::to_string(&kept.plan).expect("a plan can be stored");
            *kept = Kept { plan: serde_json::from_str(&stored).expect("and read again"), ..Kept::default() };
        }
        (self.is_dead, self.started, self.gateway_heard) = (false, now, Time(0));
        self.heartbeats.clear();
        self.fleet.pending.clear();
    }

    pub fn note_change_of_members(&mut self) {
        for kept in &mut self.services {
            kept.is_stale |= kept.outcome.as_ref().is_some_and(|outcome| outcome.waits_for_members);
        }
    }

    pub fn change_member(&mut self, name: &str, change: impl FnOnce(&mut Member)) {
        let mut member = self.fleet.members.get(name).expect("a known member").clone();
        change(&mut member);
        let was_mostly_silent = self.fleet.members.mostly_silent();
        self.fleet.members.insert(name.into(), member);
        let concerns_all = self.fleet.members.mostly_silent() != was_mostly_silent;
        self.services.iter_mut().for_each(|kept| kept.is_stale |= concerns_all || kept.plan.copies.contains_key(name));
        self.note_change_of_members();
    }

    pub fn check_member(&mut self, name: &str, now: Time) {
        let presence = match self.heartbeats.get(name) {
            Some(&last) if now < last + SILENT_AFTER => Presence::Live,
            None if now < self.started + GRACE => Presence::Awaited,
            last => Presence::Silent { since: *last.unwrap_or(&self.started) },
        };
        if self.fleet.members.get(name).is_some_and(|member| member.presence != presence) {
            self.change_member(name, |member| member.presence = presence);
        }
    }
}
