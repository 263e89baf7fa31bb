//! Knowing beforehand whether a failover would work.

use rayfleet_planner::{
    Desired, FaultKind, Impact,
    reasons::{Recovery, Survival},
    simulate_failure,
};
use rayfleet_resources::{names::ObjectKey, ray::Dependency};
use serde_json::json;

use crate::{hot, warm, world::World};

const UNMEASURED: Recovery = Recovery {
    immediate_percent: 0,
    seconds: None,
};

#[test]
fn a_cold_failover_without_capacity_is_known_beforehand_and_the_answer_is_what_then_happens() {
    let mut world = World::running(json!({}));
    assert!(matches!(
        world.set_nodes("b", &[0]).set_nodes("c", &[0]).simulate_loss(&["a"]),
        Impact::Down(_)
    ));
    world.expect_condition(
        "Protected",
        "false NoRoom: if a were lost: no member could take a new copy: b: 0 of the 1",
    );
    assert_eq!(
        world.set_nodes("c", &[1]).simulate_loss(&["a"]),
        Impact::Survives(Survival::Restarted {
            member: "c".into(),
            recovery: UNMEASURED
        })
    );
    world.expect_condition("Protected", "true ColdFailover");
    world
        .kill("a")
        .wait(5)
        .expect(&["a standby Lost 100/0", "c active Starting 100/0"]);
}

#[test]
fn a_standby_whose_secret_has_gone_is_no_protection() {
    let mut world = World::running(warm());
    world.expect_condition("Protected", "true WarmStandby");
    let secret = Dependency::new("Secret", "token");
    world.requirements().dependencies.insert(secret.clone());
    world.observed.dependencies.insert("b".into(), [(secret, false)].into());
    world.settle().expect_condition(
        "Protected",
        "false MissingDependency: if a were lost: b: it lacks Secret token",
    );
}

#[test]
fn standbys_that_the_autoscaler_could_not_all_grow_do_not_all_protect() {
    let mut world = World::running(warm());
    let (key, other) = (world.key.clone(), ObjectKey::new("ml", "other"));
    world.requirements().is_autoscaled = true;
    world.bind("a", &key, 4).set_nodes("b", &[3]).simulate_loss(&["a"]);
    world.expect_condition("Protected", "false NoRoom: if a were lost: b: 3 of the 4");
    world.set_nodes("b", &[7]).simulate_loss(&["a"]);
    world
        .expect_condition("Protected", "true WarmStandby")
        .bind("a", &other, 4);

    let (desired, mut fleet) = (
        [
            world.desired(),
            Desired {
                key: &other,
                ..world.desired()
            },
        ],
        world.fleet.clone(),
    );
    fleet.reserve(desired[1], &world.plan, &world.plan);
    let services = desired.map(|desired| (desired, &world.plan, world.observed.clone()));
    let results = simulate_failure(&services, &fleet, &["a".into()].into(), world.now);
    assert!(matches!(results[0].impact, Impact::Survives(Survival::Woken { .. })));
    assert!(matches!(results[1].impact, Impact::Down(_)));
}

#[test]
fn an_autoscaled_copy_is_replaced_where_it_can_grow_or_at_least_run() {
    let mut world = World::running(json!({}));
    let key = world.key.clone();
    (world.requirements().is_autoscaled, world.requirements().groups[0].pods) = (true, 0);
    world.bind("a", &key, 4).set_nodes("b", &[2]).set_nodes("c", &[4]);
    assert_eq!(
        world.simulate_loss(&["a"]),
        Impact::Survives(Survival::Restarted {
            member: "c".into(),
            recovery: UNMEASURED
        })
    );
    assert!(matches!(
        world.set_nodes("b", &[0]).set_nodes("c", &[2]).simulate_loss(&["a"]),
        Impact::Down(_)
    ));
    world
        .kill("a")
        .wait(5)
        .expect(&["a standby Lost 100/0", "c active Starting 100/0"]);
}

#[test]
fn a_control_plane_or_gateways_in_only_one_member_count_against_protection() {
    let mut world = World::running(warm());
    world.fleet.control_plane_in = Some("a".into());
    world
        .settle()
        .expect_condition("Protected", "false ControlPlaneInMember");

    let mut world = World::running(hot());
    world.fleet.control_plane_in = Some("a".into());
    world
        .settle()
        .expect_condition("Protected", "true SecondCopyServing")
        .fleet
        .gateways_in = Some("c".into());
    world
        .settle()
        .expect_condition("Protected", "false GatewaysInOneMember");
}

#[test]
fn a_standby_whose_growth_kuberay_would_ignore_is_no_protection() {
    let mut world = World::running(warm());
    world.observed_in("b").report.as_mut().expect("it has started").ignored = Some("target_capacity".into());
    world.settle().expect_condition("Protected", "false IgnoredByKubeRay");
}

#[test]
fn a_standby_that_is_being_drained_or_differs_from_its_assignment_is_no_protection() {
    let mut world = World::running(hot());
    world.change_member("b", |member| member.is_draining = true).settle();
    world.expect_condition("Protected", "false NoSecondCopyReady");

    let mut world = World::running(hot());
    world.observed_in("b").report.as_mut().unwrap().is_refused = true;
    world.report_fault("b", FaultKind::Unhealthy);
    world.expect_condition("Protected", "false CopyDiffers");
}
