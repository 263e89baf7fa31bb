//! Describes a plan to users. Nothing here changes it.

mod conditions;
mod events;
mod protection;
mod recovery;

pub use events::{events, evidence};
pub(crate) use protection::impact;

use crate::{
    Condition, Phase, Verdict,
    reasons::Progress,
    view::{CopyView, View},
};

/// A service's phase and conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub phase: Phase,
    pub available: Condition,
    pub placed: Condition,
    pub progressing: Condition,
    pub protected: Condition,
    /// `None` while the copies that the spec asks for have room for the load.
    pub sufficient: Option<Condition>,
}

pub(crate) fn summarize(view: &View<'_>) -> Summary {
    let available = conditions::available(view);
    let placed = conditions::placed(view);
    let progressing = conditions::progressing(view);

    let is_unhealthy = |copy: &CopyView<'_>| {
        copy.in_service() && !matches!(copy.verdict, Verdict::Serving | Verdict::Idle | Verdict::Starting)
    };
    let is_starting = matches!(progressing, Condition::Progressing(Progress::CopyStarting { .. }));
    let is_recovering = is_starting && view.any(|copy| copy.health.given_up);
    let sufficient = view.sufficiency.clone().map(Condition::Sufficient);
    let is_short = sufficient.as_ref().is_some_and(|it| !it.is_true());
    let has_problem = is_short || !placed.is_true() || view.has_failed() || view.any(is_unhealthy) || is_recovering;
    let phase = if view.desired.deleting {
        Phase::Updating
    } else if has_problem {
        if available.is_true() {
            Phase::Degraded
        } else {
            Phase::Unhealthy
        }
    } else if available.is_true() && !progressing.is_true() {
        Phase::Healthy
    } else {
        Phase::Updating
    };
    Summary {
        phase,
        available,
        placed,
        progressing,
        protected: protection::protected(view),
        sufficient,
    }
}
