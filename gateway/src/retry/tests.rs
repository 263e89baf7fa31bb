//! Each test is a table. A row has the time in milliseconds, the event, the copies' states, the action that must
//! follow, and when the timer must then be due.

use std::{
    cell::Cell,
    sync::{Arc, LazyLock},
    time::Duration,
};

use rand::{SeedableRng, rngs::StdRng};
use rayfleet_proto::Tier;
use rayfleet_reasons::gateway::GatewayError::*;

use super::{
    Action::{self, *},
    Event::{self, *},
    Failure::{self, *},
    Outlook, Retry, Snapshot, WaitFor,
};
use crate::{
    balance::{
        Balancer, Candidate,
        CopyState::{self, *},
        tests::{GET, MEMBERS, candidates},
    },
    message::RequestKind,
    routing::RequestAttributes,
};

const POST: RequestAttributes = RequestAttributes {
    is_retryable: false,
    ..GET
};
const UPLOAD: RequestAttributes = RequestAttributes {
    is_replayable: false,
    ..POST
};
/// Different tiers, so that the first usable copy is always the one chosen.
const TIERS: [Tier; 3] = [Tier::Primary, Tier::Standby, Tier::Asleep];

type Row = (u64, Event, &'static [CopyState], Action, Option<u64>);

struct Table {
    retry: Retry,
    hold: Duration,
    budget: Cell<u32>,
    /// Changes the candidates from those of [`TIERS`], which all run one revision.
    edit: fn(&mut [Candidate<'static>]),
}

fn table(request: RequestAttributes) -> Table {
    Table {
        retry: Retry::new(request, None),
        hold: Duration::from_secs(5),
        budget: Cell::new(10),
        edit: |_| {},
    }
}

fn failed(copy: usize, failure: Failure) -> Event {
    AttemptFailed {
        member: MEMBERS[copy].clone(),
        failure,
    }
}

fn outlook(state: CopyState) -> Outlook {
    match state {
        Healthy | Suspect | Outlier | Unprobed | Ejected | Asleep => Outlook::Good,
        Doubted => Outlook::Doubted,
        Slow | Erroring => Outlook::Degraded,
        Down => Outlook::Down,
    }
}

impl Table {
    #[track_caller]
    fn check(&mut self, rows: &[Row]) -> &mut Self {
        for (millis, event, states, action, timer) in rows {
            let mut candidates = candidates(TIERS.into_iter().zip(states.iter().copied()));
            (self.edit)(&mut candidates);
            let outlooks: Vec<_> = candidates
                .iter()
                .map(|copy| (&**copy.member, outlook(copy.state)))
                .collect();
            let snapshot = Snapshot {
                now: Duration::from_millis(*millis),
                hold: self.hold,
                balancer: Balancer {
                    candidates: &candidates,
                    locality: None,
                },
                outlooks: &outlooks,
                withdraw_retry: &|_| self.budget.replace(self.budget.get().saturating_sub(1)) > 0,
            };
            let actual = self
                .retry
                .handle(event.clone(), &snapshot, &mut StdRng::seed_from_u64(1));
            assert_eq!(actual, *action, "{event:?} at {millis} ms");
            if !matches!(actual, Fail(_) | PassOnError) {
                assert_eq!(
                    self.retry.timer(),
                    timer.map(Duration::from_millis),
                    "{event:?} at {millis} ms"
                );
            }
        }
        self
    }
}

#[test]
fn what_follows_a_failure_depends_on_whether_the_copy_may_have_acted() {
    for (request, failure, action, deliveries) in [
        (GET, NotSent, Send(1), 1),
        (GET, Refused, Send(1), 1),
        (GET, Lost, Send(1), 2),
        (POST, NotSent, Send(1), 1),
        (POST, Refused, Send(1), 1),
        (POST, Lost, Fail(CopyLost), 1),
        (UPLOAD, NotSent, Send(1), 1),
        (UPLOAD, Refused, Fail(CopyLost), 1),
        (UPLOAD, ClientBody, Fail(IncompleteBody), 1),
    ] {
        let mut table = table(request);
        table.check(&[
            (0, Arrived, &[Healthy, Healthy], Send(0), None),
            (10, failed(0, failure), &[Healthy, Healthy], action, Some(1010)),
        ]);
        assert_eq!(table.retry.deliveries(), deliveries, "{failure:?}");
    }
}

#[test]
fn a_request_goes_to_untried_copies_first_and_is_delivered_three_times_at_most() {
    table(GET).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (10, failed(0, Lost), &[Healthy; 3], Send(1), Some(1010)),
        (1010, TimerFired, &[Healthy; 3], Wait(WaitFor::Answer), None),
        (2000, failed(1, Lost), &[Healthy; 3], Send(2), Some(3000)),
        (2010, failed(2, Lost), &[Healthy; 3], Fail(CopyLost), None),
    ]);
}

#[test]
fn the_only_copy_gets_a_lost_request_again_after_a_cooldown() {
    table(GET).check(&[
        (0, Arrived, &[Healthy], Send(0), None),
        (10, failed(0, Lost), &[Healthy], Wait(WaitFor::Copy), Some(1010)),
        (1010, TimerFired, &[Healthy], Wait(WaitFor::Turn), Some(5010)),
        (1010, TurnReached, &[Healthy], Send(0), None),
    ]);
}

#[test]
fn a_request_is_held_until_the_hold_ends() {
    table(POST).check(&[
        (0, Arrived, &[], Wait(WaitFor::Copy), Some(5000)),
        (3000, RouteChanged, &[Down, Asleep], Wait(WaitFor::Copy), Some(5000)),
        (5000, TimerFired, &[Down, Asleep], Fail(NoCopyServing), None),
    ]);
    Table {
        hold: Duration::ZERO,
        ..table(POST)
    }
    .check(&[(0, Arrived, &[Down], Fail(NoCopyServing), None)]);
}

#[test]
fn a_held_request_needs_a_new_turn_if_its_copy_went_down_meanwhile() {
    table(POST).check(&[
        (0, Arrived, &[Down], Wait(WaitFor::Copy), Some(5000)),
        (100, RouteChanged, &[Healthy], Wait(WaitFor::Turn), Some(5000)),
        (200, TurnReached, &[Down], Wait(WaitFor::Copy), Some(5000)),
        (300, RouteChanged, &[Healthy], Wait(WaitFor::Turn), Some(5000)),
        (400, TurnReached, &[Healthy], Send(0), None),
    ]);
}

#[test]
fn a_loss_starts_a_new_hold_which_ends_as_copy_lost() {
    table(GET).check(&[
        (0, Arrived, &[Down], Wait(WaitFor::Copy), Some(5000)),
        (100, RouteChanged, &[Healthy], Wait(WaitFor::Turn), Some(5000)),
        (100, TurnReached, &[Healthy], Send(0), None),
        (9000, failed(0, Lost), &[Down], Wait(WaitFor::Copy), Some(10_000)),
        (10_000, TimerFired, &[Down], Wait(WaitFor::Copy), Some(14_000)),
        (14_000, TimerFired, &[Down], Fail(CopyLost), None),
    ]);
}

#[test]
fn copies_that_look_healthy_but_take_no_connection_do_not_keep_a_request_for_ever() {
    Table {
        hold: Duration::ZERO,
        ..table(POST)
    }
    .check(&[
        (0, Arrived, &[Healthy, Healthy], Send(0), None),
        (1500, failed(0, NotSent), &[Healthy, Healthy], Send(1), Some(2500)),
        (3000, failed(1, NotSent), &[Healthy, Healthy], Fail(NoCopyServing), None),
    ]);
}

#[test]
fn a_request_is_hedged_only_if_it_is_retryable_and_another_copy_looks_better() {
    let wait = Wait(WaitFor::Answer);
    let rows: [(_, &[CopyState], _); 9] = [
        (GET, &[Down, Healthy], Hedge(1)),
        (GET, &[Doubted, Healthy], Hedge(1)),
        (GET, &[Down, Doubted], Hedge(1)),
        (GET, &[Slow, Healthy], Wait(WaitFor::HedgeSlot)),
        (GET, &[Healthy, Healthy], wait),
        (GET, &[Doubted, Doubted], wait),
        (GET, &[Down, Slow], wait),
        (GET, &[Down, Unprobed], wait),
        (POST, &[Down, Healthy], wait),
    ];
    for (request, states, action) in rows {
        table(request).check(&[
            (0, Arrived, &[Healthy, Healthy], Send(0), None),
            (10, RouteChanged, states, action, None),
        ]);
    }
}

#[test]
fn a_hedge_slot_is_kept_only_while_two_attempts_are_in_flight() {
    let mut table = table(GET);
    table.check(&[
        (0, Arrived, &[Healthy, Healthy], Send(0), None),
        (10, RouteChanged, &[Slow, Healthy], Wait(WaitFor::HedgeSlot), None),
        (20, HedgeSlotAcquired, &[Slow, Healthy], Hedge(1), None),
        (30, RouteChanged, &[Slow, Healthy], Wait(WaitFor::Answer), None),
    ]);
    assert!(table.retry.has_hedge_slot());
    table.check(&[(40, failed(1, Lost), &[Slow, Healthy], Wait(WaitFor::Answer), Some(1040))]);
    assert!(!table.retry.has_hedge_slot());
}

#[test]
fn hedges_count_as_deliveries() {
    table(GET).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (10, failed(0, Lost), &[Healthy; 3], Send(1), Some(1010)),
        (20, RouteChanged, &[Healthy, Down, Healthy], Hedge(2), Some(1010)),
        (2000, RouteChanged, &[Healthy, Down, Down], Wait(WaitFor::Answer), None),
    ]);
}

