//! Updates that move capacity and traffic in steps, inside one member.

use rayfleet_planner::{FaultKind, NewCluster, ReachedSplit};
use rayfleet_resources::names::RevisionNumber;
use serde_json::{Value, json};

use crate::{evidence::answers, hot, world::World};

/// A service under load, whose copies can take steps, and which has just got a revision that restarts its replicas.
fn updating(spec: Value) -> World {
    let mut world = World::running(spec);
    for report in world.observed.copies.values_mut().flat_map(|copy| &mut copy.report) {
        report.can_split = true;
    }
    world.observed.last_request = Some(world.now);
    world.add_restarting_revision();
    world
}

fn only_copy() -> World {
    let mut world = updating(json!({"rollout": {"strategy": "Incremental"}}));
    world.settle();
    world
}

/// With 50% of the traffic on the new RayCluster.
fn half_way() -> World {
    let mut world = only_copy();
    world.reach("a").answer("a", answers(20, 0)).wait_under_load(60);
    world.reach("a").reach("a").expect_step("a", "75+50 50%");
    world
}

impl World {
    /// Both RayClusters have come to the sizes that the plan says.
    fn reach(&mut self, member: &str) -> &mut Self {
        let copy = self.plan.copies[member].clone();
        let report = self.observed_in(member).report.as_mut().expect("a report");
        (report.revision, report.settled) = (copy.revision, false);
        report.split = Some(Box::new(ReachedSplit {
            split: copy.incremental.expect("an incremental upgrade").split,
            new_cluster: NewCluster {
                name: "chat-new".to_owned(),
                max_ongoing_requests: 0,
            },
        }));
        self.settle()
    }

    /// `OLD+NEW TRAFFIC%`, or nothing.
    #[track_caller]
    fn expect_step(&mut self, member: &str, expected: &str) -> &mut Self {
        let update = self.plan.copies[member].incremental.as_ref();
        let step = update.map(|it| {
            format!(
                "{}+{} {}%",
                it.split.old_percent, it.split.new_percent, it.traffic_percent
            )
        });
        assert_eq!(step.unwrap_or_default(), expected);
        self
    }
}

#[test]
fn capacity_and_traffic_step_together_and_each_step_bakes() {
    let mut world = only_copy();
    world.wait_under_load(60).expect_step("a", "100+25 0%");
    world.reach("a").wait_under_load(60).expect_step("a", "100+25 10%");
    world
        .answer("a", answers(20, 0))
        .wait_under_load(29)
        .expect_step("a", "100+25 25%");
    world.wait_under_load(1).expect_step("a", "75+25 25%");
    world.reach("a").expect_step("a", "75+50 25%").reach("a");
    world.expect_condition("Progressing", "true Stepping: revision 2 has 50% of the traffic in a");
    world
        .wait_under_load(30)
        .reach("a")
        .reach("a")
        .expect_step("a", "50+75 75%");
    world
        .wait_under_load(30)
        .reach("a")
        .reach("a")
        .expect_step("a", "25+100 100%");
    assert_eq!(world.plan.copies["a"].revision_at_address(), Some(RevisionNumber(1)));
    world.wait_under_load(30).start("a").expect_step("a", "");
    world.expect_condition(
        "Progressing",
        "false UpToDate: every copy runs revision 2, which passed by answering",
    );
}

#[test]
fn a_failure_half_way_takes_all_traffic_back_at_once_and_the_new_ray_cluster_goes_after_its_requests() {
    let mut world = half_way();
    world.observed_in("a").has_requests = true;
    world.answer("a", answers(60, 30)).expect_step("a", "75+50 0%");
    world.expect_traffic(&[100]).expect_revisions(&[2]);
    world.observed_in("a").has_requests = false;
    world.settle().expect_step("a", "").expect_revisions(&[1]);
    assert_eq!(world.plan.copies["a"].rebuild, 0);
    world.start("a").expect_condition("Progressing", "false RolledBack");
}

#[test]
fn a_revision_that_is_only_superseded_hands_back_in_steps() {
    let mut world = half_way();
    world
        .wait_under_load(30)
        .reach("a")
        .reach("a")
        .expect_step("a", "50+75 75%");
    world.add_restarting_revision().settle().expect_step("a", "50+50 50%");
    world.reach("a").expect_step("a", "75+50 50%");
    world.reach("a").expect_step("a", "75+25 25%");
    world.reach("a").expect_step("a", "100+25 25%");
    world.reach("a").expect_step("a", "100+25 0%").expect_revisions(&[3]);
}

#[test]
fn no_step_is_taken_while_paused_or_while_a_gateway_lags_or_cannot_reach_the_new_ray_cluster() {
    let holds: [fn(&mut World, bool); 3] = [
        |world, is_on| world.paused = is_on,
        |world, is_on| world.observed.route_acknowledged = !is_on,
        |world, is_on| world.observed_in("a").new_cluster.is_missed = is_on,
    ];
    for hold in holds {
        let mut world = half_way();
        hold(&mut world, true);
        world.settle().wait_under_load(200).expect_step("a", "75+50 50%");
        hold(&mut world, false);
        world.settle().wait_under_load(30).expect_step("a", "50+50 50%");
    }
}

#[test]
fn a_failing_old_ray_cluster_is_not_held_against_the_new_revision() {
    let mut world = half_way();
    world
        .fail_probes("a")
        .wait_under_load(300)
        .expect_step("a", "50+50 50%");
    assert!(world.plan.revisions.failures.is_empty());
    world.report_fault("a", FaultKind::Rejected).expect_revisions(&[1]);
}

#[test]
fn kuberays_setting_counts_and_a_standby_steps_first_as_the_canary() {
    let mut world = updating(hot());
    world.requirements().max_surge_percent = Some(50);
    world.settle().expect_revisions(&[1, 2]).expect_step("b", "100+50 0%");
    world.reach("b").expect_traffic(&[90, 10]);
}

#[test]
fn a_member_that_cannot_take_steps_and_a_change_that_needs_none_go_in_one() {
    let mut world = World::running(json!({"rollout": {"strategy": "Incremental"}}));
    world
        .add_restarting_revision()
        .settle()
        .expect_revisions(&[2])
        .expect_step("a", "");

    let mut world = only_copy();
    world
        .start("a")
        .expect_step("a", "")
        .expect_condition("Progressing", "true Baking");
}
