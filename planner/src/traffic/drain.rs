//! The wait for a copy's requests, before it is deleted, restarted or scaled down.

use crate::{
    decision::{CopyChange, Decisions},
    view::{CopyView, View},
};

/// For a copy that no gateway sends requests any more: whether those in flight have ended or have had their time.
/// The first call starts the drain timer.
pub fn wait_for_requests<'a>(view: &View<'a>, copy: &CopyView<'a>, decisions: &mut Decisions<'a>) -> bool {
    if copy.drain_started.is_none() {
        decisions.change(copy, CopyChange::StartDrainTimer);
    }
    let started = copy.drain_started.unwrap_or(view.now);
    let traffic = &view.desired.spec.traffic;
    if copy.health.has_served && !decisions.wait_until(started + traffic.min_drain.duration(), view.now) {
        return false;
    }
    !copy.observed.has_requests || decisions.wait_until(started + traffic.drain.duration(), view.now)
}