#[test]
fn a_retry_waits_for_the_budget_unless_its_copy_is_down() {
    let until_denied = || {
        let mut table = Table {
            budget: Cell::new(0),
            ..table(GET)
        };
        table.check(&[
            (0, Arrived, &[Healthy, Healthy], Send(0), None),
            (10, failed(0, Lost), &[Healthy, Healthy], Wait(WaitFor::Copy), Some(210)),
            (210, TimerFired, &[Healthy, Healthy], Wait(WaitFor::Copy), Some(410)),
        ]);
        table
    };
    until_denied().check(&[(5010, TimerFired, &[Healthy, Healthy], Fail(CopyLost), None)]);
    until_denied().check(&[
        (300, RouteChanged, &[Down, Healthy], Wait(WaitFor::Turn), Some(1010)),
        (300, TurnReached, &[Down, Healthy], Send(1), Some(1010)),
    ]);

    let mut refilled = until_denied();
    refilled.budget.set(2);
    refilled.check(&[
        (410, TimerFired, &[Healthy, Healthy], Wait(WaitFor::Turn), Some(1010)),
        (410, TurnReached, &[Healthy, Healthy], Send(1), Some(1010)),
    ]);
    assert_eq!(refilled.budget.get(), 1);
}

#[test]
fn a_grpc_call_fails_at_once_if_there_are_copies_and_none_has_the_port() {
    table(RequestAttributes {
        kind: RequestKind::Grpc,
        ..POST
    })
    .check(&[(0, Arrived, &[], Wait(WaitFor::Copy), Some(5000))])
    .check(&[(10, RouteChanged, &[Healthy], Fail(NoGrpcPort), None)]);
}

