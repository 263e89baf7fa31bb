//! The steps and the results of drills and of real failovers.

use std::fmt::{self, Display, Formatter};

use rayfleet_reasons::reasons;
use rayfleet_resources::names::MemberName;
use serde::{Deserialize, Serialize};

use super::{Symptom, text::List};
use crate::Proof;

reasons! {
    /// The stored plan holds the variant's name.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub enum FailoverStep {
        /// From a lost member's last heartbeat until the control plane found that its copy had failed.
        #[action = "Nothing. Gateways do not wait for this."]
        Detect = "Detect",
        /// Until a stand-in serves. In a drill it must also have grown to its size.
        #[action = "If this takes too long, add a standby or raise `standby.capacityPercent`."]
        Start = "Start",
        /// In a drill, the stand-in gets `health.probe` and a tenth of the traffic.
        #[action = "Nothing."]
        Canary = "Canary",
        /// Until every gateway has confirmed that the traffic has moved.
        #[action = "If this takes too long, see `rayfleet get gateways`."]
        Takeover = "Takeover",
        /// The stand-ins bear all the traffic, and its requests are counted.
        #[action = "Nothing."]
        Hold = "Hold",
        /// After a drill, until the traffic is back, and the stand-in has shrunk or is gone.
        #[action = "Nothing."]
        Restore = "Restore",
    }
}

reasons! {
    /// The stored plan holds the variant's name.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub enum FailoverResult {
        /// The drill or the failover is under way.
        #[action = "Wait."]
        Running = "Running",
        /// In a drill, the stand-ins bore all the traffic without harm.
        #[action = "Nothing."]
        Passed = "Passed",
        /// In a drill, a stand-in did not start, failed requests, or could not carry the load.
        #[action = "Mend the cause in the message, and drill again. `Protected` is false until then."]
        Failed = "Failed",
        /// Something else ended it, so it shows nothing about the stand-ins.
        #[action = "Read the cause in the message, and drill again."]
        Aborted = "Aborted",
        /// In a real failover, the traffic has moved to other copies.
        #[action = "See `rayfleet events` for what happened to the copy that failed."]
        Completed = "Completed",
        /// A copy failed, and served again before another could take its traffic.
        #[action = "Add a standby, or raise `standby.capacityPercent`."]
        Recovered = "Recovered",
    }
}

/// Why a drill has ended. The plan stores the text.
pub(crate) enum DrillEnd {
    Passed {
        members: Vec<MemberName>,
        proof: Proof,
    },
    /// `fault` is `None` if the copy's agent knows of none.
    StandInFailed {
        member: MemberName,
        fault: Option<String>,
    },
    StandInFull {
        member: MemberName,
    },
    Responses {
        member: MemberName,
        symptom: Symptom,
    },
    RequestsFailed {
        failed: u32,
    },
    RequestsFailedBefore,
    CopyDisturbed {
        member: MemberName,
    },
    TrafficStayed,
    /// A copy that was lost when the drill began is back.
    TrafficWentElsewhere {
        member: MemberName,
    },
    ServiceChanged,
    Frozen,
    ControlPlaneRestarted,
    Stopped,
}

impl DrillEnd {
    pub fn result(&self) -> FailoverResult {
        match self {
            Self::Passed { .. } => FailoverResult::Passed,
            Self::StandInFailed { .. }
            | Self::StandInFull { .. }
            | Self::Responses { .. }
            | Self::RequestsFailed { .. } => FailoverResult::Failed,
            Self::RequestsFailedBefore
            | Self::CopyDisturbed { .. }
            | Self::TrafficStayed
            | Self::TrafficWentElsewhere { .. }
            | Self::ServiceChanged
            | Self::Frozen
            | Self::ControlPlaneRestarted
            | Self::Stopped => FailoverResult::Aborted,
        }
    }
}

impl Display for DrillEnd {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed { members, proof } => {
                write!(f, "{} took over, ", List(members))?;
                match proof {
                    Proof::Requests(count) => write!(f, "and answered {count} requests"),
                    Proof::Probe => f.write_str("and answered health.probe. There was no other request"),
                    Proof::Replicas => f.write_str("and ran its replicas. There was no request"),
                    Proof::NoReplica => f.write_str("but there was no request, and it stayed scaled to zero"),
                }
            }
            Self::StandInFailed { member, fault } => {
                write!(
                    f,
                    "the copy in {member} could not take over: {}",
                    fault
                        .as_deref()
                        .unwrap_or("it did not become ready, or did not stay so")
                )
            }
            Self::StandInFull { member } => write!(f, "the copy in {member} had no room for all the requests"),
            Self::Responses { member, symptom } => write!(f, "in {member}, {symptom}"),
            Self::RequestsFailed { failed } => write!(f, "requests that failed: {failed}"),
            Self::RequestsFailedBefore => f.write_str("requests were failing before any traffic had moved"),
            Self::CopyDisturbed { member } => {
                write!(f, "the copy in {member} has failed, is out of contact, or must move")
            }
            Self::TrafficStayed => f.write_str("the gateways did not confirm that the traffic had moved"),
            Self::TrafficWentElsewhere { member } => {
                write!(f, "the copy in {member} has come back, and has the traffic")
            }
            Self::ServiceChanged => f.write_str("the service has another revision, or is being deleted"),
            Self::Frozen => f.write_str("the fleet was frozen"),
            Self::ControlPlaneRestarted => f.write_str("the control plane restarted"),
            Self::Stopped => f.write_str("an operator stopped it"),
        }
    }
}

/// How a real failover has ended. The plan stores the text.
pub(crate) enum FailoverEnd {
    Completed { members: Vec<MemberName> },
    Recovered,
    ServiceDeleted,
}

impl FailoverEnd {
    pub fn result(&self) -> FailoverResult {
        match self {
            Self::Completed { .. } => FailoverResult::Completed,
            Self::Recovered => FailoverResult::Recovered,
            Self::ServiceDeleted => FailoverResult::Aborted,
        }
    }
}

impl Display for FailoverEnd {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed { members } => write!(f, "{} took over", List(members)),
            Self::Recovered => f.write_str("the copy served again before another could"),
            Self::ServiceDeleted => f.write_str("the service was deleted"),
        }
    }
}
