//! Drills, and the reports on them and on real failovers.

use rayfleet_planner::{DrillOrder, FaultKind, Presence, RequestCounts, Tier, Time, command::Command, reasons::Reason};
use serde_json::{Value, json};

use crate::{evidence::answers, hot, warm, world::World};

fn drill(is_of_member: bool) -> Command {
    let actor = "admin/ops".to_owned();
    Command::StartDrill {
        from: None,
        order: DrillOrder { actor, is_of_member },
    }
}

fn drilling(spec: Value) -> World {
    let mut world = World::running(spec);
    world.observed.last_request = Some(world.now);
    world.execute(&drill(false)).expect("the drill starts");
    world
}

/// With all the traffic on the standby in `b`.
fn holding() -> World {
    let mut world = drilling(hot());
    world
        .answer("b", answers(20, 0))
        .wait_under_load(5)
        .expect_traffic(&[0, 100]);
    world
}

impl World {
    /// `expected` is the start of the newest report, as `RESULT: MESSAGE; FIGURES`.
    #[track_caller]
    fn expect_report(&mut self, expected: &str) -> &mut Self {
        let report = self.plan.failovers.reports.last().expect("there is a report");
        let actual = format!("{}: {}; {report}", report.result.name(), report.message);
        assert!(actual.starts_with(expected), "{actual}");
        self
    }
}

#[test]
fn a_warm_standby_is_woken_tried_loaded_and_put_back() {
    let mut world = drilling(warm());
    world.expect(&["a active Serving 100/100", "b standby Starting 100/0"]);
    world
        .wait_under_load(7)
        .start("b")
        .wait_under_load(9)
        .expect_traffic(&[90, 10]);
    world.answer("b", answers(20, 0)).expect_traffic(&[0, 100]);
    assert_eq!(world.plan.copies["a"].route().unwrap().1, Tier::Standby);
    world.expect_condition("Progressing", "true Drilling");
    world.observed.requests_in_drill.total = 900;
    world
        .wait_under_load(30)
        .expect_traffic(&[100, 0])
        .wait_under_load(2)
        .start("b");
    world.expect(&["a active Serving 100/100", "b standby Idle 0/0"]);
    world.expect_report(
        "Passed: b took over, and answered 20 requests; Start 7.0 s, Canary 9.0 s, Takeover 0.0 s, Hold 30.0 s, \
         Restore 2.0 s; of 900 requests, 0 were sent again, 0 held and 0 failed",
    );
}

#[test]
fn a_cold_drill_starts_a_copy_and_removes_it_and_needs_room_of_its_own() {
    let mut world = drilling(json!({}));
    world.start("b").answer("b", answers(20, 0)).wait_under_load(35);
    world.expect(&["a active Serving 100/100", "b removing Serving 100/0"]);
    world.confirm_removal("b").expect_report("Passed");
    world.set_nodes("b", &[0]).set_nodes("c", &[0]);
    assert_eq!(world.execute(&drill(false)).err(), Some("NoRoom"));
}

#[test]
fn shared_capacity_grows_in_the_other_active_copy_before_the_traffic_moves() {
    let mut world = drilling(json!({"placement": {"active": 2, "capacity": "Shared"}}));
    world.expect(&["a active Serving 50/50", "b active Serving 100/50"]);
    world
        .start("b")
        .answer("b", answers(20, 0))
        .wait_under_load(5)
        .expect_traffic(&[0, 100]);
    world
        .wait_under_load(30)
        .expect(&["a active Serving 50/50", "b active Serving 50/50"]);
}

#[test]
fn a_failed_drill_makes_protected_false_until_one_passes() {
    let mut world = drilling(warm());
    world.report_fault("b", FaultKind::Rejected).start("b");
    world.expect_report("Failed: the copy in b could not take over: no weights");
    world
        .expect_traffic(&[100, 0])
        .expect_condition("Protected", "false DrillFailed");
    world
        .execute(&drill(false))
        .unwrap()
        .execute(&Command::StopDrill)
        .unwrap()
        .start("b");
    world
        .expect_report("Aborted")
        .expect_condition("Protected", "false DrillFailed");
    world.execute(&drill(false)).unwrap().start("b").wait(70).start("b");
    world.expect_report("Passed: b took over, and ran its replicas");
    world.expect_condition("Protected", "true WarmStandby");
}

#[test]
fn the_first_harm_or_any_real_event_ends_a_drill_and_the_traffic_goes_back() {
    type Event = fn(&mut World);
    let cases: [(Event, &str); 7] = [
        (
            |it| it.observed_in("b").responses = answers(25, 2),
            "Failed: in b, 2 of 25",
        ),
        (
            |it| it.observed.requests_in_drill.failed = 1,
            "Failed: requests that failed: 1",
        ),
        (
            |it| it.observed_in("b").saturation.full = Some((Time(0), Time(u64::MAX))),
            "Failed: the copy in b had no room",
        ),
        (|it| _ = it.fail_probes("b"), "Failed: the copy in b could not"),
        (|it| _ = it.silence("b"), "Aborted: the copy in b"),
        (|it| it.fleet.is_frozen = true, "Aborted: the fleet was frozen"),
        (|it| _ = it.add_revision(), "Aborted: the service has another revision"),
    ];
    for (event, report) in cases {
        let mut world = holding();
        event(&mut world);
        world.settle().expect_traffic(&[100, 0]).wait(600);
        let drill = world
            .plan
            .failovers
            .reports
            .iter()
            .find(|it| it.order.is_some())
            .unwrap();
        let actual = format!("{}: {}", drill.result.name(), drill.message);
        assert!(actual.starts_with(report), "{actual}");
    }
}

