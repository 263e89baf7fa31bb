//! The events that describe a change of plan.

use rayfleet_planner::{FaultKind, Plan, events};
use serde_json::json;

use crate::{hot, world::World};

/// Each as `MEMBER REASON: MESSAGE (EVIDENCE)`.
fn events_since(before: &Plan, world: &World) -> Vec<String> {
    let events = events(before, world.outcome(), &world.observed, &world.fleet, world.now);
    let lines = events.iter().map(|event| {
        format!(
            "{} {}: {event} ({})",
            event.member.as_deref().unwrap_or("-"),
            event.name(),
            event.evidence
        )
    });
    lines.collect()
}

#[test]
fn a_failover_gives_each_copy_one_event_with_its_most_important_reason_and_its_evidence() {
    let mut world = World::running(hot());
    let before = world.plan.clone();
    assert!(events_since(&before, &world).is_empty());
    world.kill("a").wait(5);
    let expected = [
        "a MemberLost: active -> standby, no longer counted, traffic 100% -> 0% \
        (Lost: 0 of 1 probers get an answer, and its agent has been silent for 5s)",
        "b Promoted: standby -> active, traffic 0% -> 100% \
        (Serving: 1 of 1 probers get an answer, and its agent reports 1 replicas serving)",
        "c Replacement: placed as standby, with revision 1 at 100% (Starting: its agent has not reported it)",
    ];
    assert_eq!(events_since(&before, &world), expected);
}

#[test]
fn a_rollback_names_the_failed_revision_and_its_cause() {
    let mut world = World::running(json!({}));
    let before = world.add_restarting_revision().settle().plan.clone();
    world.report_fault("a", FaultKind::Rejected);
    let expected = [
        "- RevisionFailed: revision 2 has failed (in a: no weights)",
        "a RevisionChanged: revision 2 -> 1, in another RayCluster \
        (Serving: 1 of 1 probers get an answer, and its agent reports 1 replicas serving (no weights))",
    ];
    assert_eq!(events_since(&before, &world), expected);
}
