//! What the control plane is told of a revision's answers.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::AsyncWriteExt;

use super::{
    harness::{Gateway, advance_time, outcome, read_through, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::control::report;

/// For each copy that has answered since the last call: its revision, its answers and its errors.
fn counted(gateway: &Gateway) -> Vec<(u32, u64, u64)> {
    let counts = report::take_usage(&gateway.table.changes).answers.into_iter();
    let answered = counts.filter(|count| count.answers > 0);
    answered.map(|it| (it.revision, it.answers, it.errors)).collect()
}

#[tokio::test]
async fn a_new_revision_gets_new_connections_and_credit_only_for_their_answers() {
    let copy = MockCopy::start(EchoKeepAlive).await;
    let mut route = route(&[&copy]);
    let gateway = Gateway::start(route.clone()).await;
    let connection_of_next_request = async || {
        assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
        until(|| gateway.upstream(0).in_flight() == 0).await;
        let received = copy.received.borrow();
        received.last().unwrap().rsplit("from ").next().unwrap().to_owned()
    };
    let before = connection_of_next_request().await;
    route.backends[0].revision = 2;
    gateway.set(route);
    let during = connection_of_next_request().await;
    assert!(during != before && counted(&gateway).is_empty());
    advance_time(Duration::from_secs(2)).await;
    assert_ne!(connection_of_next_request().await, during);
    assert_eq!(counted(&gateway), [(2, 1, 0)]);
}

#[tokio::test]
async fn a_stream_counts_when_it_ends_and_as_an_error_if_it_is_cut() {
    let copy = MockCopy::start(Stream).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let mut client = gateway.send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    read_through(&mut client, "data").await;
    let counts = report::take_usage(&gateway.table.changes).answers;
    assert_eq!((counts.len(), counts[0].answers), (1, 0));
    drop(client);
    until(|| gateway.upstream(0).in_flight() == 0).await;
    assert_eq!(counted(&gateway), [(0, 1, 0)]);

    copy.switch_to(BreakOff);
    assert_eq!(gateway.outcome_of(request("POST", &[], "whole")).await, "cut");
    until(|| gateway.upstream(0).in_flight() == 0).await;
    assert_eq!(counted(&gateway), [(0, 1, 1)]);
}

#[tokio::test]
async fn a_request_that_hangs_with_nowhere_to_go_is_one_error() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    copy.switch_to(Hang);
    let client = gateway.send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    until(|| copy.count() == 2).await;
    assert_eq!(counted(&gateway), [(0, 1, 0)]);
    let hang_after = gateway
        .service()
        .route()
        .applications
        .rest()
        .outliers
        .lock()
        .hang_after();
    advance_time(hang_after * 5).await;
    assert_eq!(counted(&gateway), [(0, 1, 1)]);
    drop(client);
    until(|| gateway.upstream(0).in_flight() == 0).await;
    assert_eq!(counted(&gateway), []);
}

#[tokio::test]
async fn the_requests_of_a_service_are_counted_once_as_its_clients_saw_them() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let mut route = route(&[&first, &second]);
    let gateway = Gateway::start(route.clone()).await;
    let counts = || {
        let all = report::take_usage(&gateway.table.changes).requests.into_iter();
        Vec::from_iter(
            all.filter_map(|it| it.counts)
                .map(|it| [it.total, it.resent, it.held, it.failed]),
        )
    };
    first.switch_to(Reset);
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 1");
    assert_eq!(counts(), [[1, 1, 0, 0]]);
    (route.backends, route.hold_millis) = (Vec::new(), 50);
    gateway.set(route);
    assert!(gateway.outcome_of(request("GET", &[], "")).await.starts_with("503"));
    assert_eq!(counts(), [[1, 0, 1, 1]]);
    assert!(counts().is_empty());
}

#[tokio::test]
async fn the_backlog_of_an_outage_says_nothing_of_a_revisions_speed() {
    let copy = MockCopy::start(Echo).await;
    let serving = route(&[&copy]);
    let mut outage = serving.clone();
    outage.backends.clear();
    let gateway = Gateway::start(outage).await;
    let usage = || report::take_usage(&gateway.table.changes);
    let held = gateway.send_until_held(request("GET", &[], "")).await;
    assert_eq!([usage().loads[0].held, usage().loads[0].held], [1, 1]);
    gateway.set(serving);
    assert_eq!(outcome(held).await, "200 0");

    let timed_of_next_request = async || {
        assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
        until(|| gateway.upstream(0).in_flight() == 0).await;
        let usage = usage();
        (usage.loads[0].copies[0].attempts, usage.answers[0].timed)
    };
    assert_eq!(timed_of_next_request().await, (2, 0));
    advance_time(Duration::from_secs(10)).await;
    assert_eq!(timed_of_next_request().await, (1, 1));
}

/// Once nothing is in flight: the only copy's answers since the last report, and how many of them were timed.
async fn answered_and_timed(gateway: &Gateway) -> (u64, u64) {
    until(|| gateway.upstream(0).in_flight() == 0).await;
    let counts = report::take_usage(&gateway.table.changes).answers;
    (counts[0].answers, counts[0].timed)
}

#[tokio::test]
async fn the_requests_of_an_overload_are_not_timed_though_they_end_after_it_was_reported() {
    let copy = MockCopy::start(Hang).await;
    let mut route = route(&[&copy]);
    route.backends[0].max_ongoing_requests = 2;
    let gateway = Gateway::start(route).await;
    // The second round fills the copy, and goes no further.
    for (requests, timed) in [(3, 0), (2, 2)] {
        copy.switch_to(Hang);
        let received = copy.count();
        let running = Vec::from_iter((0..requests).map(|_| gateway.send(request("POST", &[], ""))));
        until(|| copy.count() == received + requests).await;
        assert_eq!(counted(&gateway), []);
        copy.switch_to(Echo);
        assert_eq!(
            join_all(running.into_iter().map(outcome)).await,
            vec!["200 0"; requests]
        );
        assert_eq!(answered_and_timed(&gateway).await, (requests as u64, timed));
    }
}

#[tokio::test]
async fn a_request_is_not_timed_if_its_copy_sheds_another_meanwhile() {
    let copy = MockCopy::start(Stream).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let mut client = gateway.send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    read_through(&mut client, "data").await;
    copy.switch_to(Shed);
    assert_eq!(gateway.outcome_of(request("POST", &[], "")).await, "503 0");
    assert_eq!(counted(&gateway), []);
    drop(client);
    assert_eq!(answered_and_timed(&gateway).await, (1, 0));
}

#[tokio::test]
async fn a_slow_upload_is_no_error_of_its_copy() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start_with(&["--replay-limit=0"], route(&[&copy])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    let upload = "PUT / HTTP/1.1\r\nhost: chat.ml\r\ncontent-length: 9\r\n\r\nhalf";
    let mut client = gateway.send_bytes(upload).await;
    until(|| gateway.upstream(0).in_flight() == 1).await;
    advance_time(Duration::from_secs(20)).await;
    client.write_all(b"done\n").await.unwrap();
    read_through(&mut client, "halfdone").await;
    until(|| gateway.upstream(0).in_flight() == 0).await;
    assert_eq!(counted(&gateway), [(0, 2, 0)]);
}