#[test]
fn a_revision_that_ends_a_drill_still_begins_on_the_standby() {
    holding().add_revision().settle().expect_revisions(&[1, 2]);
}

#[test]
fn a_rollout_that_vacates_the_drilled_copy_comes_to_an_end() {
    let mut world = holding();
    world.observed_in("b").report.as_mut().unwrap().settled = false;
    world.add_restarting_revision().settle().observed.route_acknowledged = false;
    world.start("b").observed.route_acknowledged = true;
    world.answer("b", answers(20, 0)).wait_under_load(70);
    assert!(world.plan.failovers.drill.is_some());
    world.expect_revisions(&[2, 2]);
}

#[test]
fn a_drill_does_not_pass_on_the_work_of_a_copy_that_has_come_back() {
    let mut world =
        World::running(json!({"failover": {"failback": "Manual"}, "placement": {"prefer": ["a", "b", "c"]}}));
    world.kill("a").wait(5).start("b").wait(60);
    world.observed.last_request = Some(world.now);
    world.execute(&drill(false)).unwrap().start("c").revive("a");
    world.answer("c", answers(20, 0)).wait_under_load(40).wait(600);
    world.expect_report("Aborted: the copy in a has come back");
}

#[test]
fn a_failback_waits_for_a_drill() {
    let failover = json!({"failbackAfter": "10s"});
    let mut world = World::running(json!({"failover": failover, "placement": {"prefer": ["a", "b"]}}));
    world.kill("a").wait(5).start("b").wait(60).revive("a");
    world.execute(&drill(false)).unwrap().wait(120);
    world.expect_report("Passed: a took over").expect_traffic(&[100, 0]);
}

#[test]
fn a_standby_that_keeps_crashing_fails_the_drill_before_it_is_scaled_down() {
    let mut world = drilling(warm());
    world.report_fault("b", FaultKind::Unhealthy).start("b");
    world.expect_report("Failed: the copy in b could not take over");
}

#[test]
fn a_real_loss_in_a_drill_keeps_the_stand_in() {
    let mut world = drilling(json!({}));
    world.start("b").kill("a").wait(60);
    world.expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
    assert!(world.plan.failovers.drill.is_none());
}

#[test]
fn a_service_that_is_not_at_rest_is_not_drilled() {
    assert_eq!(drilling(hot()).execute(&drill(false)).err(), Some("DrillUnderWay"));
    let mut world = World::running(hot());
    assert_eq!(world.execute(&Command::StopDrill).err(), Some("NoDrill"));
    assert_eq!(
        world.add_revision().settle().execute(&drill(false)).err(),
        Some("NotAtRest")
    );
}

#[test]
fn in_a_members_drill_no_service_goes_back_before_all_have_left() {
    let mut slow = World::running(warm());
    slow.key.name = "slow".to_owned();
    let before = slow.plan.clone();
    slow.execute(&drill(true)).unwrap();
    let mut world = World::running(hot());
    world.fleet.reserve(slow.desired(), &before, &slow.plan);
    world.execute(&drill(true)).unwrap().wait(300).expect_traffic(&[0, 100]);
    assert!(world.fleet.reserve(slow.desired(), &slow.plan, &before));
    world.settle().expect_traffic(&[100, 0]).expect_report("Passed");
}

#[test]
fn scheduled_drills_keep_to_their_window_week_after_week() {
    const HOUR: u64 = 3_600_000;
    let mut spec = hot();
    spec["drill"] = json!({"every": "7d", "window": "Tue 02:00-04:00 UTC"});
    let mut world = World::running(spec);
    world.wait(12 * 7 * 24 * 3600);
    let hours: Vec<_> = world
        .plan
        .failovers
        .reports
        .iter()
        .map(|it| it.began.0 / HOUR)
        .collect();
    // The first Tuesday was day 5. Only the last ten reports are kept.
    assert_eq!(hours, Vec::from_iter((2..12).map(|week| (5 + 7 * week) * 24 + 2)));
}

#[test]
fn a_real_failover_leaves_a_report_from_the_last_heartbeat_on() {
    let mut world = World::running(warm());
    let last_heartbeat = world.now;
    world.wait(1).fail_probes("a").wait(2);
    world.set_presence("a", Presence::Silent { since: last_heartbeat });
    world.settle().wait(4).start("b").observed.requests_in_failover = RequestCounts {
        total: 50,
        resent: 3,
        held: 12,
        failed: 1,
    };
    world.wait(10).expect_report(
        "Completed: b took over; Detect 1.0 s, Start 6.0 s, Takeover 0.0 s, Hold 10.0 s; of 50 requests, 3 were sent \
         again, 12 held and 1 failed",
    );
    let mut world = World::running(json!({}));
    world.fail_probes("a").revive("a").wait(10).expect_report("Recovered");
}
