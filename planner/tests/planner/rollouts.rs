//! New revisions, good and bad.

use rayfleet_planner::{Fault, FaultKind, Phase};
use rayfleet_resources::{fleet::Strategy, names::RevisionNumber, ray::Dependency};
use serde_json::json;

use crate::{hot, warm, world::World};

#[test]
fn a_revision_goes_to_the_standby_first_and_no_further_until_it_has_baked() {
    let mut world = World::running(hot());
    world.add_revision().settle().wait(3600).expect_revisions(&[1, 2]);
    world
        .start("b")
        .wait(29)
        .expect_revisions(&[1, 2])
        .expect_condition("Progressing", "true Baking");
    world.wait(1).expect_revisions(&[2, 2]).start("a").wait(30);
    assert_eq!(
        (world.outcome().summary.phase, world.plan.revisions.good),
        (Phase::Healthy, Some(RevisionNumber(2)))
    );
}

#[test]
fn a_warm_standby_is_scaled_up_for_its_bake_and_down_afterwards() {
    let mut world = World::running(warm());
    world
        .add_revision()
        .settle()
        .expect(&["a active Serving 100/100", "b standby Starting 100/0"]);
    world.start("b").wait(30).start("a").wait(30).start("b");
    world
        .expect(&["a active Serving 100/100", "b standby Idle 0/0"])
        .expect_revisions(&[2, 2]);
}

#[test]
fn replicas_restart_only_after_their_traffic_has_left_and_their_requests_have_ended() {
    let mut world = World::running(hot());
    world
        .add_restarting_revision()
        .settle()
        .start("b")
        .observed_in("a")
        .has_requests = true;
    world
        .wait(30)
        .wait(100)
        .expect(&["a active Serving 100/0", "b standby Serving 100/100"])
        .expect_revisions(&[1, 2]);
    world.observed_in("a").has_requests = false;
    world.settle().expect_revisions(&[2, 2]).start("a").wait(30);
    world.expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
}

#[test]
fn the_only_serving_copy_gets_a_new_ray_cluster_or_waits() {
    let mut world = World::running(json!({}));
    assert_eq!(
        world
            .add_restarting_revision()
            .settle()
            .expect_revisions(&[2])
            .plan
            .copies["a"]
            .rebuild,
        1
    );
    // Going back returns to the RayCluster that still serves.
    assert_eq!(
        world
            .report_fault("a", FaultKind::Rejected)
            .expect_revisions(&[1])
            .plan
            .copies["a"]
            .rebuild,
        0
    );

    // So does an undo, whose revision has a new number.
    assert_eq!(
        world.start("a").add_restarting_revision().settle().plan.copies["a"].rebuild,
        1
    );
    *world.add_revision().requirements() = world.revisions.0[0].clone();
    assert_eq!(world.settle().expect_revisions(&[4]).plan.copies["a"].rebuild, 0);

    world
        .start("a")
        .wait(30)
        .add_restarting_revision()
        .requirements()
        .can_rebuild = false;
    world
        .settle()
        .wait(3600)
        .expect_revisions(&[4])
        .expect_condition("Progressing", "true WouldRestartOnlyCopy");
}

#[test]
fn a_bad_revision_is_rolled_back_and_tried_again_only_under_a_new_number() {
    let mut world = World::running(hot());
    world
        .add_revision()
        .settle()
        .report_fault("b", FaultKind::Rejected)
        .expect_revisions(&[1, 1]);
    world
        .start("b")
        .wait(86_400)
        .expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
    world.expect_condition("Progressing", "false RolledBack: revision 2 failed in b: no weights");
    world.kill("a").wait(5).expect_revisions(&[1, 1, 1]).start("c");
    world.spec.traffic.hosts.push("chat.example.com".into());
    world.settle().expect_revisions(&[1, 1, 1]);
    world.add_revision().settle().expect_revisions(&[1, 1, 3]);
}

#[test]
fn a_revision_that_is_only_unhealthy_fails_after_app_after() {
    let mut world = World::running(hot());
    world
        .add_revision()
        .settle()
        .report_fault("b", FaultKind::Unhealthy)
        .wait(119)
        .expect_revisions(&[1, 2]);
    world.wait(1).expect_revisions(&[1, 1]);
}

