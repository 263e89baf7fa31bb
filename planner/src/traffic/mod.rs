//! Which copies get traffic, and how many replicas each runs for it.

pub mod canary;
pub mod demand;
pub mod drain;
pub mod scaling;
pub mod weights;

use crate::view::{CopyView, View};

/// Whether the copy's traffic should be elsewhere if any other copy can take it.
fn is_avoided(view: &View<'_>, copy: &CopyView<'_>) -> bool {
    let is_disrupted = copy.live_report().is_some_and(|report| report.is_disrupted);
    let is_bad = view.awaits_rollback(copy) || copy.runs_failed_revision;
    is_disrupted || is_bad || copy.is_vacating() || copy.health.backoff_until.is_some()
}
