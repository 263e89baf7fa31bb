//! What an operator can order.

use rayfleet_planner::{FaultKind, command::Command};
use serde_json::json;

use crate::{hot, warm, with_standby, world::World};

const FAIL_OVER: Command = Command::FailOver { from: None, to: None };

#[test]
fn a_cordon_keeps_new_copies_out_and_a_drain_moves_the_old_ones() {
    let mut world = World::running(json!({}));
    world
        .change_member("a", |it| it.is_cordoned = true)
        .change_member("b", |it| it.is_cordoned = true);
    world
        .settle()
        .expect(&["a active Serving 100/100"])
        .change_member("a", |it| it.is_draining = true);
    world
        .settle()
        .wait(3600)
        .expect(&["a standby Serving 100/100", "c active Starting 100/0"]);
    world
        .start("c")
        .expect(&["a removing Serving 100/0", "c active Serving 100/100"]);
}

#[test]
fn a_drained_members_copy_serves_on_while_its_replacement_waits_for_nodes() {
    let mut world = World::running(json!({}));
    world
        .set_nodes("b", &[0])
        .set_nodes("c", &[0])
        .change_member("a", |it| it.is_draining = true);
    world
        .settle()
        .wait(3600)
        .expect(&["a standby Serving 100/100", "b active Starting 100/0"])
        .expect_condition("Placed", "false NoRoom");
    world.change_member("a", |it| it.is_draining = false).settle();
    world.expect(&["a active Serving 100/100", "b removing Starting 100/0"]);
}

#[test]
fn a_removed_members_copy_serves_until_it_is_replaced_and_is_never_deleted() {
    let mut world = World::running(json!({}));
    world.fleet.members.remove("a");
    world
        .settle()
        .expect(&["a standby ManagementFault 100/100", "b active Starting 100/0"]);
    world.start("b").expect(&["b active Serving 100/100"]);
}

#[test]
fn an_ordered_failover_moves_traffic_when_the_standby_serves_and_stays_until_an_ordered_failback() {
    let mut world = World::running(with_standby(0, "Automatic"));
    assert_eq!(world.execute(&Command::FailBack).err(), Some("NothingPreferred"));
    assert_eq!(
        world
            .execute(&Command::FailOver {
                from: None,
                to: Some("c".into())
            })
            .err(),
        Some("NoReadyStandby")
    );
    world
        .execute(&FAIL_OVER)
        .unwrap()
        .expect(&["a standby Serving 100/100", "b active Starting 100/0"]);
    world
        .start("b")
        .start("a")
        .wait(86_400)
        .expect(&["a standby Idle 0/0", "b active Serving 100/100"]);
    world.execute(&Command::FailBack).unwrap().start("a").start("b");
    world.expect(&["a active Serving 100/100", "b standby Idle 0/0"]);
}

#[test]
fn an_ordered_failover_without_a_standby_starts_a_copy() {
    let mut world = World::running(json!({}));
    world
        .execute(&FAIL_OVER)
        .unwrap()
        .expect(&["a standby Serving 100/100", "b active Starting 100/0"]);
    world
        .start("b")
        .confirm_removal("a")
        .execute(&Command::FailBack)
        .unwrap()
        .start("a");
    world.expect(&["a active Serving 100/100", "b removing Serving 100/0"]);
}

#[test]
fn an_ordered_failover_whose_copy_does_not_start_is_called_off() {
    let mut world = World::running(json!({}));
    world
        .execute(&FAIL_OVER)
        .unwrap()
        .report_fault("b", FaultKind::Unhealthy)
        .wait(120);
    world.expect(&["a active Serving 100/100", "b removing Failing 100/0"]);
}

#[test]
fn a_manual_failback_keeps_the_preferred_copy_until_it_is_ordered() {
    let mut world = World::running(with_standby(100, "Manual"));
    world.kill("a").wait(5).start("c").revive("a").wait(86_400);
    world.expect(&[
        "a standby Serving 100/0",
        "b active Serving 100/100",
        "c standby Serving 100/0",
    ]);
    world.execute(&Command::FailBack).unwrap();
    world.expect(&[
        "a active Serving 100/100",
        "b standby Serving 100/0",
        "c removing Serving 100/0",
    ]);
}

#[test]
fn a_freeze_stops_placements_rollouts_and_deletions_but_not_a_failover() {
    let mut world = World::running(warm());
    world.fleet.is_frozen = true;
    world
        .add_revision()
        .settle()
        .kill("a")
        .start("b")
        .wait(3600)
        .expect_revisions(&[1, 1]);
    world
        .expect(&["a standby Lost 100/0", "b active Serving 100/100"])
        .expect_condition("Placed", "false Frozen");

    let mut world = World::running(hot());
    world.kill("a").wait(5).start("c").fleet.is_frozen = true;
    world.revive("a").wait(3600);
    world.expect(&[
        "a standby Serving 100/0",
        "b active Serving 100/100",
        "c standby Serving 100/0",
    ]);
    world.fleet.is_frozen = false;
    assert!(world.settle().plan.copies["a"].is_removing());
}
