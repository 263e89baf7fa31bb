use std::sync::{Arc, LazyLock};

use rand::{SeedableRng, rngs::StdRng};
use rayfleet_probe::Health;
use rayfleet_proto::Tier::{self, LastResort, Primary, Standby};

use super::{
    Balancer, Candidate,
    CopyState::{self, *},
    Eligibility, Load, Locality, RAMP_UP_TIME, Signals,
};
use crate::{message::RequestKind, routing::RequestAttributes};

pub static MEMBERS: LazyLock<[Arc<str>; 3]> = LazyLock::new(|| ["a", "b", "c"].map(Arc::from));
pub const GET: RequestAttributes = RequestAttributes {
    kind: RequestKind::Http,
    is_replayable: true,
    is_retryable: true,
    affinity: None,
    revision: None,
};

/// Idle copies of equal weight, each in a region with its member's name.
pub fn candidates(copies: impl IntoIterator<Item = (Tier, CopyState)>) -> Vec<Candidate<'static>> {
    let candidate = |((tier, state), member): (_, &'static Arc<str>)| Candidate {
        member,
        state,
        tier,
        overflow_rank: 0,
        region: member,
        weight: 1,
        has_grpc_port: false,
        revision: 1,
        load: Load::default(),
    };
    copies.into_iter().zip(MEMBERS.iter()).map(candidate).collect()
}

fn choose(candidates: &[Candidate<'_>], request: RequestAttributes, first: Eligibility) -> Option<usize> {
    let eligibility = |candidate: &Candidate<'_>| {
        if *candidate.member == MEMBERS[0] {
            first
        } else {
            Eligibility::Preferred
        }
    };
    Balancer {
        candidates,
        locality: None,
    }
    .choose(&request, eligibility, &mut StdRng::seed_from_u64(1))
}

