//! Two services, and one GPU in each member.

use rayfleet_planner::{FaultKind, Impact, reasons::Survival};
use rayfleet_resources::names::ObjectKey;
use serde_json::{Value, json};

use crate::world::World;

/// The high priority serves from `a`. The low one has the settings `placement`.
fn high_and_low(mut placement: Value) -> (World, World) {
    let mut high = World::new(json!({"placement": {"priority": 1}}));
    high.set_nodes("a", &[1])
        .set_nodes("b", &[1])
        .set_nodes("c", &[1])
        .start_all();
    placement["prefer"] = json!(["c", "b"]);
    let mut low = World::new(json!({"placement": placement}));
    low.key = ObjectKey::new("ml", "low");
    low.after(&high).start_all();
    high.after(&low);
    (high, low)
}

impl World {
    /// Plans after the other service, in the same fleet.
    fn after(&mut self, other: &Self) -> &mut Self {
        self.fleet = other.fleet.clone();
        self.now = self.now.max(other.now);
        self.settle()
    }
}

#[test]
fn a_failover_takes_a_standbys_room_and_what_if_knows_it() {
    let (mut high, mut low) = high_and_low(json!({"standby": {"count": 1}}));
    assert!(matches!(
        high.simulate_loss(&["a"]),
        Impact::Survives(Survival::Restarted { .. })
    ));
    high.kill("a").wait(5).expect_condition(
        "Placed",
        "false NoRoom: 0 of 1 copies: a copy waits for others to give way in b",
    );
    low.after(&high)
        .expect(&["b removing Idle 0/0", "c active Serving 100/100"]);
    low.confirm_removal("b");
    high.after(&low).expect_condition("Placed", "true");
    low.after(&high).expect(&["c active Serving 100/100"]);
    low.set_nodes("b", &[2])
        .settle()
        .expect(&["b standby Starting 0/0", "c active Serving 100/100"]);
}

#[test]
fn a_service_gives_up_only_what_it_has_allowed() {
    for (preemptible, active, gives_way) in [("Nothing", 1, false), ("Standbys", 2, false), ("Everything", 2, true)] {
        let placement = json!({"preemptible": preemptible, "active": active, "standby": {"count": 2 - active}});
        let (mut high, mut low) = high_and_low(placement);
        assert_eq!(high.simulate_loss(&["a"]).survives(), gives_way, "{preemptible}");
        low.after(high.kill("a").wait(5));
        assert_eq!(low.plan.copies["b"].is_draining(), gives_way, "{preemptible}");
    }
}

#[test]
fn a_standby_that_is_about_to_be_needed_is_no_victim() {
    let (mut high, mut low) = high_and_low(json!({"standby": {"count": 1}}));
    assert!(!high.simulate_loss(&["a", "c"]).survives());

    // The victim's own active copy dies while the gateways have yet to confirm the drain.
    low.observed.route_acknowledged = false;
    low.after(high.kill("a").wait(5))
        .expect(&["b draining Idle 0/0", "c active Serving 100/100"]);
    low.kill("c")
        .expect(&["b active Starting 100/0", "c standby Lost 100/0"]);
    assert!(high.after(&low).plan.copies["b"].preempts.is_empty());
}

#[test]
fn a_serving_copy_gets_back_the_room_that_a_waiting_standby_has_taken_from_it() {
    let (mut high, mut low) = high_and_low(json!({"standby": {"count": 2}}));
    assert!(!low.after(&high).plan.copies["a"].is_draining());
    high.report_fault("a", FaultKind::Unschedulable);
    assert!(low.after(&high).plan.copies["a"].is_draining());
}
