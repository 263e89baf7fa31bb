//! How much of today's load the survivors of a loss could take at once.

use std::collections::BTreeMap;

use rayfleet_resources::fleet::Capacity;

use crate::{
    reasons::Recovery,
    view::{CopyView, View},
};

/// For survivors that serve. The deployment of which they have the smallest share decides.
pub(super) fn by_serving(view: &View<'_>, survivors: &[&CopyView<'_>]) -> Recovery {
    let is_shared = view.desired.spec.placement.capacity == Capacity::Shared;
    let mut needed = BTreeMap::<&str, u64>::new();
    for copy in view.copies.iter().filter(|copy| copy.weight > 0) {
        for (id, size) in copy.observed.report.iter().flat_map(|report| &report.deployments) {
            let so_far = needed.entry(id).or_default();
            // A whole copy of a fixed size is meant to be enough by itself.
            *so_far = if size.is_autoscaled || is_shared {
                *so_far + u64::from(size.target)
            } else {
                (*so_far).max(size.target.into())
            };
        }
    }
    let reports = survivors.iter().filter_map(|copy| copy.observed.report.as_ref());
    let mut running = BTreeMap::<&str, u64>::new();
    for (id, size) in reports.flat_map(|report| &report.deployments) {
        *running.entry(id).or_default() += u64::from(size.running);
    }
    let shares = needed
        .iter()
        .filter_map(|(id, needed)| (running.get(id)? * 100).checked_div(*needed));
    let by_capacity = survivors.iter().map(|copy| u64::from(copy.capacity_percent)).sum();
    let immediate_percent = shares.min().unwrap_or(by_capacity).min(100) as u32;
    Recovery {
        immediate_percent,
        seconds: view.startup.replica.filter(|_| immediate_percent < 100),
    }
}

pub(super) fn after(seconds: Option<u32>) -> Recovery {
    Recovery {
        immediate_percent: 0,
        seconds,
    }
}
