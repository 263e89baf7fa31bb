//! Holding requests, and the bounds on what clients can take.

use std::{sync::atomic::Ordering, time::Duration};

use futures::future::join_all;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rayfleet_proto::{Route, ServiceRef, StreamRoutesResponse};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{
    harness::{Gateway, advance_time, outcome, read_rest, read_through, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::{listener::MAX_HEAD_BYTES, queue::HELD_REQUEST_BYTES};

const MIB: usize = 1 << 20;
/// The default of `--idle-timeout`.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const HTTP2_PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

#[tokio::test]
async fn requests_are_held_until_a_copy_serves_or_the_hold_ends() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(Route {
        hold_millis: 50,
        ..route(&[])
    })
    .await;
    let refused = gateway.send(request("POST", &[], "late")).await.unwrap().unwrap();
    assert_eq!(
        (refused.status().as_u16(), refused.headers().contains_key("retry-after")),
        (503, true)
    );

    gateway.set(route(&[]));
    let held = gateway.send_until_held(request("POST", &[], "patient")).await;
    gateway.set(route(&[&copy]));
    assert_eq!(outcome(held).await, "200 0");
}

#[tokio::test]
async fn waiting_requests_and_kept_bodies_share_the_memory_limit() {
    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start_with(&["--memory-limit=1"], route(&[])).await;
    let mut held = vec![gateway.send(request("PUT", &[], vec![7; MIB / 2]))];
    until(|| gateway.memory_used() > MIB / 2).await;
    // A service that is alone has four fifths.
    while gateway.memory_used() + HELD_REQUEST_BYTES + 1024 < MIB * 4 / 5 {
        held.push(gateway.send_until_held(request("GET", &[], "")).await);
    }
    assert_eq!(held.len(), MIB * 3 / 10 / HELD_REQUEST_BYTES - 1);
    let refused = gateway.send(request("PUT", &[], vec![7; 2048])).await.unwrap().unwrap();
    assert!(refused.headers()["x-rayfleet-error"] == "TooManyHeld" && refused.headers().contains_key("retry-after"));

    gateway.set(route(&[&second]));
    assert!(
        join_all(held.into_iter().map(outcome))
            .await
            .iter()
            .all(|outcome| outcome == "200 0")
    );
    until(|| gateway.memory_used() == 0).await;

    // A body for which there is no room streams through once.
    gateway.set(route(&[&first, &second]));
    assert_eq!(gateway.outcome_of(request("PUT", &[], vec![7; MIB / 2])).await, "200 1");
    assert_eq!(
        gateway.outcome_of(request("PUT", &[], vec![7; 2 * MIB])).await,
        "502 CopyLost"
    );
}

#[tokio::test]
async fn a_new_request_behind_a_backlog_is_held_like_the_others() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[])).await;
    let mut held = Vec::new();
    for _ in 0..40 {
        held.push(gateway.send_until_held(request("POST", &[], "")).await);
    }
    let mut route = route(&[&copy]);
    route.backends[0].max_ongoing_requests = 35;
    gateway.set(route);
    until(|| copy.count() >= 35).await;
    held.push(gateway.send_until_held(request("POST", &[], "")).await);
    assert_eq!(copy.count(), 35);

    copy.switch_to(Echo);
    assert_eq!(join_all(held.into_iter().map(outcome)).await, ["200 0"; 41]);
    until(|| gateway.memory_used() == 0).await;
}

#[tokio::test]
async fn oversized_headers_are_refused() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let large = |bytes| format!("x-large: {}\r\n", "a".repeat(bytes));
    let limit = MAX_HEAD_BYTES as usize;
    for (headers, status) in [
        (large(limit / 2), "200"),
        (large(limit), "431"),
        (large(1).repeat(200), "431"),
    ] {
        let mut client = gateway
            .send_bytes(&format!("GET / HTTP/1.1\r\nhost: chat.ml\r\n{headers}\r\n"))
            .await;
        assert_eq!(&read_through(&mut client, "\r\n").await[9..12], status);
    }
    assert_eq!(copy.count(), 1);
}

