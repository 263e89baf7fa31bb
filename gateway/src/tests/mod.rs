//! The whole gateway but for its link, against faults that a real Ray cannot be made to show on cue.

mod rig;

use std::time::Duration;

use rayfleet_probe::Health;
use rayfleet_proto::{Route, Tier};
use rig::{Conduct::*, Copy, Gateway, outcome, request, route, until};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{body::MAX_REPLAY_BYTES, route::MAX_HEDGES};

const KEY: [(&str, &str); 1] = [("idempotency-key", "1")];

#[tokio::test]
async fn requests_are_routed_by_host_and_lose_their_hop_by_hop_headers() {
    assert_eq!(Gateway::start_empty().await.outcome_of(request("GET", &[], "")).await, "503 NoRouteTable");
    let copy = Copy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    assert_eq!(gateway.outcome_of(request("GET", &[("host", "other.ml")], "")).await, "404 UnknownHost");

    let headers =
        [("host", "Chat.ML.:8080"), ("connection", "x-hop"), ("x-hop", "1"), ("x-forwarded-for", "192.0.2.1")];
    assert_eq!(gateway.send(request("POST", &headers, "question")).await.unwrap().unwrap().body(), "question");
    let head = copy.received.borrow()[0].clone();
    assert!(head.contains("host: Chat.ML.:8080") && head.contains("x-forwarded-for: 192.0.2.1, 127.0.0.1"), "{head}");
    assert!(!head.contains("x-hop"), "{head}");
}

#[tokio::test]
async fn a_lost_request_is_sent_again_only_if_that_is_safe() {
    for fault in [Reset, BreakOff, BreakOffChunks] {
        let (first, second) = (Copy::start(fault).await, Copy::start(Echo).await);
        let gateway = Gateway::start(route(&[&first, &second])).await;
        let failure = if fault == Reset { "502 CopyLost" } else { "cut" };
        assert_eq!(gateway.outcome_of(request("POST", &[], "pay")).await, failure);
        assert_eq!((first.count(), second.count()), (1, 0));

        assert_eq!(gateway.outcome_of(request("PUT", &[], "set")).await, "200 1");
        assert_eq!(gateway.outcome_of(request("POST", &KEY, "pay")).await, "200 1");
        gateway.set(Route { retry_always: true, ..route(&[&first, &second]) });
        assert_eq!(gateway.outcome_of(request("POST", &[], "infer")).await, "200 1");
        assert_eq!((first.count(), second.count()), (4, 3));
    }
}

