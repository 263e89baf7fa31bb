//! Puts the difference between two plans into words, with the evidence for it.

use std::time::Duration;

use rayfleet_planner::{Fleet, Observed, Outcome, Plan, PlannedCopy, Presence, Time};
use rayfleet_resources::{fleet::Period, names::ObjectKey};

use crate::store::records::EventRecord;

pub fn between(
    key: &ObjectKey,
    before: &Plan,
    outcome: &Outcome,
    observed: &Observed,
    fleet: &Fleet,
    now: Time,
) -> Vec<EventRecord> {
    let (plan, mut events) = (&outcome.plan, Vec::new());
    let mut add = |member: &str, reason: &str, message: String, evidence: String| {
        let (member, reason) = (member.to_owned(), reason.to_owned());
        events.push(EventRecord {
            time: now,
            service: Some(key.clone()),
            member,
            reason,
            message,
            evidence,
            actor: String::new(),
        });
    };
    for (revision, failure) in
        plan.revisions.failures.iter().filter(|(it, new)| before.revisions.failures.get(it) != Some(new))
    {
        add("", "RevisionFailed", format!("revision {revision} has failed"), failure.cause.clone());
    }
    if let Some(good) = plan.revisions.good.filter(|good| before.revisions.good != Some(*good)) {
        add("", "RevisionGood", format!("revision {good} is now the last good one"), String::new());
    }
    for ((member, copy), verdict) in plan.copies.iter().zip(outcome.verdicts.values()) {
        let changes = differences(before.copies.get(member), copy);
        if let Some((reason, _)) = changes.first() {
            let message = changes.iter().map(|(_, change)| change.as_str()).collect::<Vec<_>>().join(", ");
            add(member, reason, message, format!("{verdict:?}: {}", evidence(member, observed, fleet, now)));
        }
    }
    for member in before.copies.keys().filter(|member| !plan.copies.contains_key(*member)) {
        add(member, "CopyGone", "no longer a copy of the service".to_owned(), String::new());
    }
    events
}

/// Each with a reason, the weightiest first.
fn differences(before: Option<&PlannedCopy>, copy: &PlannedCopy) -> Vec<(String, String)> {
    let (role, why) = (copy.role.as_str(), format!("{:?}", copy.reason));
    let Some(before) = before else {
        return vec![(why, format!("placed as {role}, with revision {} at {}%", copy.revision, copy.capacity_percent))];
    };
    let change = |reason: &str, what: &str, unit: &str, field: fn(&PlannedCopy) -> u32| {
        let (old, new) = (field(before), field(copy));
        (old != new).then(|| (reason.to_owned(), format!("{what} {old}{unit} -> {new}{unit}")))
    };
    let step = |is_taken: bool, reason: &str, what: &str| is_taken.then(|| (reason.to_owned(), what.to_owned()));
    let eviction = copy.evicted.filter(|_| before.evicted.is_none());
    [
        eviction.map(|reason| (format!("{reason:?}"), "to be replaced".to_owned())),
        step(before.role != copy.role, &why, &format!("{} -> {role}", before.role.as_str())),
        step(copy.given_up && !before.given_up, "GivenUp", "no longer counted"),
        step(copy.evicted.is_none() && before.evicted.is_some(), "MoveCancelled", "kept after all"),
        step(copy.removing && !before.removing, "Drained", "to be removed"),
        change("RevisionChanged", "revision", "", |copy| copy.revision),
        step(copy.rebuild != before.rebuild, "RevisionChanged", "in another RayCluster"),
        change("TrafficMoved", "traffic", "%", |copy| copy.weight),
        change("CapacityChanged", "capacity", "%", |copy| copy.capacity_percent),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub fn evidence(member: &str, observed: &Observed, fleet: &Fleet, now: Time) -> String {
    let seen = observed.copies.get(member).cloned().unwrap_or_default();
    let agent = match (fleet.members.get(member).map(|member| member.presence), seen.report) {
        (None, _) => "its member has been removed".to_owned(),
        (Some(Presence::Silent { since }), _) => {
            let tenths = now.0.saturating_sub(since.0) / 100;
            format!("its agent has been silent for {}", Period::from(Duration::from_millis(tenths * 100)))
        }
        (Some(Presence::Awaited), _) | (_, None) => "its agent has not reported it".to_owned(),
        (_, Some(report)) => {
            let fault = report.fault.map(|(_, words)| format!(" ({words})")).unwrap_or_default();
            format!(
                "its agent reports {} replicas serving{fault}",
                if report.serving { report.ready_replicas } else { 0 }
            )
        }
    };
    let answering = seen.probes.iter().filter(|probe| probe.answers == Some(true)).count();
    match seen.probes.len() {
        0 => agent,
        all => format!("{answering} of {all} probers get an answer, and {agent}"),
    }
}
