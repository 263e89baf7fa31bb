//! Standbys of an autoscaled service.

use rayfleet_planner::{DeploymentSize, command::Command};
use serde_json::json;

use crate::{hot, warm, world::World};

const MODEL: &str = "chat#Model";

impl World {
    fn report_size(&mut self, member: &str, replicas: u32) -> &mut Self {
        let size = DeploymentSize {
            target: replicas,
            running: replicas,
            is_autoscaled: true,
            limit: 10,
            startup_seconds: 40,
        };
        let report = self.observed_in(member).report.as_mut().expect("it has started");
        report.deployments = vec![(MODEL.to_owned(), size)];
        self.settle()
    }

    #[track_caller]
    fn expect_minimums(&mut self, expected: &[Option<u32>]) -> &mut Self {
        let copies = self.plan.copies.values();
        let minimums: Vec<_> = copies.map(|copy| copy.size.min_replicas.get(MODEL).copied()).collect();
        assert_eq!(minimums, expected);
        self
    }
}

#[test]
fn a_standby_rises_with_the_active_copy_at_once_and_falls_only_after_a_while() {
    let mut world = World::running(hot());
    world
        .report_size("b", 1)
        .report_size("a", 4)
        .expect_minimums(&[None, Some(4)]);
    world.expect_condition(
        "Protected",
        "true SecondCopyServing: if a were lost, b would serve at once: 25% of today's load, and the rest after about 40s",
    );
    world
        .report_size("a", 2)
        .wait(100)
        .report_size("a", 4)
        .wait(100)
        .expect_minimums(&[None, Some(4)]);
    world.report_size("a", 2).wait(119).expect_minimums(&[None, Some(4)]);
    world.wait(1).expect_minimums(&[None, Some(2)]);
}

#[test]
fn a_standby_that_has_taken_over_keeps_its_size_until_its_autoscaler_has_seen_the_load() {
    let mut world = World::running(hot());
    world.report_size("a", 4).report_size("b", 4).kill("a").wait(59);
    world.expect_minimums(&[None, Some(4), Some(4)]);
    world.wait(1).expect_minimums(&[None, Some(0), Some(4)]);
}

#[test]
fn a_planned_move_waits_for_the_size_but_a_failover_does_not() {
    let mut world = World::running(warm());
    world.report_size("a", 4).expect_minimums(&[None, Some(4)]);
    world.execute(&Command::FailOver { from: None, to: None }).unwrap();
    world
        .observed
        .copies
        .get_mut("b")
        .unwrap()
        .report
        .as_mut()
        .unwrap()
        .capacity_percent = 100;
    world.report_size("b", 1);
    let report = world.observed_in("b").report.as_mut().unwrap();
    report.serving = true;
    world.observed_in("b").probes = world.observed_in("a").probes.clone();
    world
        .settle()
        .expect(&["a standby Serving 100/100", "b active Serving 100/0"]);

    let before = (world.plan.clone(), world.observed.clone());
    assert_eq!(world.report_size("b", 4).plan.copies["b"].weight, 100);
    (world.plan, world.observed) = before;
    world
        .silence("a")
        .fail_probes("a")
        .expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
}

#[test]
fn shared_copies_count_together_and_a_survivor_goes_straight_to_their_sum() {
    let mut world = World::running(json!({"placement": {"active": 2, "capacity": "Shared"}}));
    world
        .report_size("a", 3)
        .report_size("b", 2)
        .expect_minimums(&[None, None]);
    world.kill("a").expect_minimums(&[None, Some(5)]);
}

#[test]
fn shared_survivors_that_could_not_grow_are_no_protection() {
    let mut world = World::running(json!({"placement": {"active": 2, "capacity": "Shared"}}));
    let key = world.key.clone();
    world.requirements().is_autoscaled = true;
    world
        .bind("a", &key, 3)
        .bind("b", &key, 3)
        .set_nodes("b", &[2])
        .simulate_loss(&["a"]);
    world.expect_condition("Protected", "false NoRoom: if a were lost: b: 2 of the 3");
    world.set_nodes("b", &[3]).simulate_loss(&["a"]);
    world.expect_condition("Protected", "true SecondCopyServing");
}
