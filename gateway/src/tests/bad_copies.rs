//! Copies that pass their probes, but are full, only err, or only hang.

use std::time::Duration;

use futures::future::join_all;
use rayfleet_proto::{Route, Tier};

use super::{
    harness::{Gateway, advance_time, outcome, read_rest, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::{
    balance::CopyState,
    control::report,
    outlier::{EVIDENCE, SUSPECT_AFTER, Standing},
};

const MAX_REQUESTS: usize = 200;

/// Sends one request after another until the first copy is an outlier, and returns how many were not answered with 200.
async fn failures_until_ejected(gateway: &Gateway, method: &str) -> usize {
    let mut failures = 0;
    for _ in 0..MAX_REQUESTS {
        if gateway.state(0) == CopyState::Outlier {
            return failures;
        }
        failures += usize::from(!gateway.outcome_of(request(method, &[], "")).await.starts_with("200"));
    }
    panic!("it is still {:?}", gateway.state(0));
}

#[tokio::test]
async fn a_shed_request_goes_to_the_standby_even_if_it_is_not_retryable_and_is_no_error() {
    let (first, second) = (MockCopy::start(Shed).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let response = gateway.send(request("POST", &[], "pay")).await.unwrap().unwrap();
    assert_eq!(response.headers()["x-rayfleet-member"], "1");
    assert!(!response.headers().contains_key("x-rayfleet-deliveries"));

    second.switch_to(Shed);
    for _ in 0..SUSPECT_AFTER {
        let response = gateway.send(request("POST", &[], "pay")).await.unwrap().unwrap();
        assert!(response.status() == 503 && response.headers()["retry-after"] == "1");
    }
    assert_eq!([gateway.state(0), gateway.state(1)], [CopyState::Healthy; 2]);
    assert!(
        report::take_usage(&gateway.table.changes)
            .answers
            .iter()
            .all(|count| count.errors == 0)
    );
}

#[tokio::test]
async fn requests_beyond_what_a_copy_can_run_go_to_the_standby_and_do_not_queue() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let mut route = route(&[&first, &second]);
    route.backends[0].max_ongoing_requests = 2;
    let gateway = Gateway::start(route).await;
    let running = [(); 2].map(|()| gateway.send(request("POST", &[], "")));
    until(|| first.count() == 2).await;
    assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "200 1");
    let counts = report::take_usage(&gateway.table.changes).answers;
    assert_eq!(
        counts.iter().map(|count| count.was_full).collect::<Vec<_>>(),
        [true, false]
    );
    first.switch_to(Echo);
    assert_eq!(join_all(running.map(outcome)).await, ["200 0"; 2]);
    assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "200 0");
}

#[tokio::test]
async fn a_copy_that_only_errs_fails_no_retryable_request_and_is_ejected_reported_and_taken_back() {
    let (first, second) = (MockCopy::start(Fail).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(failures_until_ejected(&gateway, "GET").await, 0);
    for _ in 0..6 {
        advance_time(Duration::from_secs(2)).await;
        assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 1");
    }
    let failing = || -> Vec<_> {
        gateway
            .probe_results()
            .iter()
            .map(|result| result.fails_requests)
            .collect()
    };
    assert_eq!(failing(), [true, false]);

    first.switch_to(Echo);
    advance_time(Duration::from_secs(5)).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    assert_eq!((gateway.state(0), failing()), (CopyState::Healthy, vec![false; 2]));
}

#[tokio::test]
async fn a_copy_that_only_errs_is_ejected_without_running_any_other_request_twice() {
    let (first, second) = (MockCopy::start(Fail).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let failures = failures_until_ejected(&gateway, "POST").await;
    assert!(failures >= (SUSPECT_AFTER + EVIDENCE) as usize);
    assert_eq!(first.count(), failures);
}

#[tokio::test]
async fn a_clients_bad_requests_get_their_error_and_eject_nothing() {
    let copies = [
        MockCopy::start(Fail).await,
        MockCopy::start(Fail).await,
        MockCopy::start(Fail).await,
    ];
    let gateway = Gateway::start(route(&copies.each_ref())).await;
    for _ in 0..50 {
        assert!(gateway.outcome_of(request("GET", &[], "")).await.starts_with("500"));
    }
    assert_eq!(copies.iter().map(MockCopy::count).sum::<usize>(), 2 * 50);
    assert!((0..3).all(|index| gateway.state(index) != CopyState::Outlier));
}

#[tokio::test]
async fn a_copy_that_only_hangs_is_ejected_and_its_retryable_requests_are_answered_elsewhere() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    first.switch_to(Hang);
    let mut sent = Vec::new();
    while gateway.state(0) != CopyState::Outlier {
        assert!(sent.len() < MAX_REQUESTS, "it is still {:?}", gateway.state(0));
        sent.push(gateway.send(request("GET", &[], "")));
        advance_time(Duration::from_millis(100)).await;
    }
    assert!(
        join_all(sent.into_iter().map(outcome))
            .await
            .iter()
            .all(|it| it == "200 1")
    );
}

#[tokio::test]
async fn a_copy_that_has_become_slow_shows_it_although_the_hedges_win() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    first.switch_to(Hang);
    let sent = [(); SUSPECT_AFTER as usize].map(|()| gateway.send(request("GET", &[], "")));
    assert_eq!(join_all(sent.map(outcome)).await, ["200 1"; SUSPECT_AFTER as usize]);
    assert_eq!(
        (gateway.state(0), gateway.upstream(0).in_flight()),
        (CopyState::Suspect, 1)
    );
    first.switch_to(Echo);
    until(|| gateway.state(0) == CopyState::Healthy).await;
    let route = gateway.service().route();
    assert!(
        route
            .applications
            .detectors()
            .all(|it| it.lock().hang_after() >= Duration::from_secs(12))
    );
}

