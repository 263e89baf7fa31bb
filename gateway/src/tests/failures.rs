//! What becomes of a request when its copy fails.

use std::{sync::atomic::Ordering, time::Duration};

use rayfleet_probe::Health;
use rayfleet_proto::{Route, ServiceRef, StreamRoutesResponse, Tier};

use super::{
    harness::{Gateway, advance_time, outcome, read_rest, read_through, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::{
    balance::CopyState,
    routing::{MAX_HEDGES, MIN_RETRIES_PER_MINUTE},
    upstream::EJECTION_THRESHOLD,
};

const MAX_REPLAY_BYTES: usize = 8 << 20;
const KEY: [(&str, &str); 1] = [("idempotency-key", "1")];

#[tokio::test]
async fn a_lost_request_is_sent_again_only_if_that_is_safe() {
    for fault in [Reset, BreakOff, BreakOffChunks] {
        let (first, second) = (MockCopy::start(fault).await, MockCopy::start(Echo).await);
        let gateway = Gateway::start(route(&[&first, &second])).await;
        let failure = if fault == Reset { "502 CopyLost" } else { "cut" };
        assert_eq!(gateway.outcome_of(request("POST", &[], "pay")).await, failure);
        assert_eq!((first.count(), second.count()), (1, 0));

        assert_eq!(gateway.outcome_of(request("PUT", &[], "set")).await, "200 1");
        assert_eq!(gateway.outcome_of(request("POST", &KEY, "pay")).await, "200 1");
        gateway.set(Route {
            retry_always: true,
            ..route(&[&first, &second])
        });
        assert_eq!(gateway.outcome_of(request("POST", &[], "infer")).await, "200 1");
        assert_eq!((first.count(), second.count()), (4, 3));
    }
}

#[tokio::test]
async fn a_request_that_could_not_connect_is_always_sent_again_however_large() {
    let (mut first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    first.listening.abort();
    (&mut first.listening).await.unwrap_err();
    let body = vec![7; MAX_REPLAY_BYTES + 1];
    let response = gateway.send(request("POST", &[], body.clone())).await.unwrap().unwrap();
    assert!(response.status().is_success() && *response.body() == body);
}

#[tokio::test]
async fn a_body_that_is_too_large_to_keep_is_sent_once() {
    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(
        gateway.outcome_of(request("PUT", &[], vec![7; MAX_REPLAY_BYTES])).await,
        "200 1"
    );
    assert_eq!(
        gateway
            .outcome_of(request("PUT", &[], vec![7; MAX_REPLAY_BYTES + 1]))
            .await,
        "502 CopyLost"
    );
}

#[tokio::test]
async fn a_request_that_breaks_every_copy_is_delivered_three_times_at_most() {
    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Reset).await);
    assert_eq!(
        Gateway::start(route(&[&first, &second]))
            .await
            .outcome_of(request("GET", &[], ""))
            .await,
        "502 CopyLost"
    );
    assert_eq!(first.count() + second.count(), 3);
}

#[tokio::test]
async fn on_a_frozen_copy_a_retryable_request_moves_on_and_another_waits_for_its_answer() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        silence_millis: 1,
        ..route(&[&first, &second])
    })
    .await;
    let (retryable, other) = (
        gateway.send(request("POST", &KEY, "a")),
        gateway.send(request("POST", &[], "b")),
    );
    until(|| first.count() == 2).await;
    first.switch_to(Freeze);
    assert_eq!(outcome(retryable).await, "200 1");
    assert_eq!(gateway.outcome_of(request("POST", &[], "c")).await, "200 1");
    until(|| {
        gateway
            .probe_results()
            .iter()
            .any(|result| !result.answering && result.ever_answered)
    })
    .await;

    first.switch_to(Echo);
    assert_eq!(outcome(other).await, "200 0");
    assert_eq!(second.count(), 2);
}

#[tokio::test]
async fn a_request_on_a_copy_that_stays_silent_is_given_up() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(Route {
        silence_millis: 500,
        ..route(&[&copy])
    })
    .await;
    let sent = gateway.send(request("POST", &[], "pay"));
    until(|| copy.count() == 1).await;
    copy.switch_to(DropConnections);
    assert_eq!(outcome(sent).await, "502 CopyLost");
}

