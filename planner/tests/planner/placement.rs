//! Placing, changing and deleting a service while nothing is broken.

use rayfleet_planner::{Phase, Presence, explain};
use rayfleet_resources::{names::ObjectKey, ray::Requirements};
use serde_json::json;

use crate::{warm, world::World};

#[test]
fn copies_follow_the_preference_and_get_traffic_only_when_they_serve() {
    let mut world =
        World::new(json!({"placement": {"prefer": ["c", "a"], "standby": {"count": 1, "capacityPercent": 100}}}));
    world
        .settle()
        .expect(&["a standby Starting 100/0", "c active Starting 100/0"]);
    assert_eq!(world.outcome().summary.phase, Phase::Updating);
    world
        .start("a")
        .expect(&["a standby Serving 100/100", "c active Starting 100/0"]);
    assert!(!world.outcome().summary.protected.is_true());
    world
        .start("c")
        .expect(&["a standby Serving 100/0", "c active Serving 100/100"]);
    assert_eq!(world.outcome().summary.phase, Phase::Healthy);
    assert!(world.outcome().summary.protected.is_true());
}

#[test]
fn active_copies_share_all_the_traffic() {
    World::running(json!({"placement": {"active": 3}}))
        .expect(&[
            "a active Serving 100/34",
            "b active Serving 100/33",
            "c active Serving 100/33",
        ])
        .kill("a")
        .expect(&[
            "a active Lost 100/0",
            "b active Serving 100/50",
            "c active Serving 100/50",
        ]);
}

#[test]
fn copies_spread_over_regions_and_then_stay_put() {
    let mut world = World::new(json!({"placement": {"prefer": [], "active": 2}}));
    world.add_member("b", "a");
    world
        .settle()
        .expect(&["a active Starting 100/0", "c active Starting 100/0"]);
    world.spec.placement.prefer = vec!["b".into()];
    world
        .settle()
        .expect(&["a active Starting 100/0", "c active Starting 100/0"]);
}

#[test]
fn a_preferred_member_that_is_still_connecting_is_waited_for() {
    let mut world = World::new(json!({}));
    world.set_presence("a", Presence::Awaited);
    world
        .settle()
        .expect(&[])
        .silence("a")
        .expect(&["b active Starting 100/0"]);
}

#[test]
fn too_few_members_are_reported() {
    let world = World::running(json!({"placement": {"active": 2, "standby": {"count": 2}}}));
    let summary = &world.outcome().summary;
    assert_eq!(
        (summary.phase, summary.placed.name()),
        (Phase::Degraded, "NotEnoughMembers")
    );
}

#[test]
fn a_copy_in_a_deselected_member_goes_only_after_its_successor_serves() {
    let mut world = World::running(json!({}));
    world
        .spec
        .placement
        .member_selector
        .match_labels
        .insert("topology.kubernetes.io/region".into(), "c".into());
    world
        .settle()
        .expect(&["a standby Serving 100/100", "c active Starting 100/0"]);
    world
        .start("c")
        .expect(&["a removing Serving 100/0", "c active Serving 100/100"]);
}

#[test]
fn survivors_of_shared_capacity_grow_the_moment_that_a_member_is_lost() {
    let mut world = World::running(json!({"placement": {"active": 3, "capacity": "Shared"}}));
    world.start_all().expect(&[
        "a active Serving 34/34",
        "b active Serving 34/33",
        "c active Serving 34/33",
    ]);
    world
        .kill("a")
        .expect(&["a active Lost 50/0", "b active Serving 50/50", "c active Serving 50/50"]);
    world.start_all().revive("a");
    world.expect(&[
        "a active Serving 34/34",
        "b active Serving 34/33",
        "c active Serving 34/33",
    ]);
}

#[test]
fn weights_follow_ready_replicas_but_not_their_noise_and_explicit_ones_win() {
    let mut world = World::running(json!({"placement": {"active": 2}}));
    let mut weights_with = |replicas: [u32; 2]| {
        for (member, replicas) in ["a", "b"].into_iter().zip(replicas) {
            world
                .observed_in(member)
                .report
                .as_mut()
                .expect("it has started")
                .ready_replicas = replicas;
        }
        world
            .settle()
            .plan
            .copies
            .values()
            .map(|copy| copy.weight)
            .collect::<Vec<_>>()
    };
    assert_eq!(weights_with([30, 10]), [75, 25]);
    assert_eq!(weights_with([28, 11]), [75, 25]);
    world.spec.placement.weights = [("a".into(), 1), ("b".into(), 9)].into();
    world
        .settle()
        .expect(&["a active Serving 100/10", "b active Serving 100/90"]);
}

#[test]
fn an_agent_that_has_not_counted_its_replicas_yet_moves_no_traffic() {
    let mut world = World::running(json!({"placement": {"active": 2}}));
    let report = world.observed_in("a").report.as_mut().expect("it has started");
    report.ready_replicas = 0;
    report.replicas_unknown = true;
    world
        .observed_in("b")
        .report
        .as_mut()
        .expect("it has started")
        .ready_replicas = 10;
    world
        .settle()
        .expect(&["a active Serving 100/50", "b active Serving 100/50"]);
}

#[test]
fn deletion_waits_for_the_gateways_then_for_requests_then_for_the_member() {
    let mut world = World::running(warm());
    world.deleting = true;
    world.observed.route_acknowledged = false;
    world.observed_in("a").has_requests = true;
    world
        .settle()
        .wait(3600)
        .expect(&["a draining Serving 100/0", "b draining Idle 0/0"]);
    assert!(world.plan.copies.values().all(|copy| copy.route().is_none()));

    world.observed.route_acknowledged = true;
    world
        .settle()
        .wait(299)
        .expect(&["a draining Serving 100/0", "b removing Idle 0/0"]);
    world
        .wait(1)
        .confirm_removal("b")
        .wait(3600)
        .expect(&["a removing Serving 100/0"]);
    world.confirm_removal("a").expect(&[]);
}

#[test]
fn members_are_ranked_by_preference_then_spread_then_load_then_name() {
    let mut world = World::running(json!({"placement": {"prefer": ["a", "g"]}}));
    for (member, region) in [("b", "a"), ("d", "a"), ("e", "e"), ("f", "f"), ("g", "a")] {
        world.add_member(member, region);
    }
    let other = ObjectKey::new("ml", "other");
    for busy in ["b", "c", "g"] {
        world
            .fleet
            .reserve_for_pinned(&busy.into(), &other, Some(Requirements::default()));
    }
    let candidates = explain(world.desired(), &world.plan, &world.fleet, &world.observed, world.now);
    let ranking: Vec<_> = candidates.iter().map(|candidate| candidate.member.as_str()).collect();
    assert_eq!(ranking, ["g", "e", "f", "c", "d", "b"]);
}
