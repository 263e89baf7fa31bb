//! How a copy's reports and probes are judged, and what follows from the verdict.

use rayfleet_planner::{ApplicationRoute, FaultKind, Observed, Phase, Presence, Probe, Report, Tier};
use serde_json::json;

use crate::{
    hot, warm, with_standby,
    world::{World, probe},
};

#[test]
fn a_lost_member_loses_its_traffic_at_once_and_is_replaced_after_member_after() {
    let mut world = World::running(hot());
    world
        .kill("a")
        .wait(4)
        .expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
    world.wait(1).expect(&[
        "a standby Lost 100/0",
        "b active Serving 100/100",
        "c standby Starting 100/0",
    ]);
    assert_eq!(world.outcome().summary.phase, Phase::Degraded);
    world.start("c").wait(86_400).expect(&[
        "a standby Lost 100/0",
        "b active Serving 100/100",
        "c standby Serving 100/0",
    ]);
    assert_eq!(world.outcome().summary.phase, Phase::Healthy);
    let tiers: Vec<_> = world
        .plan
        .copies
        .values()
        .filter_map(|copy| Some(copy.route()?.1))
        .collect();
    assert_eq!(tiers, [Tier::LastResort, Tier::Primary, Tier::Standby]);
}

#[test]
fn a_silent_member_that_still_answers_keeps_everything() {
    World::running(hot())
        .silence("a")
        .wait(86_400)
        .expect(&["a active ManagementFault 100/100", "b standby Serving 100/0"]);
}

#[test]
fn nothing_new_is_placed_in_a_silent_member() {
    let mut world = World::new(json!({}));
    world.silence("a").expect(&["b active Starting 100/0"]);
}

#[test]
fn failing_probes_alone_move_traffic_but_no_role() {
    let mut world = World::running(hot());
    world
        .fail_probes("a")
        .wait(60)
        .expect(&["a active Failing 100/0", "b standby Serving 100/100"]);
    world
        .revive("a")
        .expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
}

#[test]
fn traffic_stays_on_a_failing_copy_that_is_the_only_one() {
    World::running(json!({}))
        .fail_probes("a")
        .expect(&["a active Failing 100/100"]);
}

#[test]
fn every_prober_that_has_reached_a_copy_must_agree_that_it_fails() {
    let mut world = World::running(hot());
    let (failing, blind, undecided) = (
        probe(true, Some(false), true),
        probe(false, None, false),
        probe(true, None, true),
    );
    world.observed_in("a").probes = vec![failing, probe(false, Some(true), true)];
    world
        .silence("a")
        .expect(&["a active ManagementFault 100/100", "b standby Serving 100/0"]);
    world.observed_in("a").probes = vec![failing, undecided];
    world
        .settle()
        .expect(&["a active Unknown 100/100", "b standby Serving 100/0"]);
    world.observed_in("a").probes = vec![failing, blind];
    world
        .settle()
        .expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
}

#[test]
fn an_address_that_was_never_reached_is_reported_and_never_replaced() {
    let mut world = World::new(json!({}));
    world.settle().observed_in("a").probes = vec![probe(true, Some(false), false)];
    let address = Some("http://a:1".to_owned());
    world.observed_in("a").report = Some(Report {
        serving: true,
        settled: true,
        address,
        ..Report::default()
    });
    world.settle().wait(86_400).expect(&["a active Unreachable 100/0"]);
    assert_eq!(world.outcome().summary.available.name(), "AddressUnreachable");
}

#[test]
fn a_silent_standby_with_nothing_to_probe_is_replaced_after_thirty_seconds() {
    let mut world = World::running(warm());
    world
        .silence("b")
        .wait(29)
        .expect(&["a active Serving 100/100", "b standby Unknown 0/0"]);
    world.wait(1).expect(&[
        "a active Serving 100/100",
        "b standby Unknown 0/0",
        "c standby Starting 0/0",
    ]);
}

