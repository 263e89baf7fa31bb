//! What a revision must show before it is good, and where traffic goes when it fails.

use rayfleet_planner::{DeploymentSize, FaultKind, ResponseCounts, Tier};
use rayfleet_resources::names::RevisionNumber;
use serde_json::{Value, json};

use crate::{hot, world::World};

pub fn answers(total: u64, errors: u64) -> ResponseCounts {
    ResponseCounts {
        total,
        errors,
        ..ResponseCounts::NONE
    }
}

fn timed(total: u64, typical_millis: f64) -> ResponseCounts {
    ResponseCounts {
        timed: total,
        typical_millis,
        ..answers(total, 0)
    }
}

/// A service under load, whose second revision has just started in `b`. The first answers in 100 ms.
fn baking(mut spec: Value, bake: &str) -> World {
    spec["rollout"]["bake"] = bake.into();
    let mut world = World::running(spec);
    world.observed.baseline = timed(1000, 100.0);
    world.observed.last_request = Some(world.now);
    world.add_revision().settle().start("b");
    world
}

impl World {
    pub fn answer(&mut self, member: &str, counts: ResponseCounts) -> &mut Self {
        self.observed_in(member).responses = counts;
        self.settle()
    }

    pub fn wait_under_load(&mut self, seconds: u64) -> &mut Self {
        for _ in 0..seconds {
            self.observed.last_request = Some(self.now);
            self.wait(1);
        }
        self
    }

    #[track_caller]
    pub fn expect_traffic(&mut self, expected: &[u32]) -> &mut Self {
        let shares = self.plan.copies.values().map(|copy| self.plan.traffic_percent(copy));
        assert_eq!(shares.collect::<Vec<_>>(), expected);
        self
    }

    #[track_caller]
    fn expect_failure(&mut self, cause: &str) -> &mut Self {
        let failure = self.plan.revisions.failures.get(&RevisionNumber(2));
        assert!(failure.is_some_and(|it| it.cause.contains(cause)), "{failure:?}");
        self
    }
}

#[test]
fn under_load_a_revision_gets_a_tenth_and_goes_on_only_once_it_has_answered_at_any_bake() {
    let mut world = baking(hot(), "0s");
    world.wait_under_load(60).answer("b", answers(19, 0));
    world.expect_traffic(&[90, 10]).expect_revisions(&[1, 2]);
    world.answer("b", answers(20, 0)).expect_traffic(&[100, 0]).start("a");
    let proof = "false UpToDate: every copy runs revision 2, which passed by answering 20 requests";
    world.expect_condition("Progressing", proof);
}

#[test]
fn little_traffic_delays_a_rollout_by_two_minutes_and_its_few_errors_count() {
    let mut world = baking(hot(), "0s");
    world.answer("b", answers(4, 1)).wait_under_load(119);
    world
        .expect_revisions(&[1, 2])
        .wait_under_load(1)
        .expect_revisions(&[2, 2]);
    for counts in [answers(1, 1), answers(9, 3)] {
        let mut world = baking(hot(), "0s");
        world.answer("b", counts).wait_under_load(120).expect_failure("errors");
    }
}

#[test]
fn without_traffic_a_revision_passes_and_the_status_says_on_what() {
    for (health, proof) in [
        (json!({}), "because its replicas ran"),
        (json!({"probe": {}}), "by answering health.probe"),
    ] {
        let mut world = World::running(json!({"health": health}));
        world.add_revision().settle().start("a").wait(30);
        let expected = format!("false UpToDate: every copy runs revision 2, which passed {proof}");
        world.expect_condition("Progressing", &expected);
    }
}

#[test]
fn a_gateway_that_is_out_of_touch_does_not_make_a_service_seem_idle() {
    let mut world = World::running(hot());
    world.observed.route_acknowledged = false;
    world
        .add_revision()
        .settle()
        .start("b")
        .wait(119)
        .expect_revisions(&[1, 2]);
}

#[test]
fn a_revision_at_zero_is_made_to_start_a_replica() {
    let mut world = World::running(json!({}));
    world.spec.rollout.bake = serde_json::from_value(json!("5s")).unwrap();
    let set_replicas = |world: &mut World, replicas| {
        let size = DeploymentSize {
            target: replicas,
            running: replicas,
            is_autoscaled: true,
            limit: 4,
            startup_seconds: 0,
        };
        let report = world.observed_in("a").report.as_mut().unwrap();
        (report.ready_replicas, report.deployments) = (replicas, vec![("chat#Model".into(), size)]);
        world.settle();
    };
    set_replicas(world.add_revision().settle().start("a"), 0);
    world.wait(100).expect_condition("Progressing", "true Baking");
    assert_eq!(world.plan.copies["a"].size.min_replicas["chat#Model"], 1);
    set_replicas(&mut world, 1);
    world.wait(60).expect_condition("Progressing", "false UpToDate");
    assert_eq!(world.plan.copies["a"].size.min_replicas["chat#Model"], 0);
}

