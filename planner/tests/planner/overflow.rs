//! More copies, while those that exist are full.

use serde_json::{Value, json};

use crate::world::World;

fn with_overflow(max_copies: u32) -> Value {
    json!({"placement": {"standby": {"count": 1}, "overflow": {"maxCopies": max_copies}}})
}

impl World {
    /// Gateways find these copies full throughout.
    fn overload(&mut self, members: &[&str], seconds: u64) -> &mut Self {
        for _ in 0..seconds {
            let now = self.now;
            for member in members {
                self.observed_in(member).saturation.record_full(now);
            }
            self.settle().wait(1);
        }
        self
    }
}

#[test]
fn without_overflow_a_shortage_is_only_reported() {
    let mut world = World::running(with_overflow(0));
    let before = world.plan.clone();
    assert!(world.overload(&["a"], 29).outcome().summary.sufficient.is_none());
    world
        .overload(&["a"], 60)
        .expect_condition("Sufficient", "false CapacityShort");
    assert!(world.wait(10).outcome().summary.sufficient.is_none());
    assert_eq!(world.plan, before);
}

#[test]
fn the_standby_is_raised_first_and_goes_last() {
    let mut world = World::running(with_overflow(1));
    world
        .overload(&["a"], 200)
        .expect(&["a active Serving 100/100", "b standby Starting 100/0"]);
    world
        .start("b")
        .overload(&["a"], 100)
        .expect_condition("Sufficient", "true Overflowing");
    world.expect_condition("Protected", "false UsedByOverflow");

    world
        .overload(&["a", "b"], 30)
        .start("c")
        .overload(&["a", "b", "c"], 30);
    world.expect_condition("Sufficient", "false OverflowExhausted");
    world.overload(&["a"], 600).expect_revisions(&[1, 1, 1]);
    world.overload(&["a"], 10).confirm_removal("c");
    world.expect(&["a active Serving 100/100", "b standby Serving 100/0"]);
    world
        .wait(610)
        .start("b")
        .expect(&["a active Serving 100/100", "b standby Idle 0/0"]);
}

#[test]
fn a_copy_that_cannot_get_its_replicas_counts_as_full() {
    let mut world = World::running(with_overflow(1));
    let now = world.now;
    world.observed_in("a").saturation.record_shortage(true, now);
    world
        .settle()
        .wait(30)
        .expect_condition("Sufficient", "false OverflowStarting");
}

#[test]
fn an_added_copy_that_takes_over_is_an_ordinary_one() {
    let mut world = World::running(json!({"placement": {"overflow": {"maxCopies": 1}}}));
    world.overload(&["a"], 30).start("b").kill("a").wait(3600);
    world.expect(&["a standby Lost 100/0", "b active Serving 100/100"]);
}

#[test]
fn a_copy_that_has_not_started_is_not_said_to_take_the_overflow() {
    let mut world = World::running(with_overflow(1));
    world
        .overload(&["a"], 40)
        .expect_condition("Sufficient", "false OverflowStarting");
    assert!(world.wait(20).outcome().summary.sufficient.is_none());
}
