//! A service's phase and conditions.

use crate::{
    Fate, Refusal, Role, Verdict,
    pass::{Pass, Slot},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Updating,
    Healthy,
    Degraded,
    Unhealthy,
}

/// The state of one condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub phase: Phase,
    pub available: Finding,
    pub placed: Finding,
    pub progressing: Finding,
    pub protected: Finding,
}

fn yes(reason: &'static str, message: impl Into<String>) -> Finding {
    Finding { holds: true, reason, message: message.into() }
}

fn no(reason: &'static str, message: impl Into<String>) -> Finding {
    Finding { holds: false, ..yes(reason, message) }
}

impl From<&Refusal> for Finding {
    fn from(refusal: &Refusal) -> Self {
        no(refusal.reason, &refusal.message)
    }
}

impl Pass<'_> {
    pub fn summarize(&self) -> Summary {
        let (available, placed, progressing) = (self.available(), self.placed(), self.progressing());
        let is_troubled =
            |slot: &Slot<'_>| !matches!(slot.verdict, Verdict::Serving | Verdict::Idle | Verdict::Starting);
        let has_trouble =
            !placed.holds || self.has_failed() || self.count(|slot| slot.in_service() && is_troubled(slot)) > 0;
        let is_recovering = progressing.reason == "CopyStarting" && self.count(|slot| slot.copy.given_up) > 0;
        let phase = match (has_trouble || is_recovering, available.holds) {
            _ if self.desired.deleting => Phase::Updating,
            (true, false) => Phase::Unhealthy,
            (true, true) => Phase::Degraded,
            (false, true) if !progressing.holds => Phase::Healthy,
            (false, _) => Phase::Updating,
        };
        Summary { phase, available, placed, progressing, protected: self.protected() }
    }

    /// The members of the copies that pass the test, if there are any.
    fn members_with(&self, test: impl Fn(&Slot<'_>) -> bool) -> Option<String> {
        let names: Vec<_> = self.slots.iter().filter(|slot| test(slot)).map(|slot| slot.member).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    fn available(&self) -> Finding {
        if let Some(members) = self.members_with(|slot| slot.copy.fit && slot.copy.weight > 0) {
            yes("CopyServing", format!("serving from {members}"))
        } else if let Some(members) = self.members_with(|slot| slot.verdict == Verdict::Unreachable) {
            let hint = "check the agent's --node-address or --load-balancer, and the network";
            no("AddressUnreachable", format!("no probe has reached the copy in {members}: {hint}"))
        } else {
            no("NoCopyServing", "no copy can answer requests")
        }
    }

    fn placed(&self) -> Finding {
        let (placed, wanted) = (self.count(Slot::in_service), self.desired.spec.placement.wanted_copies());
        if self.desired.deleting {
            no("Deleting", "the service is being deleted")
        } else if let Some(refusal) = &self.unplaced {
            no(refusal.reason, format!("{placed} of {wanted} copies: {}", refusal.message))
        } else if let Some(members) = self.members_with(|slot| slot.verdict == Verdict::Held) {
            no(
                "MostMembersSilent",
                format!("not replacing {members}: most members are silent, and no gateway confirms a loss"),
            )
        } else {
            yes("AllCopiesPlaced", format!("{wanted} of {wanted} copies"))
        }
    }

    fn progressing(&self) -> Finding {
        let (revision, newest) = (self.target_revision(), self.desired.revision);
        let failure = self.revisions.failure(self.desired).map(|it| format!("revision {newest} failed {}", it.cause));
        let is_unsettled = |slot: &Slot<'_>| !slot.copy.proven || (slot.is_live && !slot.is_settled());
        let behind = self.members_with(|slot| self.takes_part(slot) && slot.copy.revision != revision);
        let unsettled =
            self.members_with(|slot| (self.takes_part(slot) || slot.copy.relocation.is_some()) && is_unsettled(slot));
        let is_leaving = |slot: &Slot<'_>| !slot.counts() && !slot.copy.given_up && slot.copy.role != Role::Draining;
        if let Some(failure) = failure.as_ref().filter(|_| revision == newest) {
            no("RolloutFailed", format!("{failure}. autoRollback is off, so it stays where it is"))
        } else if let Some(refusal) = &self.stalled {
            yes(refusal.reason, format!("revision {revision} waits: {}", refusal.message))
        } else if let Some(members) = behind.as_ref().filter(|_| self.fleet.is_frozen) {
            yes("Frozen", format!("the fleet is frozen, and {members} does not run revision {revision}"))
        } else if let Some(failure) = failure {
            match behind.or(unsettled) {
                Some(members) => {
                    yes("RollingBack", format!("{failure}. {members} is going back to revision {revision}"))
                }
                None => {
                    no("RolledBack", format!("{failure}. Every copy runs revision {revision} until the spec changes"))
                }
            }
        } else if let Some(members) = behind.as_ref().filter(|_| self.desired.paused) {
            yes("Paused", format!("the rollout is paused, and {members} does not run revision {revision}"))
        } else if let Some(members) = self.members_with(|slot| slot.in_service() && slot.verdict == Verdict::Starting) {
            yes("CopyStarting", format!("starting in {members}"))
        } else if let Some(members) = self.members_with(|slot| slot.copy.baking_since.is_some()) {
            yes("Baking", format!("revision {revision} runs in {members}, and is being watched"))
        } else if let Some(members) = unsettled.or(behind) {
            yes("RollingOut", format!("revision {revision} has not settled in {members}"))
        } else if let Some(members) = self.members_with(is_leaving).filter(|_| self.unplaced.is_none()) {
            yes("Moving", format!("the copy in {members} stays until the others can be relied on"))
        } else if let Some(members) = self.members_with(|slot| slot.copy.role == Role::Draining && !slot.copy.removing)
        {
            let awaited = match self.observed.route_acknowledged {
                _ if self.fleet.is_frozen => "the fleet to be unfrozen",
                true => "its requests to end",
                false => "every gateway to confirm",
            };
            yes("Draining", format!("the copy in {members} has left the route table; waiting for {awaited}"))
        } else if let Some(members) = self.members_with(|slot| slot.copy.removing) {
            yes("Removing", format!("waiting for {members} to confirm that the copy is gone"))
        } else {
            no("UpToDate", format!("every copy runs revision {revision}"))
        }
    }

    /// The worst that the loss of any one member would do.
    fn protected(&self) -> Finding {
        let members = self.slots.iter().map(|slot| slot.member).chain(self.fleet.gateways_in.as_deref());
        let fates = members.map(|lost| (lost, self.fate(|member| member == lost)));
        let badness = |fate: &Fate| match fate {
            Fate::Unaffected => 0,
            Fate::TakenOver(_) => 1,
            Fate::Woken(_) => 2,
            Fate::Restarted(_) => 3,
            Fate::Down(_) => 4,
        };
        match fates.max_by_key(|(_, fate)| badness(fate)) {
            Some((_, Fate::Down(refusal))) if refusal.reason == "NoCopyServing" => Finding::from(&refusal),
            Some((lost, Fate::Down(refusal))) => {
                no(refusal.reason, format!("if {lost} were lost: {}", refusal.message))
            }
            Some((lost, Fate::Restarted(by))) => {
                yes("ColdFailover", format!("if {lost} were lost, a new copy would start in {by}"))
            }
            Some((lost, Fate::Woken(by))) => {
                yes("WarmStandby", format!("if {lost} were lost, {by} would start its replicas"))
            }
            Some((lost, Fate::TakenOver(by))) => {
                yes("SecondCopyServing", format!("if {lost} were lost, {by} would serve at once"))
            }
            Some((_, Fate::Unaffected)) | None => no("NoCopyServing", "no copy can answer requests"),
        }
    }
}
