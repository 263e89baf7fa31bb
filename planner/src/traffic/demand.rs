//! Keeps the copies that may have to take the load at the size to which Ray has autoscaled those that have it.

use std::time::Duration;

use rayfleet_resources::{fleet::Capacity, ray::sizing::MinReplicas};

use crate::{
    CopySize, Demand, Verdict,
    decision::{CopyChange, Decision, Decisions},
    plan::SizeMode,
    view::{CopyView, View},
};

/// Demand rises at once, and falls only when it has been lower for this long.
const FALL_AFTER: Duration = Duration::from_secs(120);
/// Twice Ray's default `look_back_period_s`.
const HOLD: Duration = Duration::from_secs(60);

/// `None` unless every copy that has traffic has said how large it is.
fn live_size(view: &View<'_>) -> Option<MinReplicas> {
    let loaded: Vec<_> = view.copies.iter().filter(|copy| copy.weight > 0).collect();
    let mut replicas = MinReplicas::new();
    // A report has only the old RayCluster's part of an incremental update.
    if loaded.iter().any(|copy| copy.incremental.is_some()) {
        return None;
    }
    for copy in &loaded {
        let report = copy.live_report().filter(|report| !report.deployments.is_empty())?;
        for (id, size) in report.deployments.iter().filter(|(_, size)| size.is_autoscaled) {
            let so_far = replicas.entry(id.clone()).or_default();
            *so_far = match view.desired.spec.placement.capacity {
                Capacity::Full => size.target.max(*so_far),
                Capacity::Shared => size.target.saturating_add(*so_far),
            };
        }
    }
    (!loaded.is_empty()).then_some(replicas)
}

pub fn measure<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some(live) = live_size(view) else {
        return decisions;
    };
    let before = |id: &String| view.demand.replicas.get(id).copied().unwrap_or(0);
    let highest: MinReplicas = live
        .iter()
        .map(|(id, size)| (id.clone(), before(id).max(*size)))
        .collect();
    let since = view.demand.lower_since.unwrap_or(view.now);
    let demand = if highest == live || decisions.wait_until(since + FALL_AFTER, view.now) {
        Demand {
            replicas: live,
            lower_since: None,
        }
    } else {
        Demand {
            replicas: highest,
            lower_since: Some(since),
        }
    };
    if demand != view.demand {
        decisions.push(Decision::SetDemand(demand));
    }
    decisions
}

pub fn follow<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    // Each change is a new Serve config, which would restart the clocks by which a failing copy is healed.
    let can_be_resized =
        |copy: &&CopyView<'_>| copy.is_live() && !copy.is_draining() && copy.verdict != Verdict::Failing;
    for copy in view.copies.iter().filter(can_be_resized) {
        let size = size_of(view, copy, &mut decisions);
        if size != copy.size {
            decisions.change(copy, CopyChange::Resize(size));
        }
    }
    decisions
}

fn size_of(view: &View<'_>, copy: &CopyView<'_>, decisions: &mut Decisions<'_>) -> CopySize {
    let has_load = copy.weight > 0 || copy.overflow.is_some_and(|overflow| overflow.ready_at.is_some());
    let is_raised = copy
        .before
        .is_some_and(|before| before.capacity_percent < copy.capacity_percent);
    let mode = match copy.size.mode {
        _ if view.demand.replicas.is_empty() => SizeMode::Autoscaled,
        // An unproven copy may be starting a new RayCluster, which gets all its requests at once.
        _ if !has_load || !copy.is_proven() || is_raised => SizeMode::Following,
        SizeMode::Following => SizeMode::Holding { until: view.now + HOLD },
        mode => mode,
    };
    let percent = match mode {
        SizeMode::Following => 100,
        SizeMode::Holding { until } if !decisions.wait_until(until, view.now) => {
            return CopySize {
                mode,
                ..copy.size.clone()
            };
        }
        _ if copy.overflow.is_some() => view.desired.spec.placement.standby.capacity_percent,
        _ => 0,
    };
    let mut min_replicas = MinReplicas::new();
    for (id, replicas) in &view.demand.replicas {
        let least = replicas.saturating_mul(percent).div_ceil(100);
        if mode == SizeMode::Following || least > 0 || copy.size.min_replicas.contains_key(id) {
            min_replicas.insert(id.clone(), least);
        }
    }
    if view.is_on_trial(copy) && !copy.is_proven() {
        hold_one_replica(copy, &mut min_replicas);
    }
    let mode = if mode == SizeMode::Following {
        mode
    } else {
        SizeMode::Autoscaled
    };
    CopySize { mode, min_replicas }
}

/// A revision that scales to zero must still show that its replicas start.
fn hold_one_replica(copy: &CopyView<'_>, min_replicas: &mut MinReplicas) {
    let deployments = copy.report().into_iter().flat_map(|report| &report.deployments);
    let at_zero = deployments.filter(|(_, size)| size.is_autoscaled && size.target == 0);
    for id in at_zero.map(|(id, _)| id).chain(copy.size.min_replicas.keys()) {
        min_replicas.entry(id.clone()).or_default();
    }
    min_replicas.values_mut().for_each(|least| *least = (*least).max(1));
}