#[test]
fn a_revision_that_the_agent_cannot_write_fails_after_app_after() {
    let mut world = World::running(hot());
    let report = world
        .add_revision()
        .settle()
        .observed_in("b")
        .report
        .as_mut()
        .expect("it has started");
    report.is_refused = true;
    report.fault = Some(Fault {
        kind: FaultKind::Unhealthy,
        message: "a webhook denied it".into(),
    });
    world.settle().wait(120).expect_revisions(&[1, 1]);
}

#[test]
fn a_model_that_is_slow_to_load_again_is_no_failure() {
    let mut world = World::running(hot());
    let report = world
        .add_restarting_revision()
        .settle()
        .observed_in("b")
        .report
        .as_mut()
        .expect("it has started");
    (report.revision, report.settled, report.serving) = (RevisionNumber(2), false, false);
    world
        .fail_probes("b")
        .wait(3600)
        .expect_revisions(&[1, 2])
        .start("b")
        .wait(60)
        .expect_revisions(&[2, 2]);
}

#[test]
fn without_auto_rollback_a_bad_revision_stays_where_it_is() {
    let mut world = World::running(hot());
    world.spec.rollout.auto_rollback = false;
    world
        .add_revision()
        .settle()
        .report_fault("b", FaultKind::Rejected)
        .wait(3600)
        .expect_revisions(&[1, 2]);
    world.expect_condition("Progressing", "false RolloutFailed");
}

#[test]
fn a_failover_in_a_rollout_uses_the_last_good_revision() {
    let mut world = World::running(json!({}));
    world
        .add_revision()
        .settle()
        .kill("a")
        .wait(5)
        .expect_revisions(&[2, 1]);
}

#[test]
fn a_revision_waits_for_its_secret_and_a_pause_for_its_resume() {
    let mut world = World::running(hot());
    let secret = Dependency::new("Secret", "token");
    world.add_revision().requirements().dependencies.insert(secret.clone());
    world
        .observed
        .dependencies
        .insert("b".into(), [(secret.clone(), false)].into());
    world
        .settle()
        .expect_revisions(&[1, 1])
        .expect_condition("Progressing", "true MissingDependency");
    world.observed.dependencies = ["a", "b"]
        .map(|member| (member.into(), [(secret.clone(), true)].into()))
        .into();
    world.settle().paused = true;
    world
        .start("b")
        .wait(3600)
        .expect_revisions(&[1, 2])
        .expect_condition("Progressing", "true Paused");
    world.paused = false;
    world.settle().expect_revisions(&[2, 2]);
}

#[test]
fn all_at_once_waits_for_nothing() {
    let mut world = World::running(hot());
    world.spec.rollout.strategy = Strategy::AllAtOnce;
    world.add_restarting_revision().settle().expect_revisions(&[2, 2]);
}

#[test]
fn a_relocation_shifts_traffic_by_steps_and_deletes_last() {
    let mut world = World::running(json!({"rollout": {"strategy": "Relocate"}}));
    world
        .add_revision()
        .settle()
        .expect(&["a active Serving 100/100", "b standby Starting 100/0"]);
    world
        .start("b")
        .expect(&["a active Serving 100/90", "b standby Serving 100/10"]);
    world
        .wait(30)
        .expect(&["a active Serving 100/50", "b standby Serving 100/50"]);
    world
        .wait(30)
        .expect(&["a active Serving 100/0", "b standby Serving 100/100"]);
    world
        .wait(30)
        .expect(&["a removing Serving 100/0", "b active Serving 100/100"])
        .expect_revisions(&[1, 2]);
}

#[test]
fn a_relocation_with_nowhere_to_go_says_so() {
    let mut world = World::running(json!({"rollout": {"strategy": "Relocate"}}));
    world
        .set_nodes("b", &[0])
        .set_nodes("c", &[0])
        .add_revision()
        .settle()
        .expect(&["a active Serving 100/100", "b standby Starting 100/0"]);
    world.expect_condition("Progressing", "true NoRoom");
}