const SHED: Failure = Shed { may_have_run: false };
const DIED: Failure = ReplicaDied { is_innocent: false };

#[test]
fn what_follows_an_error_depends_on_whether_the_request_may_run_twice() {
    let may_have_run = Shed { may_have_run: true };
    for (request, failure, action) in [
        (GET, ServerError, Send(1)),
        (GET, TimedOut, Send(1)),
        (GET, may_have_run, Send(1)),
        (POST, SHED, Send(1)),
        (POST, may_have_run, PassOnError),
        (POST, ServerError, PassOnError),
        (POST, DIED, PassOnError),
        (POST, TimedOut, Fail(ResponseTimeout)),
        (UPLOAD, SHED, PassOnError),
    ] {
        table(request).check(&[
            (0, Arrived, &[Healthy, Healthy], Send(0), None),
            (10, failed(0, failure), &[Healthy, Healthy], action, None),
        ]);
    }
}

#[test]
fn an_error_is_passed_on_at_once_unless_another_copy_is_likely_to_do_better() {
    let others: [&[CopyState]; 5] = [
        &[Healthy],
        &[Healthy, Down],
        &[Healthy, Doubted],
        &[Healthy, Outlier],
        &[Healthy, Asleep],
    ];
    for states in others {
        for failure in [ServerError, SHED] {
            table(GET).check(&[
                (0, Arrived, states, Send(0), None),
                (10, failed(0, failure), states, PassOnError, None),
            ]);
        }
    }
    Table {
        budget: Cell::new(0),
        ..table(GET)
    }
    .check(&[
        (0, Arrived, &[Healthy; 2], Send(0), None),
        (10, failed(0, ServerError), &[Healthy; 2], PassOnError, None),
    ]);
}

#[test]
fn a_shed_request_tries_every_copy_but_an_error_only_one_more() {
    table(POST).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (1, failed(0, SHED), &[Healthy; 3], Send(1), None),
        (2, failed(1, SHED), &[Healthy; 3], Send(2), None),
        (3, failed(2, SHED), &[Healthy; 3], PassOnError, None),
    ]);
    table(GET).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (1, failed(0, ServerError), &[Healthy, Suspect, Healthy], Send(2), None),
        (2, failed(2, ServerError), &[Healthy; 3], PassOnError, None),
    ]);
}

#[test]
fn a_last_resort_takes_a_request_after_an_error_but_not_after_a_refusal() {
    for (failure, action) in [(ServerError, Send(1)), (TimedOut, Send(1)), (SHED, PassOnError)] {
        Table {
            edit: |copies| copies[1].tier = Tier::LastResort,
            ..table(GET)
        }
        .check(&[
            (0, Arrived, &[Healthy; 2], Send(0), None),
            (1, failed(0, failure), &[Healthy; 2], action, None),
        ]);
    }
}