#[test]
fn a_warm_standby_grows_at_once_and_shrinks_only_after_its_traffic_has_left() {
    let mut world = World::running(warm());
    world
        .fail_probes("a")
        .expect(&["a active Failing 100/100", "b standby Starting 100/0"]);
    world
        .start("b")
        .expect(&["a active Failing 100/0", "b standby Serving 100/100"]);
    world.observed.route_acknowledged = false;
    world
        .revive("a")
        .expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
    world.observed.route_acknowledged = true;
    world
        .settle()
        .start("b")
        .expect(&["a active Serving 100/100", "b standby Idle 0/0"]);
}

#[test]
fn when_most_members_go_silent_and_no_gateway_confirms_it_only_standbys_grow() {
    let mut world = World::running(warm());
    world.add_member("d", "d");
    world.add_member("e", "e");
    world.observed_in("a").probes = vec![probe(false, Some(false), true)];
    for member in ["a", "d", "e"] {
        world.set_presence(member, Presence::Silent { since: world.now });
    }
    world
        .settle()
        .wait(3600)
        .expect(&["a active Held 100/100", "b standby Starting 100/0"]);
    assert_eq!(world.outcome().summary.placed.name(), "MostMembersSilent");

    world.observed_in("a").probes.push(probe(true, Some(false), true));
    world.settle().expect(&[
        "a standby Lost 100/0",
        "b active Starting 100/0",
        "c standby Starting 0/0",
    ]);
}

#[test]
fn a_restart_that_forgets_every_observation_changes_nothing() {
    let mut world = World::running(with_standby(100, "Automatic"));
    world.kill("a").wait(5).start("c").wait(10);
    let before = world.plan.clone();
    world.observed = Observed::default();
    for member in ["a", "b", "c"] {
        world.set_presence(member, Presence::Awaited);
    }
    assert_eq!(world.settle().plan, before);
}

#[test]
fn a_copy_that_returns_after_it_was_replaced_is_removed() {
    let mut world = World::running(hot());
    world.kill("a").wait(5).start("c").revive("a");
    world.expect(&[
        "a removing Serving 100/0",
        "b active Serving 100/100",
        "c standby Serving 100/0",
    ]);
    world
        .confirm_removal("a")
        .expect(&["b active Serving 100/100", "c standby Serving 100/0"]);
}

#[test]
fn a_move_that_has_not_finished_is_cancelled_when_the_member_returns() {
    let mut world = World::running(json!({}));
    world
        .kill("a")
        .wait(5)
        .expect(&["a standby Lost 100/0", "b active Starting 100/0"]);
    world
        .revive("a")
        .expect(&["a active Serving 100/100", "b removing Starting 100/0"]);
}

#[test]
fn with_nowhere_to_go_a_lost_copy_keeps_its_role() {
    let mut world = World::running(
        json!({"placement": {"memberSelector": {"matchLabels": {"topology.kubernetes.io/region": "a"}}}}),
    );
    world
        .kill("a")
        .wait(3600)
        .expect(&["a active Lost 100/0"])
        .revive("a")
        .expect(&["a active Serving 100/100"]);
}

#[test]
fn a_draining_copy_is_taken_back_if_it_is_needed_after_all() {
    let mut world = World::running(json!({"failover": {"failback": "Never"}}));
    world.kill("a").wait(5).start("b").observed_in("a").has_requests = true;
    world
        .revive("a")
        .expect(&["a draining Serving 100/0", "b active Serving 100/100"]);
    world
        .kill("b")
        .expect(&["a active Serving 100/100", "b standby Lost 100/0"]);
}

#[test]
fn a_preferred_copy_is_kept_and_fails_back_after_a_wait_that_grows_with_each_flap() {
    let mut world = World::running(with_standby(100, "Automatic"));
    let waiting = [
        "a standby Serving 100/0",
        "b active Serving 100/100",
        "c standby Serving 100/0",
    ];
    world
        .kill("a")
        .wait(5)
        .start("c")
        .revive("a")
        .wait(299)
        .expect(&waiting);
    world.kill("a").revive("a").wait(599).expect(&waiting);
    world.kill("a").revive("a").wait(1199).expect(&waiting);
    world.wait(1).expect(&[
        "a active Serving 100/100",
        "b standby Serving 100/0",
        "c removing Serving 100/0",
    ]);
}