#[tokio::test]
async fn when_every_copy_looks_bad_one_that_takes_connections_is_still_tried() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    copy.switch_to(Freeze);
    until(|| gateway.upstream(0).health() == Health::Degraded).await;
    let sent = gateway.send(request("POST", &[], "try"));
    until(|| copy.count() == 1).await;
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn a_retryable_request_leaves_a_copy_that_passes_its_probes_but_that_the_plan_doubts() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let mut route = route(&[&first, &second]);
    let gateway = Gateway::start(route.clone()).await;
    let sent = gateway.send(request("GET", &[], ""));
    until(|| first.count() == 1).await;
    route.backends[0].set_tier(Tier::LastResort);
    gateway.set(route.clone());
    // One that is only being vacated keeps its requests.
    assert_eq!(
        (gateway.outcome_of(request("GET", &[], "")).await, second.count()),
        ("200 1".into(), 1)
    );
    route.backends[0].doubted = true;
    gateway.set(route);
    assert_eq!(outcome(sent).await, "200 1");
}

#[tokio::test]
async fn a_copy_that_refuses_new_connections_may_finish_what_it_has() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(Route {
        silence_millis: 1,
        ..route(&[&copy])
    })
    .await;
    let sent = gateway.send(request("POST", &[], "pay"));
    until(|| copy.count() == 1).await;
    copy.listening.abort();
    until(|| gateway.probe_results().iter().any(|result| !result.answering)).await;
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn a_request_that_was_held_and_then_outlived_its_hold_is_still_sent_again() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let with_short_hold = |copies| Route {
        hold_millis: 2000,
        ..route(copies)
    };
    let gateway = Gateway::start(with_short_hold(&[])).await;
    let sent = gateway.send_until_held(request("GET", &[], "")).await;
    let both = [&first, &second];
    gateway.set(with_short_hold(&both[..1]));
    until(|| first.count() == 1).await;
    tokio::time::sleep(Duration::from_millis(2000)).await;
    gateway.set(with_short_hold(&both));
    first.switch_to(Reset);
    assert_eq!(outcome(sent).await, "200 1");
}

/// `slows_down` has the first copy look slow, and is called until its requests begin to leave it.
async fn assert_requests_leave_a_few_at_a_time(slows_down: impl Fn(&MockCopy, &Gateway)) {
    let (slow, other) = (MockCopy::start(Hang).await, MockCopy::start(Hang).await);
    let gateway = Gateway::start(route(&[&slow, &other])).await;
    let sent: Vec<_> = (0..3 * MAX_HEDGES)
        .map(|_| gateway.send(request("GET", &[], "")))
        .collect();
    until(|| slow.count() == sent.len()).await;
    until(|| {
        slows_down(&slow, &gateway);
        other.count() >= MAX_HEDGES
    })
    .await;
    // It takes a round trip, in which any others would have been sent too.
    let marker = gateway.send(request("GET", &[("x-marker", "1")], ""));
    until(|| other.received.borrow().iter().any(|head| head.contains("x-marker"))).await;
    assert_eq!(other.count(), MAX_HEDGES + 1);

    other.switch_to(Echo);
    for request in sent.into_iter().chain([marker]) {
        assert_eq!(outcome(request).await, "200 1");
    }
}

#[tokio::test]
async fn requests_leave_a_copy_that_is_only_slow_a_few_at_a_time() {
    assert_requests_leave_a_few_at_a_time(|copy, _| copy.switch_to(Freeze)).await;
}

#[tokio::test]
async fn requests_leave_a_copy_that_has_turned_unready_and_still_answers_a_few_at_a_time() {
    assert_requests_leave_a_few_at_a_time(|copy, gateway| {
        copy.listening.abort();
        gateway.upstream(0).prober.record_answer(tokio::time::Instant::now());
    })
    .await;
}

