//! Replicas that die, and requests that kill them.

use futures::future::join_all;

use super::{
    harness::{Gateway, advance_time, outcome, request, route, until},
    mock_copy::{Behaviour::*, MockCopy, POISON},
};
use crate::{quarantine::REMEMBER_FOR, upstream::MAX_CONNECTION_AGE};

#[tokio::test]
async fn a_dead_replicas_requests_go_to_another_copy_only_if_they_are_retryable() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let retryable: Vec<_> = (0..10)
        .map(|id| gateway.send(request("PUT", &[], id.to_string())))
        .collect();
    let payment = gateway.send(request("POST", &[], "pay"));
    until(|| first.count() == 11).await;
    first.switch_to(Die);
    assert_eq!(join_all(retryable.into_iter().map(outcome)).await, ["200 1"; 10]);
    assert_eq!((outcome(payment).await.as_str(), second.count()), ("500 0", 10));
}

#[tokio::test]
async fn a_request_that_kills_whatever_runs_it_costs_two_replicas_however_often_it_is_sent() {
    for method in ["PUT", "POST"] {
        let copies = join_all([DieOfPoison; 3].map(MockCopy::start)).await;
        let gateway = Gateway::start(route(&copies.iter().collect::<Vec<_>>())).await;
        let deaths = || copies.iter().map(MockCopy::count).sum::<usize>();
        gateway.outcome_of(request(method, &[], POISON)).await;
        for _ in 0..5 {
            assert_eq!(
                gateway.outcome_of(request(method, &[], POISON)).await,
                "502 Quarantined"
            );
        }
        assert_eq!(deaths(), 2);
        assert_eq!(gateway.outcome_of(request(method, &[], "harmless")).await, "200 0");
    }
}

#[tokio::test]
async fn a_quarantine_ends() {
    let (first, second) = (MockCopy::start(Die).await, MockCopy::start(Die).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "502 Quarantined");
    first.switch_to(Echo);
    second.switch_to(Echo);
    advance_time(REMEMBER_FOR + 2 * MAX_CONNECTION_AGE).await;
    assert!(gateway.outcome_of(request("GET", &[], "")).await.starts_with("200"));
}

#[tokio::test]
async fn a_request_that_is_usually_answered_is_never_quarantined() {
    let copies = join_all([Echo; 3].map(MockCopy::start)).await;
    let gateway = Gateway::start(route(&copies.iter().collect::<Vec<_>>())).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    copies[0].switch_to(Die);
    copies[1].switch_to(Die);
    let outcome = gateway.outcome_of(request("GET", &[], "")).await;
    assert_eq!(outcome, "200 2");
}

#[tokio::test]
async fn equal_requests_that_die_together_count_as_one_death() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let sent = [(); 3].map(|()| gateway.send(request("POST", &[], "same")));
    until(|| copy.count() == 3).await;
    copy.switch_to(Die);
    assert_eq!(join_all(sent.map(outcome)).await, ["500 0"; 3]);
    copy.switch_to(Echo);
    assert_eq!(gateway.outcome_of(request("POST", &[], "same")).await, "200 0");
}

#[tokio::test]
async fn equal_requests_that_die_together_cost_only_one_more_replica() {
    let (first, second) = (MockCopy::start(Hang).await, MockCopy::start(DieOfPoison).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    let sent = [(); 5].map(|()| gateway.send(request("PUT", &[], POISON)));
    until(|| first.count() == 5).await;
    first.switch_to(DieOfPoison);
    assert_eq!(join_all(sent.map(outcome)).await, ["502 Quarantined"; 5]);
    assert_eq!((first.count(), second.count()), (5, 1));
}

#[tokio::test]
async fn a_websocket_handshake_that_raises_is_not_taken_for_a_death() {
    let (first, second) = (MockCopy::start(Die).await, MockCopy::start(Die).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    for _ in 0..3 {
        let handshake = request("GET", &[("connection", "upgrade"), ("upgrade", "websocket")], "");
        assert!(gateway.outcome_of(handshake).await.starts_with("500"));
    }
}