#[tokio::test]
async fn a_slow_model_is_not_taken_for_a_hang() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    for (round, seconds) in [(1, 6), (2, 18)] {
        first.switch_to(Hang);
        let sent: Vec<_> = (0..20).map(|_| gateway.send(request("POST", &[], ""))).collect();
        until(|| first.count() == 20 * round).await;
        advance_time(Duration::from_secs(seconds)).await;
        assert_eq!(
            gateway.service().route().applications.worst_standing("0"),
            Standing::Good
        );
        first.switch_to(Echo);
        assert_eq!(join_all(sent.into_iter().map(outcome)).await, ["200 0"; 20]);
    }
}

#[tokio::test]
async fn past_the_response_timeout_a_retryable_request_moves_on_and_another_fails() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(Route {
        response_timeout_millis: 2000,
        ..route(&[&first, &second])
    })
    .await;
    let sent = ["GET", "POST"].map(|method| gateway.send(request(method, &[], "")));
    assert_eq!(join_all(sent.map(outcome)).await, ["200 1", "504 ResponseTimeout"]);
}

#[tokio::test]
async fn a_members_own_ingress_gets_its_own_host_also_without_tls() {
    let copy = MockCopy::start(Echo).await;
    let mut route = route(&[&copy]);
    route.backends[0].behind_ingress = true;
    let gateway = Gateway::start(route).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    let head = copy.received.borrow()[0].clone();
    assert!(head.contains(&format!("\nhost: {}\r", copy.address)), "{head}");
    assert!(head.contains("x-forwarded-host: chat.ml"), "{head}");
}

#[tokio::test]
async fn a_request_that_has_failed_elsewhere_is_no_evidence_against_the_standby() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Fail).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    for _ in 0..2 * EVIDENCE {
        for (behaviour, expected) in [(Fail, "500 1"), (Echo, "200 0")] {
            first.switch_to(behaviour);
            assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, expected);
        }
    }
    let counts = report::take_usage(&gateway.table.changes).answers;
    let members: Vec<_> = counts.iter().map(|count| count.copy.clone().unwrap().member).collect();
    assert_eq!((members, gateway.state(1)), (vec!["0".to_owned()], CopyState::Healthy));
}

#[tokio::test]
async fn a_last_resort_gets_neither_overflow_nor_a_suspects_new_requests() {
    for (behaviour, method) in [(Shed, "GET"), (Fail, "POST")] {
        let (first, second) = (MockCopy::start(behaviour).await, MockCopy::start(Echo).await);
        let mut route = route(&[&first, &second]);
        route.backends[1].set_tier(Tier::LastResort);
        let gateway = Gateway::start(route).await;
        for _ in 0..20 {
            assert!(gateway.outcome_of(request(method, &[], "")).await.ends_with(" 0"));
        }
        assert_eq!(second.count(), 0);
    }
}

/// A rollback makes the standby a last resort, a moment before the plan moves the traffic off the copy that errs.
#[tokio::test]
async fn a_last_resort_answers_the_trials_that_an_outlier_fails() {
    let (first, second) = (MockCopy::start(Fail).await, MockCopy::start(Echo).await);
    let mut route = route(&[&first, &second]);
    let gateway = Gateway::start(route.clone()).await;
    assert_eq!(failures_until_ejected(&gateway, "GET").await, 0);
    route.backends[1].set_tier(Tier::LastResort);
    gateway.set(route);

    let before_trial = first.count();
    advance_time(Duration::from_secs(2)).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 1");
    assert_eq!(first.count(), before_trial + 1);
}

#[tokio::test]
async fn a_hang_is_noticed_although_the_clients_give_up_first() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let get = "GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n";
    let clients = join_all([get; SUSPECT_AFTER as usize].map(|get| gateway.send_bytes(get))).await;
    until(|| copy.count() == clients.len()).await;
    advance_time(Duration::from_secs(30)).await;
    assert_eq!(
        gateway.service().route().applications.worst_standing("0"),
        Standing::Good
    );
    drop(clients);
    until(|| gateway.service().route().applications.worst_standing("0") == Standing::Suspect).await;
}

#[tokio::test]
async fn a_single_request_that_is_stuck_is_answered_elsewhere_and_a_long_one_is_not() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    first.switch_to(Hang);
    let client = gateway
        .send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\nconnection: close\r\n\r\n")
        .await;
    until(|| first.count() == 2).await;
    advance_time(Duration::from_secs(110)).await;
    assert_eq!(second.count(), 0);
    advance_time(Duration::from_secs(15)).await;
    let response = read_rest(client).await;
    assert!(
        response.starts_with("HTTP/1.1 200") && response.contains("x-rayfleet-member: 1"),
        "{response}"
    );
    assert_eq!(gateway.state(0), CopyState::Healthy);
}