/// Each candidate's share of many choices, rounded to a multiple of 5%.
fn shares(candidates: &[Candidate<'_>], locality: Option<Locality<'_>>) -> Vec<usize> {
    let balancer = Balancer { candidates, locality };
    let mut rng = StdRng::seed_from_u64(1);
    let mut counts = vec![0; candidates.len()];
    for _ in 0..10_000 {
        counts[balancer.choose(&GET, |_| Eligibility::Preferred, &mut rng).unwrap()] += 1;
    }
    counts.iter().map(|count| (count + 250) / 500 * 5).collect()
}

#[test]
fn the_worst_signal_decides_the_state() {
    let answering = || Signals {
        probe: Health::Healthy,
        ..Signals::default()
    };
    let suspect = || Signals {
        is_ejected: true,
        is_doubted: true,
        ..answering()
    };
    for (signals, state) in [
        (answering(), Healthy),
        (Signals::default(), Unprobed),
        (
            Signals {
                is_doubted: true,
                ..answering()
            },
            Doubted,
        ),
        (suspect(), Ejected),
        (
            Signals {
                probe: Health::Unknown,
                ..suspect()
            },
            Ejected,
        ),
        (
            Signals {
                probe: Health::Degraded,
                ..suspect()
            },
            Slow,
        ),
        (
            Signals {
                probe: Health::Degraded,
                probe_got_error: true,
                ..suspect()
            },
            Erroring,
        ),
        (
            Signals {
                probe: Health::Refusing,
                ..suspect()
            },
            Down,
        ),
        (
            Signals {
                probe: Health::Unreachable,
                ..suspect()
            },
            Down,
        ),
        (
            Signals {
                is_asleep: true,
                ..answering()
            },
            Asleep,
        ),
    ] {
        assert_eq!(CopyState::from(signals), state);
    }
}

#[test]
fn the_state_decides_before_the_tier() {
    for (copies, chosen) in [
        ([(Standby, Healthy), (Primary, Healthy)], Some(1)),
        ([(LastResort, Doubted), (Standby, Healthy)], Some(1)),
        ([(Primary, Slow), (LastResort, Doubted)], Some(0)),
        ([(Primary, Erroring), (LastResort, Doubted)], Some(1)),
        ([(Primary, Outlier), (Standby, Slow)], Some(1)),
        ([(Primary, Outlier), (Standby, Down)], Some(0)),
        ([(Primary, Slow), (Standby, Unprobed)], Some(1)),
        ([(Primary, Ejected), (Standby, Slow)], Some(0)),
        ([(Primary, Erroring), (Standby, Down)], Some(0)),
        ([(Primary, Slow), (Tier::Asleep, Asleep)], Some(0)),
        ([(Primary, Erroring), (Tier::Asleep, Asleep)], None),
        ([(Primary, Down), (Standby, Down)], None),
    ] {
        assert_eq!(
            choose(&candidates(copies), GET, Eligibility::Preferred),
            chosen,
            "{copies:?}"
        );
    }
}

#[test]
fn an_avoided_copy_still_beats_one_in_a_worse_state() {
    let with_standby = |state| candidates([(Primary, Healthy), (Standby, state)]);
    assert_eq!(choose(&with_standby(Healthy), GET, Eligibility::Avoided), Some(1));
    assert_eq!(choose(&with_standby(Slow), GET, Eligibility::Avoided), Some(0));
    assert_eq!(choose(&with_standby(Slow), GET, Eligibility::Excluded), Some(1));
}

#[test]
fn a_grpc_call_goes_only_to_a_copy_with_a_grpc_port() {
    let call = RequestAttributes {
        kind: RequestKind::Grpc,
        ..GET
    };
    let mut copies = candidates([(Primary, Healthy), (Standby, Healthy)]);
    assert_eq!(choose(&copies, call, Eligibility::Preferred), None);
    copies[1].has_grpc_port = true;
    assert_eq!(choose(&copies, call, Eligibility::Preferred), Some(1));
}

#[test]
fn weights_decide_unless_the_gateways_region_has_a_copy() {
    let mut copies = candidates([(Primary, Healthy); 3]);
    for (copy, weight) in copies.iter_mut().zip([10, 60, 30]) {
        copy.weight = weight;
    }
    let in_region = |region| Some(Locality { region, spill_above: 2 });
    assert_eq!(shares(&copies, None), [10, 60, 30]);
    assert_eq!(shares(&copies, in_region("elsewhere")), [10, 60, 30]);
    assert_eq!(shares(&copies, in_region("a")), [100, 0, 0]);

    // A full region spills to the copy with the least load for its weight, unless that one is full.
    for copy in &mut copies {
        copy.load.in_flight = 2;
    }
    assert_eq!(shares(&copies, in_region("a")), [0, 100, 0]);
    copies[1].load.limit = Some(2);
    assert_eq!(shares(&copies, in_region("a")), [0, 0, 100]);
}

#[test]
fn a_recovered_copy_ramps_up_only_if_another_can_stand_in() {
    for (other, expected) in [(Standby, [30, 70]), (LastResort, [100, 0])] {
        let mut copies = candidates([(Primary, Healthy), (other, Healthy)]);
        copies[0].load.since_recovery = Some(RAMP_UP_TIME * 3 / 10);
        assert_eq!(shares(&copies, None), expected);
    }
}

#[test]
fn a_suspect_shares_its_traffic_evenly_with_the_next_copy() {
    for (other, expected) in [(Healthy, [50, 50]), (Suspect, [100, 0]), (Slow, [100, 0])] {
        assert_eq!(
            shares(&candidates([(Primary, Suspect), (Standby, other)]), None),
            expected,
            "{other:?}"
        );
    }
}

#[test]
fn overflow_goes_to_a_standby_with_room_and_else_to_the_shortest_queue() {
    for (tier, in_flight, chosen) in [
        (Standby, [9, 0], 0),
        (Standby, [10, 0], 1),
        (Standby, [10, 5], 0),
        (Standby, [20, 5], 1),
        (LastResort, [20, 0], 0),
    ] {
        let mut copies = candidates([(Primary, Healthy), (tier, Healthy)]);
        for ((copy, in_flight), limit) in copies.iter_mut().zip(in_flight).zip([10, 5]) {
            copy.load.in_flight = in_flight;
            copy.load.limit = Some(limit);
        }
        assert_eq!(
            choose(&copies, GET, Eligibility::Preferred),
            Some(chosen),
            "{tier:?} {in_flight:?}"
        );
    }
}

#[test]
fn affinity_follows_the_weights_moves_only_a_lost_copys_share_and_yields_to_load() {
    let choices = |candidates: &[Candidate<'_>]| -> Vec<_> {
        let request = |affinity| RequestAttributes {
            affinity: Some(affinity),
            ..GET
        };
        (0..4000)
            .map(|it| choose(candidates, request(it), Eligibility::Preferred).unwrap())
            .collect()
    };
    let mut copies = candidates([(Primary, Healthy); 3]);
    copies[2].weight = 2;
    let before = choices(&copies);
    let percent = |index| (before.iter().filter(|it| **it == index).count() + 100) / 200 * 5;
    assert_eq!([0, 1, 2].map(percent), [25, 25, 50]);

    let has_moved_only_first =
        |after: Vec<usize>| before.iter().zip(after).all(|(old, new)| (*old == new) == (*old != 0));
    copies[0].load.in_flight = 8;
    assert_eq!(choices(&copies), before);
    copies[0].load.in_flight = 12;
    assert!(has_moved_only_first(choices(&copies)));
    copies[0].load.in_flight = 0;
    copies[0].state = Down;
    assert!(has_moved_only_first(choices(&copies)));
}

#[test]
fn overflow_copies_are_filled_in_their_order() {
    let mut copies = candidates([(Primary, Healthy), (Standby, Healthy), (Standby, Healthy)]);
    copies[1].overflow_rank = 2;
    copies[2].overflow_rank = 1;
    for index in [0, 2, 1] {
        assert_eq!(choose(&copies, GET, Eligibility::Preferred), Some(index));
        copies[index].load.limit = Some(0);
    }
}