#[test]
fn a_copy_that_fails_again_gets_its_traffic_back_later() {
    let mut world = World::running(hot());
    world.fail_probes("a").revive("a").fail_probes("a").revive("a");
    world
        .wait(9)
        .expect(&["a active Serving 100/0", "b standby Serving 100/100"]);
    world
        .wait(1)
        .expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
}

#[test]
fn an_edit_waits_for_a_member_that_is_out_of_contact_and_serving() {
    let mut world = World::running(json!({}));
    world.silence("a").add_revision().settle().wait(60);
    world
        .expect(&["a active ManagementFault 100/100"])
        .expect_revisions(&[1]);
    world
        .revive("a")
        .expect(&["a active Serving 100/100"])
        .expect_revisions(&[2]);
}

#[test]
fn a_failing_copy_stays_until_its_replacement_serves_however_long_that_takes() {
    let mut world = World::running(json!({}));
    world.fail_probes("a").wait(119).expect(&["a active Failing 100/100"]);
    world
        .wait(1)
        .wait(3600)
        .expect(&["a standby Failing 100/100", "b active Starting 100/0"]);
    world
        .start("b")
        .expect(&["a removing Failing 100/0", "b active Serving 100/100"]);
}

#[test]
fn a_replacement_that_fails_too_is_the_last() {
    let mut world = World::running(json!({}));
    world
        .fail_probes("a")
        .wait(120)
        .report_fault("b", FaultKind::Rejected)
        .wait(86_400);
    world.expect(&["a standby Failing 100/100", "b active Failing 100/0"]);
    world.expect_condition("Placed", "false ReplacementFailed");
    world
        .revive("a")
        .expect(&["a active Serving 100/100", "b removing Failing 100/0"]);
}

#[test]
fn a_returning_copy_shows_as_an_overlap_until_its_requests_have_ended() {
    let mut world = World::running(hot());
    world.kill("a").wait(5).start("c").observed_in("a").has_requests = true;
    world
        .revive("a")
        .expect_condition("Progressing", "true Draining: the copy in a has left the route table");
}

#[test]
fn a_loss_that_no_gateway_confirms_waits_to_see_whether_others_go_silent_too() {
    let mut world = World::running(hot());
    world.observed_in("a").probes = vec![probe(false, Some(false), true)];
    world
        .silence("a")
        .wait(3)
        .expect(&["a active Unknown 100/100", "b standby Serving 100/0"]);
    world
        .wait(1)
        .expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
}

#[test]
fn members_that_died_long_ago_do_not_hold_up_a_replacement() {
    let mut world = World::running(warm());
    world.add_member("d", "d");
    world.add_member("e", "e");
    world.silence("d").silence("e").wait(3600).silence("b").wait(30);
    world.expect(&[
        "a active Serving 100/100",
        "b standby Unknown 0/0",
        "c standby Starting 0/0",
    ]);
}

#[test]
fn one_failing_copy_scales_up_one_standby() {
    let mut world = World::running(json!({"placement": {"standby": {"count": 2}}}));
    world.fail_probes("a").expect(&[
        "a active Failing 100/100",
        "b standby Starting 100/0",
        "c standby Idle 0/0",
    ]);
}

#[test]
fn a_standby_shrinks_only_after_its_requests_have_ended_or_had_their_time() {
    let mut world = World::running(warm());
    world.fail_probes("a").start("b").observed_in("b").has_requests = true;
    world
        .revive("a")
        .wait(299)
        .expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
    assert_eq!(world.wait(1).plan.copies["b"].capacity_percent, 0);
}

#[test]
fn a_deselected_copy_serves_until_a_promoted_standby_does_and_is_recalled_if_that_dies() {
    let mut world = World::running(warm());
    world.spec.placement.standby.count = 0;
    world
        .spec
        .placement
        .member_selector
        .match_labels
        .insert("topology.kubernetes.io/region".into(), "b".into());
    world.observed_in("a").has_requests = true;
    world
        .settle()
        .expect(&["a standby Serving 100/100", "b active Starting 100/0"]);
    world
        .start("b")
        .expect(&["a draining Serving 100/0", "b active Serving 100/100"]);
    world
        .kill("b")
        .expect(&["a standby Serving 100/100", "b active Lost 100/0"]);
}