#[tokio::test]
async fn a_message_of_ambiguous_length_smuggles_nothing() {
    let copy = MockCopy::start(EchoKeepAlive).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let hidden = "GET /hidden HTTP/1.1\r\nhost: chat.ml\r\n\r\n";
    for lengths in [
        "content-length: 5\r\ncontent-length: 46",
        "content-length: 5, 46",
        "content-length: +5",
        "transfer-encoding: chunked, identity",
        "transfer-encoding : chunked",
        "transfer-encoding: gzip, chunked",
        "transfer-encoding: chunked\r\ntransfer-encoding: chunked",
        "content-length: 46\r\ntransfer-encoding: chunked",
        "transfer-encoding: chunked\r\ncontent-length: 46",
    ] {
        let client = gateway
            .send_bytes(&format!(
                "POST / HTTP/1.1\r\nhost: chat.ml\r\n{lengths}\r\n\r\n0\r\n\r\n{hidden}"
            ))
            .await;
        let answers = read_rest(client).await;
        // RFC 9112 lets the transfer coding win, if the connection is then closed.
        let may_pass = lengths.contains("content-length") && lengths.contains("transfer-encoding");
        assert!(answers.starts_with("HTTP/1.1 400") || may_pass, "{lengths}: {answers}");
        assert_eq!(answers.matches("HTTP/1.1 ").count(), 1, "{lengths}: {answers}");
    }
    let received = copy.received.borrow();
    assert!(
        !received
            .iter()
            .any(|head| ["hidden", "chunked", "length: 46"].iter().any(|it| head.contains(it))),
        "{received:?}"
    );
}

#[tokio::test]
async fn slow_and_silent_clients_time_out() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let starts = [
        "",
        "GET / HTTP/1.1\r\nhost:",
        "PUT / HTTP/1.1\r\nhost: chat.ml\r\ncontent-length: 9\r\n\r\nhalf",
        "PUT / HTTP/1.1\r\nhost: chat.ml\r\ncontent-length: 99999999\r\n\r\nstreamed",
        "PRI ",
        HTTP2_PREFACE,
    ];
    let clients = join_all(starts.map(|start| gateway.send_bytes(start))).await;
    advance_time(IDLE_TIMEOUT + Duration::from_secs(1)).await;
    let answers = join_all(clients.into_iter().map(read_rest)).await;
    assert!(
        answers[2..4].iter().all(|answer| answer.contains("IncompleteBody")),
        "{answers:?}"
    );
    assert_eq!((copy.count(), gateway.memory_used()), (0, 0));
}

#[tokio::test]
async fn on_termination_it_turns_unready_then_stops_listening_and_lets_requests_finish() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start_with(&["--shutdown-delay=1m"], route(&[&copy])).await;
    let ready = async || {
        read_through(
            &mut gateway.send_bytes("GET /-/rayfleet/ready HTTP/1.1\r\n\r\n").await,
            "\n",
        )
        .await
    };
    let mut client = gateway.send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    assert!(ready().await.contains("200"));
    gateway.terminate.notify_one();
    assert!(ready().await.contains("503"));

    advance_time(Duration::from_secs(61)).await;
    assert!(TcpStream::connect(gateway.address).await.is_err() && !gateway.serving.is_finished());
    copy.switch_to(Echo);
    assert!(read_through(&mut client, "\n").await.contains("200"));
    until(|| gateway.serving.is_finished()).await;
}

#[tokio::test]
async fn the_limit_on_a_head_is_exact() {
    let gateway = Gateway::start(route(&[])).await;
    let head = |padding| {
        format!(
            "GET /-/rayfleet/ready HTTP/1.1\r\nx-large: {}\r\n\r\n",
            "a".repeat(padding)
        )
    };
    let largest = MAX_HEAD_BYTES as usize - head(0).len();
    for (padding, status) in [(largest, "200"), (largest + 1, "431")] {
        let mut client = gateway.send_bytes(&head(padding)).await;
        assert_eq!(&read_through(&mut client, "\r\n").await[9..12], status);
    }
}