#[tokio::test]
async fn a_long_response_that_breaks_off_is_replaced_whole_and_its_memory_is_given_back() {
    for fault in [BreakOff, BreakOffChunks] {
        let (first, second) = (MockCopy::start(fault).await, MockCopy::start(Echo).await);
        let gateway = Gateway::start(route(&[&first, &second])).await;
        let body = "x".repeat(1 << 20);
        let response = gateway.send(request("PUT", &[], body.clone())).await.unwrap().unwrap();
        assert!(response.body() == &body && second.count() == 1);
        until(|| gateway.memory_used() == 0).await;
    }
}

#[tokio::test]
async fn a_black_hole_loses_only_the_request_that_must_not_be_sent_twice() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        silence_millis: 1000,
        ..route(&[&first, &second])
    })
    .await;
    let (retryable, payment) = (
        gateway.send(request("POST", &KEY, "a")),
        gateway.send(request("POST", &[], "b")),
    );
    until(|| first.count() == 2).await;
    first.become_black_hole();
    let never_arrives = gateway.send(request("POST", &[], "c"));
    assert_eq!([outcome(retryable).await, outcome(never_arrives).await], ["200 1"; 2]);
    assert_eq!(outcome(payment).await, "502 CopyLost");
    assert_eq!((first.count(), second.count()), (2, 2));
}

#[tokio::test]
async fn an_answer_that_stalls_in_its_body_is_replaced_if_the_client_has_none_of_it_and_else_is_cut() {
    let (first, second) = (MockCopy::start(Stall).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        silence_millis: 500,
        ..route(&[&first, &second])
    })
    .await;
    let mut begun = gateway
        .send_bytes("POST / HTTP/1.1\r\nhost: chat.ml\r\ncontent-length: 10\r\n\r\nhalf\nrest\n")
        .await;
    read_through(&mut begun, "half").await;
    first.switch_to(Hang);
    let retryable = gateway.send(request("PUT", &[], "whole"));
    until(|| first.count() == 2).await;
    first.become_black_hole();
    first.switch_to(Stall);

    assert_eq!(retryable.await.unwrap().unwrap().body(), "whole");
    assert_eq!(read_rest(begun).await, "");
    assert_eq!(
        (second.count(), gateway.proxy.cut_streams.load(Ordering::Relaxed)),
        (1, 1)
    );
}

#[tokio::test]
async fn a_stream_is_passed_on_as_it_comes_and_is_cut_when_its_copy_dies() {
    let (first, second) = (MockCopy::start(Stream).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        silence_millis: 500,
        ..route(&[&first, &second])
    })
    .await;
    let mut client = gateway.send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    read_through(&mut client, "data: first").await;
    first.switch_to(DropConnections);
    let rest = read_rest(client).await;
    assert!(!rest.ends_with("0\r\n\r\n") && second.count() == 0, "{rest}");
}

#[tokio::test]
async fn an_answer_may_take_ten_minutes() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let mut client = gateway.send_bytes("POST / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    until(|| first.count() == 1).await;
    advance_time(Duration::from_secs(600)).await;
    first.switch_to(Echo);
    assert!(read_through(&mut client, "\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    assert_eq!((first.count(), second.count()), (1, 0));
}

#[tokio::test]
async fn a_copy_that_passes_its_probes_but_breaks_every_request_is_ejected() {
    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    for _ in 0..EJECTION_THRESHOLD {
        assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "502 CopyLost");
    }
    assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "200 1");
    first.switch_to(Echo);
    until(|| gateway.state(0) == CopyState::Healthy).await;
    assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "200 0");
}

#[tokio::test]
async fn past_the_retry_budget_only_a_dead_copys_requests_are_sent_again() {
    use tower::retry::budget::Budget;

    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        hold_millis: 1,
        silence_millis: 1,
        ..route(&[&first, &second])
    })
    .await;
    let service = gateway.service();
    assert_eq!(
        (0..).take_while(|_| service.retry_budget.withdraw()).count(),
        MIN_RETRIES_PER_MINUTE as usize
    );
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "502 CopyLost");

    first.switch_to(Hang);
    let sent = gateway.send(request("GET", &[], ""));
    until(|| first.count() == 2).await;
    first.become_black_hole();
    assert_eq!(outcome(sent).await, "200 1");
}

