//! What losing members would do to a service.

use rayfleet_reasons::{Reason, reasons};
use rayfleet_resources::names::MemberName;

use super::Refusal;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Impact {
    Survives(Survival),
    Down(Outage),
}

reasons! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Survival {
        /// None of the service's traffic goes to a member that would be lost.
        #[action = "Nothing."]
        Unaffected = "Unaffected",
        /// Another copy already serves, and would take the traffic at once.
        #[action = "Nothing."]
        TakenOver { by: MemberName, recovery: Recovery } = "TakenOver",
        /// A warm standby would start its replicas. Requests would wait while the model loads.
        #[action = "For a faster failover, raise `standby.capacityPercent`."]
        Woken { standby: MemberName, recovery: Recovery } = "Woken",
        /// A new copy would start in another member. Requests would wait for Ray, the image and the model.
        #[action = "Set `traffic.hold` above that time, or add a standby."]
        Restarted { member: MemberName, recovery: Recovery } = "Restarted",
    }
}

/// How soon the survivors could carry today's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// The share of it that they could take at once.
    pub immediate_percent: u32,
    /// How long the rest would take. `None` if there is no rest, or the fleet has not measured such a start.
    pub seconds: Option<u32>,
}

/// Why a service would not survive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outage {
    Weakness(Weakness),
    /// The copy that would take over could not start its replicas, or could not grow enough.
    SurvivorBlocked(Refusal),
    /// The service asks for a second copy, which cannot be placed.
    SecondCopyUnplaced(Refusal),
    /// The service's only copy could not be replaced.
    NoReplacement(Refusal),
}

reasons! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Weakness {
        /// No copy can answer requests even now.
        #[action = "See the condition `Available`, and each copy's health."]
        NoCopyServing = "NoCopyServing",
        /// Every gateway runs in the member that would be lost.
        #[action = "Run gateways in a second member, or outside the members."]
        GatewaysInOneMember { host: MemberName } = "GatewaysInOneMember",
        /// The control plane runs in the member that would be lost, and the failover needs it to wake a standby or to
        /// place a new copy.
        #[action = "Use a standby that has replicas, or run the control plane elsewhere."]
        ControlPlaneInMember { host: MemberName, standby: Option<MemberName> } = "ControlPlaneInMember",
        /// The other copies are still starting or are failing. For a service with one copy, a place for its
        /// replacement has not been looked for yet.
        #[action = "Wait. If it lasts, check the health of the other copies."]
        NoSecondCopyReady { has_one_copy: bool } = "NoSecondCopyReady",
        /// The copy that would take over must grow, but its agent is silent and cannot be told to.
        #[action = "Check that member's agent."]
        SurvivorSilent { member: MemberName } = "MemberSilent",
        /// The agent cannot make the copy that would take over match its assignment.
        #[action = "Read the cause in the message. Check the agent's rights and the admission policies."]
        CopyDiffers { member: MemberName, cause: String } = "CopyDiffers",
        /// The service needs its standbys for today's load, so the survivors of a loss could not carry that.
        #[action = "Raise `placement.active`, or add a standby."]
        UsedByOverflow { members: Vec<MemberName> } = "UsedByOverflow",
        /// The last drill has shown that the failover does not work.
        #[action = "Mend the cause in the message, and run `rayfleet drill` again."]
        DrillFailed { cause: String } = "DrillFailed",
        /// The KubeRay operator in the surviving member would not carry out the standby's growth.
        #[action = "Read in the message what it ignores. Upgrade that KubeRay, or use a standby at 100%."]
        IgnoredByKubeRay { member: MemberName, ignored: String } = "IgnoredByKubeRay",
    }
}

impl Impact {
    pub fn survives(&self) -> bool {
        matches!(self, Self::Survives(_))
    }

    pub fn recovery(&self) -> Recovery {
        let immediate_percent = match self {
            Self::Survives(
                Survival::TakenOver { recovery, .. }
                | Survival::Woken { recovery, .. }
                | Survival::Restarted { recovery, .. },
            ) => return *recovery,
            Self::Survives(Survival::Unaffected) => 100,
            Self::Down(_) => 0,
        };
        Recovery {
            immediate_percent,
            seconds: None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Survives(survival) => survival.name(),
            Self::Down(outage) => outage.name(),
        }
    }
}

impl Outage {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Weakness(weakness) => weakness.name(),
            Self::SurvivorBlocked(refusal) | Self::SecondCopyUnplaced(refusal) | Self::NoReplacement(refusal) => {
                refusal.name()
            }
        }
    }
}

impl From<Weakness> for Impact {
    fn from(weakness: Weakness) -> Self {
        Self::Down(Outage::Weakness(weakness))
    }
}