#[tokio::test]
async fn an_idle_http_2_connection_is_closed() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let stream = TokioIo::new(TcpStream::connect(gateway.address).await.unwrap());
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    let connection = tokio::spawn(connection);
    let mut request = request("GET", &[], "");
    *request.uri_mut() = "http://chat.ml/".parse().unwrap();
    assert_eq!(sender.send_request(request).await.unwrap().status(), 200);
    advance_time(IDLE_TIMEOUT + Duration::from_secs(1)).await;
    assert!(!connection.is_finished());
    advance_time(IDLE_TIMEOUT).await;
    until(|| connection.is_finished()).await;
}

#[tokio::test]
async fn an_http_1_connection_stays_open_after_a_long_request() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let get = "GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n";
    let mut client = gateway.send_bytes(get).await;
    until(|| copy.count() == 1).await;
    advance_time(3 * IDLE_TIMEOUT).await;
    copy.switch_to(Echo);
    read_through(&mut client, "\r\n\r\n").await;
    client.write_all(get.as_bytes()).await.unwrap();
    assert!(read_through(&mut client, "\r\n").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn connections_without_a_request_do_not_delay_termination() {
    let gateway = Gateway::start_with(&["--shutdown-limit=1h"], route(&[])).await;
    let _silent = join_all(["", "GET / HT", HTTP2_PREFACE].map(|start| gateway.send_bytes(start))).await;
    // Connections are accepted in order, so this answer shows that the others have been too.
    let mut idle = gateway.send_bytes("GET /-/rayfleet/ready HTTP/1.1\r\n\r\n").await;
    read_through(&mut idle, "cutStreams").await;
    gateway.terminate.notify_one();
    until(|| gateway.serving.is_finished()).await;
}

#[tokio::test]
async fn one_services_unfinished_uploads_leave_anothers_requests_retryable() {
    const UPLOAD_BYTES: usize = MIB / 8;
    let (first, second) = (MockCopy::start(Reset).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start_with(&["--memory-limit=1"], route(&[&first, &second])).await;
    let uploads = Route {
        service: Some(ServiceRef::new("ml", "uploads")),
        hosts: vec!["uploads.ml".into()],
        ..route(&[&second])
    };
    gateway.table.apply(StreamRoutesResponse {
        routes: vec![uploads],
        ..Default::default()
    });
    let head = format!(
        "PUT / HTTP/1.1\r\nhost: uploads.ml\r\ncontent-length: {}\r\n\r\n",
        UPLOAD_BYTES + 1
    );
    let unfinished = head + &"a".repeat(UPLOAD_BYTES);
    let _clients = join_all((0..16).map(|_| gateway.send_bytes(&unfinished))).await;
    let service = gateway.table.find("uploads.ml").unwrap()[0].clone();
    let unbuffered = || {
        service
            .metrics
            .get()
            .map_or(0, |it| it.unbuffered.load(Ordering::Relaxed))
    };
    until(|| unbuffered() >= 11).await;

    assert_eq!(
        gateway.outcome_of(request("PUT", &[], vec![7; UPLOAD_BYTES / 2])).await,
        "200 1"
    );
}

#[tokio::test]
async fn the_idle_timeout_can_be_above_a_load_balancers() {
    let gateway = Gateway::start_with(&["--idle-timeout=11m"], route(&[])).await;
    let get = "GET /-/rayfleet/ready HTTP/1.1\r\n\r\n";
    let mut client = gateway.send_bytes(get).await;
    read_through(&mut client, "cutStreams").await;
    advance_time(Duration::from_secs(601)).await;
    client.write_all(get.as_bytes()).await.unwrap();
    read_through(&mut client, "cutStreams").await;
    advance_time(Duration::from_secs(661)).await;
    assert_eq!(read_rest(client).await, "");
}

#[tokio::test]
async fn by_default_a_restart_gives_a_request_as_long_as_a_copys_drain_does() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let mut client = gateway.send_bytes("POST / HTTP/1.1\r\nhost: chat.ml\r\n\r\n").await;
    until(|| copy.count() == 1).await;
    gateway.terminate.notify_one();
    advance_time(Duration::from_secs(280)).await;
    assert!(!gateway.serving.is_finished());
    copy.switch_to(Echo);
    assert!(read_through(&mut client, "\n").await.contains("200"));
}
