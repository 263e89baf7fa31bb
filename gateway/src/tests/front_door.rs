//! Whom the gateway lets in, and what it tells a copy about them.

use std::time::{SystemTime, UNIX_EPOCH};

use http::HeaderValue;
use rayfleet_proto::{AccessList, ClientKey, Route, ServiceRef, StreamRoutesResponse};
use rayfleet_startup::tls::fingerprint;

use super::{
    harness::{Gateway, read_rest, read_through, request, route},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::listener::MAX_LARGE_HEADS;

fn set_keys(gateway: &Gateway, keys: &[(&str, &str, u64)]) {
    let key = |&(secret, service, expires): &(&str, &str, u64)| ClientKey {
        id: fingerprint(secret.as_bytes()),
        name: "app".to_owned(),
        services: vec![ServiceRef::new("ml", service)],
        expires,
    };
    gateway.table.apply(StreamRoutesResponse {
        access: Some(AccessList {
            client_keys: keys.iter().map(key).collect(),
            ..AccessList::default()
        }),
        ..StreamRoutesResponse::default()
    });
}

#[tokio::test]
async fn a_key_opens_only_its_services_until_it_expires_or_is_revoked_and_reaches_no_copy() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(Route {
        needs_key: true,
        ..route(&[&copy])
    })
    .await;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    set_keys(
        &gateway,
        &[
            ("rfk_good", "chat", now + 600),
            ("rfk_old", "chat", now),
            ("rfk_other", "search", now + 600),
        ],
    );
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "401 KeyRequired");
    for (header, expected) in [
        ("Bearer rfk_good", "200 0"),
        ("bearer rfk_good", "200 0"),
        ("Basic rfk_good", "401 KeyRequired"),
        ("Bearer rfk_guess", "401 KeyRequired"),
        ("Bearer rfk_old", "401 KeyRequired"),
        ("Bearer rfk_other", "403 KeyNotAllowed"),
    ] {
        let outcome = gateway
            .outcome_of(request("GET", &[("authorization", header)], ""))
            .await;
        assert_eq!(outcome, expected, "{header}");
    }
    let received = copy.received.borrow().clone();
    assert!(
        received.len() == 2 && !received.concat().contains("rfk_good"),
        "{received:?}"
    );

    set_keys(&gateway, &[]);
    let revoked = request("GET", &[("authorization", "Bearer rfk_good")], "");
    assert_eq!(gateway.outcome_of(revoked).await, "401 KeyRequired");
}

#[tokio::test]
async fn a_gateway_can_be_limited_to_namespaces_and_to_declared_hosts() {
    let copy = MockCopy::start(Echo).await;
    for (flag, expected) in [
        ("--namespace=ml,search", ["200 0", "200 0"]),
        ("--namespace=search", ["404 UnknownHost", "404 UnknownHost"]),
        ("--declared-hosts-only", ["404 UnknownHost", "200 0"]),
    ] {
        let gateway = Gateway::start_empty(&[flag], None).await;
        let hosts = ["chat.ml", "chat.example.com"];
        gateway.set(Route {
            hosts: hosts.map(str::to_owned).into(),
            ..route(&[&copy])
        });
        for (host, expected) in hosts.into_iter().zip(expected) {
            let mut request = request("GET", &[], "");
            request.headers_mut().insert("host", HeaderValue::from_static(host));
            assert_eq!(gateway.outcome_of(request).await, expected, "{flag} {host}");
        }
    }
}

#[tokio::test]
async fn only_a_trusted_load_balancer_may_name_the_client() {
    const REQUEST: &str = "PROXY TCP4 192.0.2.7 10.0.0.1 1 80\r\nGET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n";
    let copy = MockCopy::start(Echo).await;
    for (range, status) in [("127.0.0.0/8", "200"), ("10.0.0.0/8", "400")] {
        let gateway = Gateway::start_with(&["--proxy-protocol", "--trusted-proxy", range], route(&[&copy])).await;
        let answer = read_through(&mut gateway.send_bytes(REQUEST).await, "\r\n").await;
        assert!(answer.contains(status), "{answer}");
    }
    let received = copy.received.borrow();
    assert!(
        received.len() == 1 && received[0].contains("x-forwarded-for: 192.0.2.7\r\n"),
        "{received:?}"
    );
}

#[tokio::test]
async fn the_oldest_of_too_many_large_unfinished_heads_is_closed_and_a_whole_one_is_served() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let start = format!("GET / HTTP/1.1\r\nhost: chat.ml\r\nx-large: {}", "a".repeat(20_000));
    let oldest = gateway.send_bytes(&start).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    let mut others = Vec::new();
    for _ in 0..MAX_LARGE_HEADS {
        others.push(gateway.send_bytes(&start).await);
    }
    assert_eq!(read_rest(oldest).await, "");
    let mut whole = gateway.send_bytes(&format!("{start}\r\n\r\n")).await;
    assert!(read_through(&mut whole, "\r\n").await.contains("200"));
}

#[tokio::test]
async fn a_gateway_without_a_listener_runs_until_it_is_told_to_stop() {
    let proxy = Gateway::start_empty(&[], None).await.proxy;
    let options = <super::harness::Flags as clap::Parser>::parse_from(["gateway"]).listener;
    let serve = proxy.serve(Vec::new(), options, std::future::pending());
    assert!(futures::FutureExt::now_or_never(serve).is_none());
}
