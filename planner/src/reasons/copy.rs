//! The words in a copy's status.

use rayfleet_reasons::reasons;
use serde::{Deserialize, Serialize};

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum CopyRole {
        /// The copy gets the service's traffic whenever it can serve.
        #[action = "None."]
        Active = "active",
        /// The copy gets traffic when an active copy cannot serve, and during some rollouts.
        #[action = "None."]
        Standby = "standby",
        /// The copy has left the route table, and is deleted once its requests have ended.
        #[action = "If it stays, see what the condition `Progressing` waits for."]
        Draining = "draining",
    }
}

reasons! {
    /// A copy's health, by its agent's report and the probes of its address.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Verdict {
        /// The agent reports running replicas, and probes reach the copy.
        #[action = "None."]
        Serving = "Serving",
        /// The copy is a standby at capacity 0, and its head holds the Serve config.
        #[action = "None."]
        Idle = "Idle",
        /// No replica runs yet, or the first probe is still under way.
        #[action = "Wait. Pulling the image and loading the model can take minutes."]
        Starting = "Starting",
        /// The agent reports running replicas, but no probe has ever reached the copy.
        #[action = "Check the agent's `--node-address` or `--load-balancer`, and the network."]
        Unreachable = "Unreachable",
        /// The agent is connected, but the copy has stopped serving, cannot start, or fails its probes.
        #[action = "Read the copy's status, and the logs of its pods. It is replaced after `failover.appAfter`."]
        Failing = "Failing",
        /// The agent is silent, but the copy answers probes. It keeps its traffic.
        #[action = "Check the agent, and its connections to the control plane and to its Kubernetes API."]
        ManagementFault = "ManagementFault",
        /// The agent is silent, and the probes fail. The copy's traffic has moved if another copy can serve.
        #[action = "Restore the member. The copy is replaced after `failover.memberAfter`."]
        Lost = "Lost",
        /// The agent is silent or has not connected yet, and no probe is conclusive.
        #[action = "If it lasts, check the member and its agent."]
        Unknown = "Unknown",
        /// The agent is silent, but so are most others, so the control plane may be the one that is cut off. The copy
        /// is not replaced.
        #[action = "Check the control plane's network."]
        Held = "Held",
    }
}

impl Verdict {
    /// Whether the copy can do what its role asks.
    pub fn is_ready(self) -> bool {
        self.answers() || self == Self::Idle
    }

    pub fn answers(self) -> bool {
        matches!(self, Self::Serving | Self::ManagementFault)
    }

    /// Nothing should change on account of an inconclusive verdict.
    pub fn is_inconclusive(self) -> bool {
        matches!(self, Self::Unknown | Self::Held)
    }
}

reasons! {
    /// Why a copy has its role. The stored plan holds the variant's name.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub enum CopyReason {
        /// The service asked for more copies than it had.
        #[action = "None."]
        Placed = "Placed",
        /// The copy was started in place of one that was lost, is failing, or has to move.
        #[action = "See `rayfleet events` for what happened to the other copy."]
        Replacement = "Replacement",
        /// The copy was a standby, and became active because an active copy was missing.
        #[action = "See `rayfleet events` for what happened to the other copy."]
        Promoted = "Promoted",
        /// The copy lost the active role because its member was lost.
        #[action = "Restore the member, or remove it with `rayfleet delete member`."]
        MemberLost = "MemberLost",
        /// The copy was going to be replaced or removed, but it recovered in time or is needed after all.
        #[action = "None."]
        MoveCancelled = "MoveCancelled",
        /// The active role went back to a preferred member, after `failover.failbackAfter` or on an operator's order.
        #[action = "None."]
        FailedBack = "FailedBack",
        /// Another copy has a better claim to be active.
        #[action = "None."]
        Superseded = "Superseded",
        /// The service has all the copies that it asks for without this one.
        #[action = "None."]
        Surplus = "Surplus",
        /// The service is being deleted.
        #[action = "To keep the service, apply it again."]
        ServiceDeleted = "ServiceDeleted",
        /// The copy's member is being drained, has been removed, or no longer matches `memberSelector`.
        #[action = "If that was not intended, uncordon the member or correct `memberSelector`."]
        MemberUnwanted = "MemberUnwanted",
        /// The copy has been failing for `failover.appAfter` on a revision that is known to work, so it is replaced.
        #[action = "Look for the cause in that member: its nodes, its network, and the logs of the copy's pods."]
        ApplicationFailing = "ApplicationFailing",
        /// The copy's pods could not be scheduled for `failover.appAfter`, so it is replaced.
        #[action = "Read the events of its pods. Quotas, pod affinity and volume zones are the usual causes."]
        Unschedulable = "Unschedulable",
        /// An operator ran `rayfleet failover`.
        #[action = "Run `rayfleet failback` to return to the preferred member."]
        ManualFailover = "ManualFailover",
        /// The copy is starting a new revision, in order to take another copy's place.
        #[action = "Follow it with `rayfleet rollout status`."]
        Relocating = "Relocating",
        /// A relocation has passed its last step. The new copy has taken the old one's role, and the old one goes.
        #[action = "None."]
        Relocated = "Relocated",
        /// The copy was started for a relocation, but its revision or its member is no longer wanted, or the member
        /// was lost.
        #[action = "See the condition `Progressing` for the state of the rollout."]
        RelocationAbandoned = "RelocationAbandoned",
    }
}
