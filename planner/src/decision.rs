//! What a step returns.

use rayfleet_resources::names::{MemberName, ObjectKey, RevisionNumber};

use crate::{
    Baseline, CopyHealth, CopyReason, CopySize, Demand, Endpoints, Eviction, Failovers, Incremental, Overflow,
    PlannedCopy, Proof, Refusal, StartupTimes, Time, Verdict, plan::NewRevision, reasons::Sufficiency, view::CopyView,
};

pub(crate) enum Decision<'a> {
    Place(&'a MemberName, Box<PlannedCopy>),
    Change(&'a MemberName, CopyChange),
    /// Drops the member's copy from the plan.
    Forget(&'a MemberName),
    /// The member's copy has failed while it was relied on.
    CountFlap(&'a MemberName),
    AvoidMember {
        member: &'a MemberName,
        until: Time,
    },
    StopAvoidingMember(MemberName),
    /// No copy is to wait for nodes in the member again.
    MarkTried(&'a MemberName),
    ForgetTried,
    SetDemand(Demand),
    SetStartupTimes(StartupTimes),
    SetGoodRevision(RevisionNumber),
    AddProof(RevisionNumber, Proof),
    /// With the cause.
    FailRevision(RevisionNumber, String),
    /// `None` while no revision is on trial.
    SetBaseline(Option<Baseline>),
    SetFailovers(Box<Failovers>),
    /// A drill waits for room in a member, or for the drills of other services.
    AwaitOtherServices,
    ReportUnplaced(Refusal),
    ReportStalled(Refusal),
    ReportSufficiency(Sufficiency),
    ReplanAt(Time),
}

pub(crate) enum CopyChange {
    // Health
    SetVerdict(Verdict),
    SetEndpoints(Endpoints),
    SetHealth(CopyHealth),
    MarkServed,
    MarkStarted,
    Wake,
    EndBackoff,
    Rebuild,

    // Lifecycle
    Promote(CopyReason),
    MakeStandby(CopyReason),
    Evict(Eviction),
    CancelEviction,
    AdvanceRelocation,
    EndRelocation,
    Drain(CopyReason),
    Remove,
    SetPreempts(Vec<ObjectKey>),
    SetOverflow(Option<Overflow>),

    // Failback
    SetDisplaced(bool),
    StartFailbackTimer,
    ResetFailbackTimer,

    // Update
    SetVacating(bool),
    Deploy(NewRevision),
    /// `None` ends an incremental update.
    SetIncremental(Option<Box<Incremental>>),
    StartBake,
    /// The copy must prove its revision from the start.
    ResetBake,
    Prove,
    SetRunsFailedRevision(bool),

    // Traffic
    SetWeight(u32),
    SetCanaryPercent(u32),
    Scale(u32),
    Resize(CopySize),
    StartDrainTimer,
    ResetDrainTimer,
}

/// The decisions of one step, in the order in which they are applied.
#[must_use]
pub(crate) struct Decisions<'a>(Vec<Decision<'a>>);

impl<'a> Decisions<'a> {
    pub fn none() -> Self {
        Self(Vec::new())
    }

    pub fn push(&mut self, decision: Decision<'a>) {
        self.0.push(decision);
    }

    pub fn change(&mut self, copy: &CopyView<'a>, change: CopyChange) {
        self.push(Decision::Change(copy.member, change));
    }

    /// Whether the deadline has passed. If not, this decides to plan again at that time, so no wait is forgotten.
    pub fn wait_until(&mut self, deadline: Time, now: Time) -> bool {
        if deadline > now {
            self.push(Decision::ReplanAt(deadline));
        }
        deadline <= now
    }
}

impl<'a> From<Decision<'a>> for Decisions<'a> {
    fn from(decision: Decision<'a>) -> Self {
        Self(vec![decision])
    }
}

impl<'a> IntoIterator for Decisions<'a> {
    type Item = Decision<'a>;
    type IntoIter = std::vec::IntoIter<Decision<'a>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
