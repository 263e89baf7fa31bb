//! Members whose nodes come only when a pod waits for one.

use rayfleet_planner::FaultKind;
use rayfleet_resources::{fleet::COST_LABEL, scheduling::Node};
use serde_json::{Value, json};

use crate::{
    hot,
    world::{GPU, World},
};

fn without_gpus(spec: Value) -> World {
    let mut world = World::new(spec);
    world.set_nodes("a", &[0]).set_nodes("b", &[0]).set_nodes("c", &[0]);
    world
}

impl World {
    fn declare_pool(&mut self, member: &str, resources: &[&str]) -> &mut Self {
        let node = Node {
            free: resources.iter().map(|name| ((*name).to_owned(), 8000)).collect(),
            is_declared: true,
            ..Node::default()
        };
        let add = |inventory: &mut rayfleet_planner::Inventory| drop(inventory.nodes.insert("pool".into(), node));
        self.fleet.capacity.update_inventory(&member.into(), add);
        self
    }

    fn stay_unschedulable(&mut self, member: &str, seconds: u64) -> &mut Self {
        self.report_fault(member, FaultKind::Unschedulable).wait(seconds)
    }
}

#[test]
fn a_copy_waits_for_nodes_in_each_member_once_and_then_stays() {
    let mut world = without_gpus(json!({}));
    world
        .settle()
        .stay_unschedulable("a", 899)
        .expect(&["a active Starting 100/0"]);
    world.expect_condition(
        "Placed",
        "false NoRoom: 0 of 1 copies: a copy waits for nodes in a: 0 of the 1",
    );
    world.wait(1).stay_unschedulable("b", 900).confirm_removal("b");
    let before = world.stay_unschedulable("c", 0).plan.clone();
    assert_eq!(world.wait(86_400).plan, before);
}

#[test]
fn a_relocation_that_finds_nodes_nowhere_comes_to_rest() {
    let mut world = World::running(json!({"rollout": {"strategy": "Relocate"}}));
    for member in ["b", "c", "d", "e", "f"] {
        world.add_member(member, member);
        world.set_nodes(member, &[0]);
    }
    world.add_revision().settle();
    for member in ["b", "c", "d"] {
        world.stay_unschedulable(member, 900).confirm_removal(member);
    }
    world
        .stay_unschedulable("e", 86_400)
        .expect(&["a active Serving 100/100", "e standby Starting 100/0"]);
}

#[test]
fn a_waiting_copy_goes_to_a_member_that_gains_room_unless_its_own_has() {
    let mut world = without_gpus(json!({}));
    world.settle().stay_unschedulable("a", 10).set_nodes("c", &[1]).settle();
    world
        .start("c")
        .confirm_removal("a")
        .expect(&["c active Serving 100/100"]);

    let mut world = without_gpus(json!({}));
    world
        .settle()
        .stay_unschedulable("a", 300)
        .set_nodes("a", &[1])
        .set_nodes("c", &[1]);
    world.settle().expect(&["a active Starting 100/0"]);
}

#[test]
fn a_declared_pool_counts_as_room_and_is_given_time() {
    let mut world = without_gpus(json!({}));
    world.requirements().groups[0]
        .requests
        .insert("example.com/nic".into(), 1000);
    world
        .declare_pool("a", &["cpu"])
        .declare_pool("b", &[GPU])
        .declare_pool("c", &[]);
    world
        .settle()
        .stay_unschedulable("b", 899)
        .expect(&["b active Starting 100/0"]);
    world.start("b").simulate_loss(&["b"]);
    world.expect_condition(
        "Protected",
        "true ColdFailover: if b were lost, a new copy would start in c, which takes about 14m",
    );
}

#[test]
fn a_standby_that_waits_for_nodes_protects_nothing_and_holds_up_no_rollout() {
    let mut world = without_gpus(hot());
    world
        .set_nodes("b", &[1])
        .settle()
        .start("b")
        .stay_unschedulable("a", 0);
    world.expect_condition("Protected", "false NoRoom");
    world
        .add_restarting_revision()
        .settle()
        .expect_revisions(&[2, 2])
        .start("b")
        .wait(30);
    assert_eq!(world.plan.revisions.good, Some(world.desired().revision));
}

#[test]
fn cost_decides_after_preference() {
    let mut world = World::new(json!({"placement": {"prefer": ["a"], "standby": {"count": 1}}}));
    for (member, cost) in [("a", "9"), ("b", "2.5"), ("c", "2.25")] {
        world.change_member(member, |it| drop(it.labels.insert(COST_LABEL.into(), cost.into())));
    }
    world
        .settle()
        .expect(&["a active Starting 100/0", "c standby Starting 0/0"]);
}
