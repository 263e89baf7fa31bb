//! Whatever happens in whatever order, the rules hold at each step, and the service ends up as it was asked for.

use proptest::{prelude::*, test_runner::RngSeed};
use rayfleet_planner::{Phase, Plan, Role, Verdict};
use serde_json::json;

use crate::world::World;

const MEMBERS: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Clone, Debug)]
enum Step {
    Kill,
    Silence,
    FailProbes,
    Revive,
    Obey,
    NewRevision,
    ToggleGateways,
    Wait(u64),
}

fn step() -> impl Strategy<Value = (Step, usize)> {
    use Step::*;
    let steps = vec![
        Kill,
        Silence,
        FailProbes,
        Revive,
        Revive,
        Obey,
        Obey,
        Obey,
        NewRevision,
        ToggleGateways,
        Wait(5),
        Wait(400),
    ];
    (proptest::sample::select(steps), 0..MEMBERS.len())
}

fn obey(world: &mut World, member: &str) {
    world.revive(member);
    match world.plan.copies.get(member) {
        Some(copy) if copy.removing => world.confirm_removal(member),
        Some(_) => world.start(member),
        None => world,
    };
}

fn check_rules(before: &Plan, world: &World) {
    let (copies, verdicts) = (&world.plan.copies, &world.outcome().verdicts);
    let total: u32 = copies.values().map(|copy| copy.weight).sum();
    assert!(
        total == 100 || (total == 0 && !verdicts.iter().any(|(member, it)| it.answers() && !copies[member].removing)),
        "{copies:#?}"
    );
    for (member, copy) in copies {
        assert!(copy.weight == 0 || (verdicts[member] != Verdict::Lost && copy.route().is_some()), "{copies:#?}");
        if copy.removing && before.copies.get(member).is_none_or(|copy| !copy.removing) {
            let serving = copies
                .iter()
                .filter(|(member, copy)| copy.role == Role::Active && verdicts[*member] == Verdict::Serving);
            assert_eq!(serving.count(), usize::from(world.spec.placement.active), "{copies:#?}");
            assert!(world.observed.route_acknowledged);
        }
    }
    assert!(before.copies.iter().all(|(member, copy)| copy.removing || copies.contains_key(member)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_sequence_of_faults_keeps_the_rules_and_heals(
        active in 1..=2usize,
        standbys in 0..=1usize,
        percent in proptest::sample::select(vec![0, 30, 100]),
        failback in proptest::sample::select(vec!["Automatic", "Never"]),
        steps in proptest::collection::vec(step(), 0..40),
    ) {
        let placement = json!({"active": active, "standby": {"count": standbys, "capacityPercent": percent}});
        let mut world = World::running(json!({"placement": placement, "failover": {"failback": failback}}));
        world.add_member("d", "d");
        for (step, member) in steps {
            let (before, member) = (world.plan.clone(), MEMBERS[member]);
            match step {
                Step::Kill => _ = world.kill(member),
                Step::Silence => _ = world.silence(member),
                Step::FailProbes => _ = world.fail_probes(member),
                Step::Revive => _ = world.revive(member),
                Step::Obey if world.plan.copies.get(member).is_some_and(|copy| copy.removing) => _ = world.confirm_removal(member),
                Step::Obey if world.plan.copies.contains_key(member) => _ = world.start(member),
                Step::Obey => {}
                Step::NewRevision => world.revision += 1,
                Step::ToggleGateways => world.observed.route_acknowledged ^= true,
                Step::Wait(seconds) => _ = world.wait(seconds),
            }
            world.settle();
            check_rules(&before, &world);
        }

        world.observed.route_acknowledged = true;
        for _ in 0..8 {
            MEMBERS.iter().for_each(|member| obey(&mut world, member));
            world.wait(400);
        }
        prop_assert_eq!(world.outcome().summary.phase, Phase::Healthy, "{:#?}", world.plan);
        let mut shape: Vec<_> = world.plan.copies.values().map(|copy| (copy.role, copy.capacity_percent, copy.weight > 0)).collect();
        shape.sort();
        prop_assert_eq!(shape, [vec![(Role::Active, 100, true); active], vec![(Role::Standby, percent, false); standbys]].concat());
    }
}
