//! A service's phase and conditions.

use crate::{
    Role, Verdict,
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

impl Pass<'_> {
    pub fn summarize(&self) -> Summary {
        let (available, placed, progressing) = (self.available(), self.placed(), self.progressing());
        let is_troubled =
            |slot: &Slot<'_>| !matches!(slot.verdict, Verdict::Serving | Verdict::Idle | Verdict::Starting);
        let has_trouble = !placed.holds || self.count(|slot| slot.in_service() && is_troubled(slot)) > 0;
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
        } else if placed < wanted {
            no("NotEnoughMembers", format!("{placed} of {wanted} copies: no other member is connected and selected"))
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
        let revision = self.desired.revision;
        let is_behind = |slot: &Slot<'_>| slot.copy.revision != revision || (slot.is_live && !slot.is_settled());
        if let Some(members) = self.members_with(|slot| slot.in_service() && slot.verdict == Verdict::Starting) {
            yes("CopyStarting", format!("starting in {members}"))
        } else if let Some(members) = self.members_with(|slot| slot.in_service() && is_behind(slot)) {
            yes("RollingOut", format!("revision {revision} has not settled in {members}"))
        } else if let Some(members) = self.members_with(|slot| slot.copy.role == Role::Draining && !slot.copy.removing)
        {
            let awaited = if self.route_acknowledged { "its requests to end" } else { "every gateway to confirm" };
            yes("Draining", format!("the copy in {members} has left the route table; waiting for {awaited}"))
        } else if let Some(members) = self.members_with(|slot| slot.copy.removing) {
            yes("Removing", format!("waiting for {members} to confirm that the copy is gone"))
        } else {
            no("UpToDate", format!("every copy runs revision {revision}"))
        }
    }

    fn protected(&self) -> Finding {
        if self.count(|slot| slot.in_service() && slot.verdict.is_ready()) >= 2 {
            yes("SecondCopyReady", "copies are ready in more than one member")
        } else if self.desired.spec.placement.wanted_copies() == 1 {
            no("NoStandby", "the service asks for one copy and no standby")
        } else {
            no("NoSecondCopyReady", "fewer than two copies are ready")
        }
    }
}