#[test]
fn a_standby_that_a_gateway_has_woken_is_scaled_down_only_after_its_requests() {
    let mut world = World::running(warm());
    let report = world.observed_in("b").report.as_mut().expect("it has started");
    report.wake_address = Some("https://b:2".into());
    assert_eq!(
        world.settle().plan.copies["b"].warm_standby(),
        Some(("http://b:1", "https://b:2"))
    );

    let seen = world.observed_in("b");
    let report = seen.report.as_mut().expect("it has started");
    (report.wakes, report.capacity_percent, report.serving, seen.has_requests) = (1, 100, true, true);
    assert_eq!(world.settle().wait(60).plan.copies["b"].capacity_percent, 100);
    world.observed_in("b").has_requests = false;
    assert_eq!(world.settle().plan.copies["b"].capacity_percent, 0);
}

#[test]
fn other_load_balancers_get_min_drain_to_notice() {
    let mut world = World::running(json!({"traffic": {"minDrain": "20s"}}));
    world.deleting = true;
    world
        .settle()
        .wait(19)
        .expect(&["a draining Serving 100/0"])
        .wait(1)
        .expect(&["a removing Serving 100/0"]);
}

#[test]
fn one_gateways_word_that_a_copy_fails_its_requests_moves_its_traffic_and_gets_it_replaced() {
    let mut world = World::running(hot());
    let answering = probe(true, Some(true), true);
    let failing = Probe {
        fails_requests: true,
        ..answering
    };
    world.observed_in("a").probes = vec![answering, failing];
    world
        .settle()
        .expect(&["a active Failing 100/0", "b standby Serving 100/100"]);
    world.wait(120);
    assert!(world.plan.copies["a"].eviction().is_some() && world.plan.copies.contains_key("c"));
}

#[test]
fn a_copy_that_fails_its_requests_and_has_nowhere_to_go_gets_one_fresh_raycluster() {
    let mut spec = hot();
    spec["placement"]["standby"]["count"] = 2.into();
    let mut world = World::running(spec);
    world.observed_in("a").probes = vec![Probe {
        fails_requests: true,
        ..probe(true, Some(true), true)
    }];
    for (seconds, rebuild) in [(119, 0), (1, 1), (3600, 1)] {
        assert_eq!(world.settle().wait(seconds).plan.copies["a"].rebuild, rebuild);
    }
}

#[test]
fn a_copy_whose_pods_are_being_evicted_lends_its_traffic_to_the_standby() {
    let mut world = World::running(hot());
    for (is_disrupted, copies) in [
        (true, ["a active Serving 100/0", "b standby Serving 100/100"]),
        (false, ["a active Serving 100/100", "b standby Serving 100/0"]),
    ] {
        world.observed_in("a").report.as_mut().unwrap().is_disrupted = is_disrupted;
        world.settle().expect(&copies);
    }
}

#[test]
fn a_warm_stand_in_that_cannot_start_is_not_taken_for_an_idle_one_again() {
    let mut world = World::running(warm());
    world.observed_in("a").report.as_mut().unwrap().is_disrupted = true;
    world.settle().report_fault("b", FaultKind::Unhealthy).wait(20);
    world.expect(&["a active Serving 100/100", "b standby Failing 100/0"]);
}

#[test]
fn a_copy_is_routed_as_soon_as_one_of_its_applications_serves() {
    let mut world = World::new(json!({}));
    let application = |name: &str, serving| ApplicationRoute {
        name: name.to_owned(),
        route_prefix: format!("/{name}"),
        serving,
    };
    for (is_quick_up, route) in [(false, None), (true, Some(("http://a:8000", Tier::LastResort)))] {
        let revision = world.settle().plan.copies["a"].revision;
        world.observed_in("a").report = Some(Report {
            revision,
            capacity_percent: 100,
            address: Some("http://a:8000".to_owned()),
            applications: vec![application("quick", is_quick_up), application("slow", false)],
            ..Report::default()
        });
        assert_eq!(world.settle().plan.copies["a"].route(), route);
    }
}