#[tokio::test]
async fn a_request_that_could_not_connect_is_always_sent_again_however_large() {
    let (mut first, second) = (Copy::start(Echo).await, Copy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    first.listening.abort();
    (&mut first.listening).await.unwrap_err();
    let body = vec![7; MAX_REPLAY_BYTES + 1];
    let response = gateway.send(request("POST", &[], body.clone())).await.unwrap().unwrap();
    assert!(response.status().is_success() && *response.body() == body);
}

#[tokio::test]
async fn a_body_that_is_too_large_to_keep_is_sent_once() {
    let (first, second) = (Copy::start(Reset).await, Copy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    assert_eq!(gateway.outcome_of(request("PUT", &[], vec![7; MAX_REPLAY_BYTES])).await, "200 1");
    assert_eq!(gateway.outcome_of(request("PUT", &[], vec![7; MAX_REPLAY_BYTES + 1])).await, "502 CopyLost");
}

#[tokio::test]
async fn an_applications_own_error_is_passed_on() {
    let (first, second) = (Copy::start(Fail).await, Copy::start(Echo).await);
    assert_eq!(Gateway::start(route(&[&first, &second])).await.outcome_of(request("GET", &[], "")).await, "500 0");
}

#[tokio::test]
async fn a_request_that_breaks_every_copy_is_delivered_three_times_at_most() {
    let (first, second) = (Copy::start(Reset).await, Copy::start(Reset).await);
    assert_eq!(
        Gateway::start(route(&[&first, &second])).await.outcome_of(request("GET", &[], "")).await,
        "502 CopyLost"
    );
    assert_eq!(first.count() + second.count(), 3);
}

#[tokio::test]
async fn on_a_frozen_copy_a_retryable_request_moves_on_and_another_waits_for_its_answer() {
    let (first, second) = (Copy::start(Ponder).await, Copy::start(Echo).await);
    let gateway = Gateway::start(Route { silence_millis: 1, ..route(&[&first, &second]) }).await;
    let (retryable, other) = (gateway.send(request("POST", &KEY, "a")), gateway.send(request("POST", &[], "b")));
    until(|| first.count() == 2).await;
    first.switch_to(Freeze);
    assert_eq!(outcome(retryable).await, "200 1");
    assert_eq!(gateway.outcome_of(request("POST", &[], "c")).await, "200 1");
    until(|| gateway.table.take_probe_results().iter().any(|result| !result.answering && result.ever_answered)).await;

    first.switch_to(Echo);
    assert_eq!(outcome(other).await, "200 0");
    assert_eq!(second.count(), 2);
}

#[tokio::test]
async fn a_request_on_a_copy_that_stays_silent_is_given_up() {
    let copy = Copy::start(Ponder).await;
    let gateway = Gateway::start(Route { silence_millis: 500, ..route(&[&copy]) }).await;
    let sent = gateway.send(request("POST", &[], "pay"));
    until(|| copy.count() == 1).await;
    copy.switch_to(Vanish);
    assert_eq!(outcome(sent).await, "502 CopyLost");
}

#[tokio::test]
async fn requests_are_held_until_a_copy_serves_or_the_hold_ends() {
    let copy = Copy::start(Echo).await;
    let gateway = Gateway::start(Route { hold_millis: 50, ..route(&[]) }).await;
    let refused = gateway.send(request("POST", &[], "late")).await.unwrap().unwrap();
    assert_eq!((refused.status().as_u16(), refused.headers().contains_key("retry-after")), (503, true));

    gateway.set(route(&[]));
    let held = gateway.send_and_see_held(request("POST", &[], "patient")).await;
    gateway.set(route(&[&copy]));
    assert_eq!(outcome(held).await, "200 0");
}

#[tokio::test]
async fn when_every_copy_looks_bad_one_that_takes_connections_is_still_tried() {
    let copy = Copy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    copy.switch_to(Freeze);
    until(|| gateway.table.find("chat.ml").unwrap().route().backends[0].upstream.health() == Health::Ailing).await;
    let sent = gateway.send(request("POST", &[], "try"));
    until(|| copy.count() == 1).await;
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn a_copy_that_lost_its_traffic_is_reported_as_draining_until_its_requests_end() {
    let copy = Copy::start(Ponder).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let sent = gateway.send(request("POST", &[], "long"));
    until(|| copy.count() == 1).await;
    assert_eq!(gateway.table.draining().len(), 0);
    let mut demoted = route(&[&copy]);
    demoted.backends[0].set_tier(Tier::Standby);
    for route in [demoted, route(&[])] {
        gateway.set(route);
        assert_eq!(gateway.table.draining().len(), 1);
    }
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
    until(|| gateway.table.draining().is_empty()).await;
}

#[tokio::test]
async fn a_retryable_request_leaves_a_copy_that_passes_its_probes_but_that_the_plan_doubts() {
    let (first, second) = (Copy::start(Ponder).await, Copy::start(Echo).await);
    let mut route = route(&[&first, &second]);
    let gateway = Gateway::start(route.clone()).await;
    let sent = gateway.send(request("GET", &[], ""));
    until(|| first.count() == 1).await;
    route.backends[0].set_tier(Tier::LastResort);
    gateway.set(route);
    assert_eq!(outcome(sent).await, "200 1");
}

#[tokio::test]
async fn a_copy_that_refuses_new_connections_may_finish_what_it_has() {
    let copy = Copy::start(Ponder).await;
    let gateway = Gateway::start(Route { silence_millis: 1, ..route(&[&copy]) }).await;
    let sent = gateway.send(request("POST", &[], "pay"));
    until(|| copy.count() == 1).await;
    copy.listening.abort();
    until(|| gateway.table.take_probe_results().iter().any(|result| !result.answering)).await;
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
}

#[tokio::test]
async fn a_request_that_was_held_and_then_outlived_its_hold_is_still_sent_again() {
    let (first, second) = (Copy::start(Ponder).await, Copy::start(Echo).await);
    let with_short_hold = |copies| Route { hold_millis: 2000, ..route(copies) };
    let gateway = Gateway::start(with_short_hold(&[])).await;
    let sent = gateway.send_and_see_held(request("GET", &[], "")).await;
    let both = [&first, &second];
    gateway.set(with_short_hold(&both[..1]));
    until(|| first.count() == 1).await;
    tokio::time::sleep(Duration::from_millis(2000)).await;
    gateway.set(with_short_hold(&both));
    first.switch_to(Reset);
    assert_eq!(outcome(sent).await, "200 1");
}

#[tokio::test]
async fn a_stream_is_passed_on_as_it_comes_and_is_cut_when_its_copy_dies() {
    let (first, second) = (Copy::start(Stream).await, Copy::start(Echo).await);
    let gateway = Gateway::start(Route { silence_millis: 500, ..route(&[&first, &second]) }).await;
    let mut client = BufReader::new(TcpStream::connect(gateway.address).await.unwrap());
    client.write_all(b"GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await.unwrap();
    let mut received = String::new();
    while !received.contains("data: first") {
        assert_ne!(client.read_line(&mut received).await.unwrap(), 0, "{received}");
    }
    first.switch_to(Vanish);
    client.read_to_string(&mut received).await.unwrap();
    assert!(!received.ends_with("0\r\n\r\n") && second.count() == 0, "{received}");
}

#[tokio::test]
async fn requests_leave_a_copy_that_is_only_slow_a_few_at_a_time() {
    let (slow, other) = (Copy::start(Ponder).await, Copy::start(Ponder).await);
    let gateway = Gateway::start(route(&[&slow, &other])).await;
    let sent: Vec<_> = (0..3 * MAX_HEDGES).map(|_| gateway.send(request("GET", &[], ""))).collect();
    until(|| slow.count() == sent.len()).await;
    slow.switch_to(Freeze);
    until(|| other.count() >= MAX_HEDGES).await;
    // It takes a round trip, in which any others would have been sent too.
    let marker = gateway.send(request("GET", &[("x-marker", "1")], ""));
    until(|| other.received.borrow().iter().any(|head| head.contains("x-marker"))).await;
    assert_eq!(other.count(), MAX_HEDGES + 1);

    other.switch_to(Echo);
    for request in sent.into_iter().chain([marker]) {
        assert_eq!(outcome(request).await, "200 1");
    }
}
