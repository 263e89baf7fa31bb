//! The words in the status of services, copies, members and revisions, which clients of the API act on too.

use crate::reasons;

// The reasons of conditions that clients act on. The planner declares them, with their fields.
pub const ADDRESS_UNREACHABLE: &str = "AddressUnreachable";
pub const COPY_STARTING: &str = "CopyStarting";
pub const ROLLING_BACK: &str = "RollingBack";
pub const ROLLED_BACK: &str = "RolledBack";
pub const ROLLOUT_FAILED: &str = "RolloutFailed";

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Phase {
        /// The service is starting, changing or being deleted.
        #[action = "Wait. The condition `Progressing` says what is happening."]
        Updating = "Updating",
        /// The service is available, has all its copies, and is not changing.
        #[action = "Nothing."]
        Healthy = "Healthy",
        /// The service is available, but a copy is missing or unhealthy, capacity is short, or the newest revision has failed.
        #[action = "See the conditions `Placed` and `Progressing`, and each copy's health."]
        Degraded = "Degraded",
        /// The service is not available, and a copy is missing or unhealthy, capacity is short, or the newest revision has failed.
        #[action = "See the conditions, and run `rayfleet explain`."]
        Unhealthy = "Unhealthy",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum CopyRole {
        /// The copy gets the service's traffic whenever it can serve.
        #[action = "Nothing."]
        Active = "active",
        /// The copy gets traffic when an active copy cannot serve, and during some rollouts.
        #[action = "Nothing."]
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
        #[action = "Nothing."]
        Serving = "Serving",
        /// The copy is a standby at capacity 0, and its head holds the Serve config.
        #[action = "Nothing."]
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
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum MemberState {
        /// The agent's heartbeats arrive.
        #[action = "Nothing."]
        Ready = "Ready",
        /// The member has just joined, or the control plane has just started, and the agent has not connected yet.
        #[action = "Wait a few seconds."]
        Awaited = "Awaited",
        /// The agent's heartbeats have stopped, or it cannot reach its Kubernetes API. Its copies may still serve.
        #[action = "Check the cluster, the agent's log and its link to the control plane."]
        Silent = "Silent",
    }
}

reasons! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum RevisionState {
        /// The revision is the newest, and is neither good nor failed yet.
        #[action = "Follow its rollout with `rayfleet describe service`."]
        Wanted = "Wanted",
        /// The revision is the last that was rolled out to the end. A rollback returns to it.
        #[action = "Nothing."]
        Good = "Good",
        /// The revision failed when it was tried.
        #[action = "Read its message, and apply a corrected spec."]
        Failed = "Failed",
        /// A later revision has replaced this one.
        #[action = "`rayfleet rollout undo` can bring its contents back."]
        Superseded = "Superseded",
    }
}
