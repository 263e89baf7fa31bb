//! Which copies get traffic, and how many replicas each runs for it.

pub mod canary;
pub mod demand;
pub mod drain;
pub mod scaling;
pub mod weights;

use crate::{
    Failover,
    reasons::FailoverStep,
    view::{CopyView, View},
};

/// Whether the copy's traffic should be elsewhere if any other copy can take it.
fn is_avoided(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let has_passed_canary = |drill: &Failover| !matches!(drill.step, FailoverStep::Start | FailoverStep::Canary);
    let is_lost_in_drill = view.is_drilled(copy) && view.failovers.running_drill().is_some_and(has_passed_canary);
    is_lost_in_drill
        || copy.is_disrupted()
        || view.has_bad_revision(copy)
        || copy.is_vacating()
        || copy.health.backoff_until.is_some()
}
