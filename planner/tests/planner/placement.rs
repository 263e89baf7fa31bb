//! Placing, changing and deleting a service while nothing is broken.

use rayfleet_planner::{Phase, Presence};
use serde_json::json;

use crate::{hot, warm, world::World};

#[test]
fn copies_follow_the_preference_and_get_traffic_only_when_they_serve() {
    let mut world =
        World::new(json!({"placement": {"prefer": ["c", "a"], "standby": {"count": 1, "capacityPercent": 100}}}));
    world.settle().expect(&["a standby Starting 100/0", "c active Starting 100/0"]);
    assert_eq!(world.outcome().summary.phase, Phase::Updating);
    world.start("a").expect(&["a standby Serving 100/100", "c active Starting 100/0"]);
    assert!(!world.outcome().summary.protected.holds);
    world.start("c").expect(&["a standby Serving 100/0", "c active Serving 100/100"]);
    assert_eq!(world.outcome().summary.phase, Phase::Healthy);
    assert!(world.outcome().summary.protected.holds);
}

#[test]
fn active_copies_share_all_the_traffic() {
    World::running(json!({"placement": {"active": 3}}))
        .expect(&["a active Serving 100/34", "b active Serving 100/33", "c active Serving 100/33"])
        .kill("a")
        .expect(&["a active Lost 100/0", "b active Serving 100/50", "c active Serving 100/50"]);
}

#[test]
fn copies_spread_over_regions_and_then_stay_put() {
    let mut world = World::new(json!({"placement": {"prefer": [], "active": 2}}));
    world.add_member("b", "a");
    world.settle().expect(&["a active Starting 100/0", "c active Starting 100/0"]);
    world.spec.placement.prefer = vec!["b".into()];
    world.settle().expect(&["a active Starting 100/0", "c active Starting 100/0"]);
}

#[test]
fn a_preferred_member_that_is_still_connecting_is_waited_for() {
    let mut world = World::new(json!({}));
    world.set_presence("a", Presence::Awaited);
    world.settle().expect(&[]).silence("a").expect(&["b active Starting 100/0"]);
}

#[test]
fn too_few_members_are_reported() {
    let world = World::running(json!({"placement": {"active": 2, "standby": {"count": 2}}}));
    let summary = &world.outcome().summary;
    assert_eq!((summary.phase, summary.placed.reason), (Phase::Degraded, "NotEnoughMembers"));
}

#[test]
fn a_copy_in_a_deselected_member_goes_only_after_its_successor_serves() {
    let mut world = World::running(json!({}));
    world.spec.placement.member_selector.match_labels.insert("topology.kubernetes.io/region".into(), "c".into());
    world.settle().expect(&["a standby Serving 100/100", "c active Starting 100/0"]);
    world.start("c").expect(&["a removing Serving 100/0", "c active Serving 100/100"]);
}

#[test]
fn a_revision_goes_to_the_standby_first_and_no_further_until_it_has_settled() {
    let mut world = World::running(hot());
    let revisions = |world: &World| world.plan.copies.values().map(|copy| copy.revision).collect::<Vec<_>>();
    world.revision = 2;
    assert_eq!(revisions(world.settle().wait(3600)), [1, 2]);
    assert_eq!(revisions(world.start("b")), [2, 2]);
    assert_eq!(world.outcome().summary.phase, Phase::Updating);
    assert_eq!(world.start("a").outcome().summary.phase, Phase::Healthy);
}

#[test]
fn deletion_waits_for_the_gateways_then_for_requests_then_for_the_member() {
    let mut world = World::running(warm());
    world.deleting = true;
    world.observed.route_acknowledged = false;
    world.seen("a").has_requests = true;
    world.settle().wait(3600).expect(&["a draining Serving 100/0", "b draining Idle 0/0"]);
    assert!(world.plan.copies.values().all(|copy| copy.route().is_none()));

    world.observed.route_acknowledged = true;
    world.settle().wait(299).expect(&["a draining Serving 100/0", "b removing Idle 0/0"]);
    world.wait(1).confirm_removal("b").wait(3600).expect(&["a removing Serving 100/0"]);
    world.confirm_removal("a").expect(&[]);
}
