//! Drills, which prove a failover before it is needed, and the reports on those and on real failovers.
//!
//! A drill only says which copy counts as lost. The steps that grow a stand-in and move traffic in a real failover do the rest.

pub mod drill;
mod harm;
pub mod real;
pub mod schedule;
pub mod start;

use crate::{Presence, view::View};

/// Only a control plane that has just started awaits the member of a copy.
fn has_restarted(view: &View<'_>) -> bool {
    view.any(|copy| copy.presence == Presence::Awaited)
}