#[test]
fn errors_roll_back_only_when_they_are_clearly_more_than_before() {
    let mut world = World::running(json!({"rollout": {"strategy": "Relocate"}}));
    world.observed.baseline = answers(1000, 100);
    // As a restart would.
    world.add_revision().settle().observed.baseline = ResponseCounts::NONE;
    world.start("b").answer("b", answers(100, 20)).expect_traffic(&[90, 10]);
    world.answer("b", answers(100, 30));
    world.expect(&["a active Serving 100/100", "b removing Serving 100/0"]);
    world.expect_failure("in b, 30 of 100 answers were errors");
}

#[test]
fn neither_a_tiny_nor_a_bad_baseline_excuses_a_revision_that_only_errs() {
    for (baseline, counts) in [(answers(2, 1), answers(50, 20)), (answers(100, 60), answers(50, 50))] {
        let mut world = World::running(hot());
        world.observed.baseline = baseline;
        world
            .add_revision()
            .settle()
            .start("b")
            .answer("b", counts)
            .expect_failure("errors");
    }
}

#[test]
fn new_404s_count_and_those_that_were_always_there_do_not() {
    let with_404s = |not_found| ResponseCounts {
        not_found,
        ..answers(100, 0)
    };
    baking(hot(), "30s").answer("b", with_404s(30)).expect_failure("404s");
    let mut world = baking(hot(), "30s");
    world.observed.baseline = with_404s(25);
    world
        .answer("b", with_404s(30))
        .wait_under_load(30)
        .expect_revisions(&[2, 2]);
}

#[test]
fn a_collapse_in_speed_counts_at_the_end_of_the_bake_and_a_slower_revision_passes() {
    let mut world = baking(hot(), "30s");
    world
        .answer("b", timed(50, 1200.0))
        .wait_under_load(29)
        .expect_revisions(&[1, 2]);
    world.wait_under_load(1).expect_failure("1200 ms, against 100 ms");
    let mut world = baking(hot(), "30s");
    world
        .answer("b", timed(50, 900.0))
        .wait_under_load(30)
        .expect_revisions(&[2, 2]);
}

#[test]
fn a_failed_canary_loses_its_share_at_once_and_is_no_standby_until_it_runs_the_good_revision() {
    let mut world = baking(hot(), "30s");
    world
        .answer("b", answers(10, 10))
        .expect_traffic(&[100, 0])
        .expect_revisions(&[1, 1]);
    let tier = |world: &World| world.plan.copies["b"].route().map(|(_, tier)| tier);
    assert_eq!(tier(&world), Some(Tier::LastResort));
    world.expect_condition("Protected", "false NoSecondCopyReady");
    assert_eq!(tier(world.start("b")), Some(Tier::Standby));
}

#[test]
fn traffic_leaves_a_failed_revision_at_once_even_for_a_copy_that_must_still_grow() {
    let mut world = World::running(json!({"placement": {"standby": {"count": 1, "capacityPercent": 30}}}));
    world.silence("b").add_revision().settle().start("a").revive("b");
    world.expect_revisions(&[2, 1]).answer("a", answers(10, 10));
    world.expect_traffic(&[0, 100]).expect_revisions(&[1, 1]);
}

#[test]
fn the_last_ray_cluster_of_the_good_revision_is_kept_and_every_copy_goes_back_at_once() {
    let kept = |world: &World| -> Vec<_> {
        let kept = world.plan.copies.values().map(|copy| world.plan.kept_revision(copy));
        kept.map(|revision| revision.unwrap_or_default().0).collect()
    };
    let mut world = baking(hot(), "30s");
    assert_eq!(kept(&world), [0, 0]);
    world.answer("b", answers(20, 0)).wait_under_load(30).start("a");
    assert_eq!(kept(&world), [1, 1]);
    world.answer("a", answers(10, 10)).expect_revisions(&[1, 1]);
    assert_eq!(kept(&world), [0, 0]);
    world.start("b").expect_traffic(&[0, 100]);
}

#[test]
fn a_fault_of_the_member_moves_the_copy_and_fails_no_revision() {
    let mut world = baking(hot(), "1h");
    world.answer("b", answers(20, 0)).fail_probes("b").wait_under_load(120);
    assert!(world.plan.revisions.failures.is_empty());
    assert!(world.plan.copies["b"].eviction().is_some() && world.plan.copies.contains_key("c"));

    let mut world = baking(hot(), "1h");
    world.observed_in("b").report.as_mut().unwrap().is_disrupted = true;
    world.report_fault("b", FaultKind::Unhealthy).wait_under_load(600);
    assert!(world.plan.revisions.failures.is_empty());
}