#[test]
fn errors_from_both_rayclusters_of_a_member_leave_a_request_to_another_member() {
    static NEW_CLUSTER: LazyLock<Arc<str>> = LazyLock::new(|| format!("{}/new", MEMBERS[0]).into());
    let second_error = AttemptFailed {
        member: NEW_CLUSTER.clone(),
        failure: ServerError,
    };
    Table {
        edit: |copies| copies[1].member = &NEW_CLUSTER,
        ..table(GET)
    }
    .check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (1, failed(0, ServerError), &[Healthy; 3], Send(1), None),
        (2, second_error, &[Healthy; 3], Send(2), None),
        (3, failed(2, ServerError), &[Healthy; 3], PassOnError, None),
    ]);
}

#[test]
fn two_errors_from_one_revision_leave_a_request_to_another_revision() {
    let cases = [
        (
            Table {
                edit: |copies| copies[2].revision = 2,
                ..table(GET)
            },
            Send(2),
        ),
        (
            Table {
                edit: |copies| copies[1].revision = 2,
                ..table(GET)
            },
            PassOnError,
        ),
    ];
    for (mut table, action) in cases {
        table.check(&[
            (0, Arrived, &[Healthy; 3], Send(0), None),
            (1, failed(0, ServerError), &[Healthy; 3], Send(1), None),
            (2, failed(1, ServerError), &[Healthy; 3], action, None),
        ]);
    }
}

#[test]
fn a_refusal_from_before_a_loss_is_not_the_answer() {
    table(POST).check(&[
        (0, Arrived, &[Healthy; 2], Send(0), None),
        (1, failed(0, SHED), &[Healthy; 2], Send(1), None),
        (900, failed(1, Lost), &[Healthy, Down], Fail(CopyLost), None),
    ]);
    table(GET).check(&[
        (0, Arrived, &[Healthy; 2], Send(0), None),
        (1, failed(0, SHED), &[Healthy; 2], Send(1), None),
        (900, failed(1, Lost), &[Healthy, Down], Send(0), Some(1900)),
    ]);
}

#[test]
fn an_error_never_beats_an_answer_that_may_still_come() {
    for failure in [SHED, ServerError, TimedOut] {
        table(GET).check(&[
            (0, Arrived, &[Healthy, Healthy], Send(0), None),
            (10, RouteChanged, &[Down, Healthy], Hedge(1), None),
            (20, failed(1, failure), &[Down, Healthy], Wait(WaitFor::Answer), None),
            (5000, RouteChanged, &[Down, Healthy], Wait(WaitFor::Answer), None),
        ]);
    }
}

#[test]
fn a_request_that_may_have_killed_a_replica_waits_its_turn_and_reaches_only_one_more() {
    table(GET).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (
            10,
            failed(0, DIED),
            &[Healthy; 3],
            Wait(WaitFor::TurnAfterDeath),
            Some(1010),
        ),
        (20, TurnReached, &[Healthy; 3], Send(1), Some(1010)),
        (
            2000,
            RouteChanged,
            &[Healthy, Doubted, Healthy],
            Wait(WaitFor::Answer),
            None,
        ),
        (2010, failed(1, DIED), &[Healthy; 3], PassOnError, None),
    ]);
    let innocent = ReplicaDied { is_innocent: true };
    table(GET).check(&[
        (0, Arrived, &[Healthy; 3], Send(0), None),
        (10, failed(0, innocent), &[Healthy; 3], Send(1), Some(1010)),
        (20, failed(1, innocent), &[Healthy; 3], Send(2), Some(1010)),
    ]);
}

#[test]
fn after_a_death_a_full_standby_does_not_end_the_request_while_its_own_copy_has_other_replicas() {
    table(GET).check(&[
        (0, Arrived, &[Healthy; 2], Send(0), None),
        (
            10,
            failed(0, DIED),
            &[Healthy; 2],
            Wait(WaitFor::TurnAfterDeath),
            Some(1010),
        ),
        (10, TurnReached, &[Healthy; 2], Send(1), Some(1010)),
        (20, failed(1, SHED), &[Healthy; 2], Wait(WaitFor::Copy), Some(1010)),
        (1010, TimerFired, &[Healthy; 2], Wait(WaitFor::Turn), Some(5020)),
        (1010, TurnReached, &[Healthy; 2], Send(0), None),
    ]);
}

#[test]
fn a_trial_goes_to_the_outlier_and_then_to_another_copy() {
    Table {
        retry: Retry::new(GET, Some(MEMBERS[0].clone())),
        ..table(GET)
    }
    .check(&[
        (0, Arrived, &[Outlier, Healthy], Send(0), None),
        (10, failed(0, ServerError), &[Outlier, Healthy], Send(1), None),
    ]);
}