#[tokio::test]
async fn idle_copies_in_one_member_take_turns_and_all_are_probed_once_one_is_gone() {
    const COPIES: usize = 100;
    let (copy, gateway) = (MockCopy::start(Echo).await, Gateway::start_empty(&[], None).await);
    let named = |index| Route {
        service: Some(ServiceRef::new("ml", format!("{index}"))),
        ..route(&[&copy])
    };
    gateway.table.apply(StreamRoutesResponse {
        routes: (0..COPIES).map(named).collect(),
        ..Default::default()
    });
    let all_are = |health| {
        gateway
            .table
            .services()
            .iter()
            .all(|service| service.route().backends[0].upstream.health() == health)
    };
    until(|| all_are(Health::Healthy)).await;
    let before = copy.connections.load(Ordering::Relaxed);
    advance_time(Duration::from_secs(10)).await;
    assert!(copy.connections.load(Ordering::Relaxed) - before < COPIES);

    // One after the other, they would need twice as long as `until` waits.
    copy.listening.abort();
    until(|| all_are(Health::Refusing)).await;
}

#[tokio::test]
async fn a_request_is_not_sent_back_to_a_copy_that_broke_it_while_another_is_untried() {
    let (first, second, third) = (
        MockCopy::start(Reset).await,
        MockCopy::start(Hang).await,
        MockCopy::start(Echo).await,
    );
    let mut route = route(&[&first, &second, &third]);
    route.backends[2].set_tier(Tier::LastResort);
    let gateway = Gateway::start(route).await;
    let sent = gateway.send(request("GET", &[], ""));
    until(|| second.count() == 1).await;
    advance_time(Duration::from_secs(2)).await;
    second.switch_to(Reset);
    assert_eq!((outcome(sent).await, first.count()), ("200 2".into(), 1));
}

#[tokio::test]
async fn a_held_request_has_its_copy_probed_however_many_neighbours_are_failing_too() {
    let (copy, neighbour) = (
        MockCopy::start(DropConnections).await,
        MockCopy::start(DropConnections).await,
    );
    let gateway = Gateway::start_empty(&[], None).await;
    let named = |index| Route {
        service: Some(ServiceRef::new("ml", format!("{index}"))),
        hosts: vec![],
        ..route(&[&neighbour])
    };
    let routes = (0..100)
        .map(named)
        .chain([Route {
            hold_millis: 20_000,
            ..route(&[&copy])
        }])
        .collect();
    gateway.table.apply(StreamRoutesResponse {
        routes,
        ..Default::default()
    });
    until(|| gateway.upstream(0).prober.status().failing).await;
    let sent = gateway.send_until_held(request("GET", &[], "")).await;
    advance_time(Duration::from_secs(5)).await;
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn a_copy_that_is_too_busy_for_its_probes_is_failing_only_once_it_answers_no_request_either() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let is_failing = || gateway.upstream(0).prober.status().failing;
    copy.switch_to(HangProbes);
    for _ in 0..10 {
        assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
        advance_time(Duration::from_secs(2)).await;
        assert!(!is_failing());
    }
    advance_time(Duration::from_secs(10)).await;
    until(is_failing).await;
}

#[tokio::test]
async fn an_error_from_a_hedge_does_not_beat_the_attempt_that_is_still_running() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Busy).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let sent = gateway.send(request("GET", &[], ""));
    until(|| first.count() == 1).await;
    first.switch_to(Freeze);
    until(|| second.count() == 1 && gateway.upstream(1).in_flight() == 0).await;
    first.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn an_ingress_that_answers_502_for_its_dead_backend_fails_no_retryable_request() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let sent: Vec<_> = (0..30).map(|_| gateway.send(request("GET", &[], ""))).collect();
    until(|| first.count() == 30).await;
    first.switch_to(BadGateway);
    for request in sent {
        assert_eq!(outcome(request).await, "200 1");
    }
}

#[tokio::test]
async fn one_draining_pod_does_not_speak_for_its_copy() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let sent = gateway.send(request("GET", &[], ""));
    until(|| first.count() == 1).await;
    first.switch_to(OnePodDrains);
    until(|| first.connections.load(Ordering::Relaxed) > 50).await;
    first.switch_to(Echo);
    assert_eq!((outcome(sent).await.as_str(), second.count()), ("200 0", 0));
}
