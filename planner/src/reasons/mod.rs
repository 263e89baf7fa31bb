//! Every word that the planner shows to users, as a type.
//!
//! `name()` gives the word on the wire, and `Display` the message, whose text is in `text`, and for drills in `failover`. The enums that
//! `reasons!` declares get `name()` from [`Reason`]. The others wrap those, and take the name of what they wrap.

mod condition;
mod copy;
mod event;
mod failover;
mod impact;
mod refusal;
mod text;

pub use condition::{Availability, Condition, Placement, Progress, Protection, Sufficiency};
pub use copy::CopyReason;
pub use event::{AgentEvidence, Event, EventReason, Evidence, PlanChange};
pub(crate) use event::{FailureCause, Symptom};
pub(crate) use failover::{DrillEnd, FailoverEnd};
pub use failover::{FailoverResult, FailoverStep};
pub use impact::{Impact, Outage, Recovery, Survival, Weakness};
use rayfleet_reasons::Section;
pub use rayfleet_reasons::{
    Reason,
    status::{CopyRole, Phase, Verdict},
};
use refusal::NoObstacle;
pub use refusal::{
    AgentWait, Blocked, BlockedMembers, Candidate, CommandObstacle, CommandRefusal, Obstacle, Refusal, ServiceObstacle,
    Shortage,
};

/// The planner's tables in the reference page.
pub const SECTIONS: &[Section] = &[
    Section {
        title: "A service's phase",
        introduction: "`status.phase` sums up the conditions.",
        rows: Phase::ROWS,
    },
    Section {
        title: "The condition `Available`",
        introduction: "`Available` is true while a copy that can answer has the traffic.",
        rows: Availability::ROWS,
    },
    Section {
        title: "The condition `Placed`",
        introduction: "`Placed` is true while every wanted copy has a member. When it is false, its reason can also \
            be one of the obstacles below.",
        rows: Placement::ROWS,
    },
    Section {
        title: "The condition `Progressing`",
        introduction: "`Progressing` is true while a copy is starting, changing, draining or being removed. While a \
            rollout waits, its reason can also be one of the obstacles below.",
        rows: Progress::ROWS,
    },
    Section {
        title: "The condition `Protected`",
        introduction: "`Protected` is true if the service would survive the loss of any one member. When it is \
            false, its reason can also be one of the weaknesses or obstacles below.",
        rows: Protection::ROWS,
    },
    Section {
        title: "The condition `Sufficient`",
        introduction: "`Sufficient` is present only while the copies that the spec asks for have too little capacity \
            for the load, or overflow copies run.",
        rows: Sufficiency::ROWS,
    },
    Section {
        title: "How a service would survive",
        introduction: "`rayfleet what-if` gives one of these for each service that would survive.",
        rows: Survival::ROWS,
    },
    Section {
        title: "Weaknesses",
        introduction: "`Protected` and `rayfleet what-if` give one of these, or an obstacle, for a service that \
            would not survive.",
        rows: Weakness::ROWS,
    },
    Section {
        title: "Obstacles in a member",
        introduction: "These keep a copy out of one member. `rayfleet explain` lists them, and the conditions give \
            the obstacle of the best member.",
        rows: Obstacle::ROWS,
    },
    Section {
        title: "A member without an obstacle",
        introduction: "`rayfleet explain` gives this for the other members that have no copy.",
        rows: NoObstacle::ROWS,
    },
    Section {
        title: "Obstacles for a whole service",
        introduction: "These appear in the conditions, and do not depend on one member.",
        rows: ServiceObstacle::ROWS,
    },
    Section {
        title: "Refused failovers, failbacks and drills",
        introduction: "`rayfleet failover`, `rayfleet failback` and `rayfleet drill` fail for one of these reasons, or \
            for an obstacle. The error describes the reason in words.",
        rows: CommandObstacle::ROWS,
    },
    Section {
        title: "The result of a drill or a failover",
        introduction: "This is `result` in a report of `rayfleet get drills`.",
        rows: FailoverResult::ROWS,
    },
    Section {
        title: "The steps of a drill or a failover",
        introduction: "A report says how long each of these took.",
        rows: FailoverStep::ROWS,
    },
    Section {
        title: "A copy's role",
        introduction: "This is `role` in a copy's status.",
        rows: CopyRole::ROWS,
    },
    Section {
        title: "A copy's health",
        introduction: "`health` in a copy's status combines its agent's report with the probes of its address.",
        rows: Verdict::ROWS,
    },
    Section {
        title: "Why a copy has its role",
        introduction: "This is `reason` in a copy's status. It is also the reason of the event in which a copy is \
            placed, gets another role, or begins to be replaced.",
        rows: CopyReason::ROWS,
    },
    Section {
        title: "Other events of the planner",
        introduction: "`rayfleet events` lists these with their evidence. An event with several changes has the \
            reason of the most important one.",
        rows: EventReason::ROWS,
    },
];
