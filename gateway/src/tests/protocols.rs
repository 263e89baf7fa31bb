//! Headers, HTTP/2, WebSocket and TLS.

use std::{fs, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rayfleet_probe::Health;
use rayfleet_proto::Route;
use rayfleet_startup::certificates;
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    harness::{Gateway, read_rest, read_through, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};

const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Writes a new self-signed pair into `folder`.
fn issue(folder: &Path, name: &str) -> CertificateDer<'static> {
    let pair = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("tls.crt"), pair.cert.pem()).unwrap();
    fs::write(folder.join("tls.key"), pair.signing_key.serialize_pem()).unwrap();
    pair.cert.der().clone()
}

async fn connect(
    gateway: &Gateway,
    name: &str,
    trusted: &CertificateDer<'static>,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(rayfleet_startup::tls::provider());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec!["h2".into()];
    let stream = TcpStream::connect(gateway.address).await?;
    TlsConnector::from(Arc::new(config))
        .connect(name.to_owned().try_into().unwrap(), stream)
        .await
}

#[tokio::test]
async fn requests_are_routed_by_host_and_their_headers_follow_the_rfcs() {
    assert_eq!(
        Gateway::start_empty(&[], None)
            .await
            .outcome_of(request("GET", &[], ""))
            .await,
        "503 NoRouteTable"
    );
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    assert_eq!(
        gateway.outcome_of(request("GET", &[("host", "other.ml")], "")).await,
        "404 UnknownHost"
    );

    let headers = [
        ("host", "Chat.ML.:8080"),
        ("connection", "x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "hop"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-proto", "https"),
        ("traceparent", TRACE),
    ];
    assert_eq!(
        gateway
            .send(request("POST", &headers, "question"))
            .await
            .unwrap()
            .unwrap()
            .body(),
        "question"
    );
    let head = copy.received.borrow()[0].clone();
    for line in [
        "host: Chat.ML.:8080",
        "x-forwarded-for: 127.0.0.1",
        "x-forwarded-proto: http",
        "forwarded: for=127.0.0.1;proto=http;host=\"Chat.ML.:8080\"",
        "via: 1.1 rayfleet",
        &format!("traceparent: {TRACE}"),
    ] {
        assert!(head.lines().any(|own| own == line), "{line}: {head}");
    }
    assert!(!head.contains("hop"), "{head}");

    let behind_proxy = Gateway::start_with(&["--behind-proxy"], route(&[&copy])).await;
    assert_eq!(behind_proxy.outcome_of(request("GET", &headers, "")).await, "200 0");
    assert!(copy.received.borrow()[1].contains("x-forwarded-proto: https"));
    assert!(copy.received.borrow()[1].contains("x-forwarded-for: 192.0.2.1, 127.0.0.1"));
}

#[tokio::test]
async fn a_websocket_counts_as_in_flight_and_is_closed_when_its_copy_dies() {
    let copy = MockCopy::start(Tunnel).await;
    let gateway = Gateway::start(Route {
        silence_millis: 2000,
        ..route(&[&copy])
    })
    .await;
    let upgrade = "GET / HTTP/1.1\r\nhost: chat.ml\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let mut client = gateway.send_bytes(upgrade).await;
    assert!(read_through(&mut client, "\r\n\r\n").await.starts_with("HTTP/1.1 101"));
    client.write_all(b"ping\n").await.unwrap();
    assert_eq!(read_through(&mut client, "\n").await, "ping\n");
    assert_eq!(gateway.upstream(0).in_flight(), 1);
    copy.become_black_hole();
    // While it speaks, it outlasts twice its limit of silence.
    let unreachable_since = || gateway.upstream(0).prober.status().unreachable_since;
    while unreachable_since().is_none_or(|since| since.elapsed().as_secs() < 4) {
        client.write_all(b"ping\n").await.unwrap();
        assert_eq!(read_through(&mut client, "\n").await, "ping\n");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    assert_eq!(read_rest(client).await, "");
    until(|| gateway.upstream(0).in_flight() == 0).await;
}

#[tokio::test]
async fn certificates_are_chosen_by_name_and_reloaded_and_tls_carries_http_2() {
    let (folder, copy) = (tempfile::tempdir().unwrap(), MockCopy::start(Echo).await);
    let (other, first) = (
        issue(&folder.path().join("a"), "other.ml"),
        issue(&folder.path().join("b"), "chat.ml"),
    );
    let gateway = Gateway::start_empty(
        &[],
        Some(certificates::server_config(folder.path().into()).unwrap().into()),
    )
    .await;
    gateway.set(route(&[&copy]));
    connect(&gateway, "other.ml", &other).await.unwrap();
    let stream = TokioIo::new(connect(&gateway, "chat.ml", &first).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream)
        .await
        .unwrap();
    tokio::spawn(connection);

    let second = issue(&folder.path().join("b"), "chat.ml");
    let renewed = async {
        while connect(&gateway, "chat.ml", &second).await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), renewed).await.unwrap();

    let request = Request::post("https://chat.ml/")
        .header("cookie", "a=1")
        .header("cookie", "b=2");
    let response = sender
        .send_request(request.body(Full::new(Bytes::from("question"))).unwrap())
        .await
        .unwrap();
    assert_eq!(response.collect().await.unwrap().to_bytes(), "question");
    let head = copy.received.borrow()[0].clone();
    assert!(
        head.contains("cookie: a=1; b=2") && head.contains("x-forwarded-proto: https"),
        "{head}"
    );

    fs::write(folder.path().join("a/tls.key"), "half written").unwrap();
    let error = format!("{:#}", certificates::server_config(folder.path().into()).err().unwrap());
    assert!(error.ends_with("/a: tls.key holds no PEM key"), "{error}");
}

#[tokio::test]
async fn a_copy_behind_tls_is_used_only_if_its_certificate_is_trusted() {
    let (folder, copy) = (tempfile::tempdir().unwrap(), MockCopy::start(Echo).await);
    issue(folder.path(), "localhost");
    let ingress = Gateway::start_empty(
        &[],
        Some(certificates::server_config(folder.path().into()).unwrap().into()),
    )
    .await;
    ingress.set(Route {
        hosts: vec!["localhost".into()],
        ..route(&[&copy])
    });
    let at = |host: &str| {
        let mut route = route(&[&copy]);
        route.backends[0].address = format!("https://{host}:{}", ingress.address.port());
        route
    };
    let trust = format!("--copy-ca={}", folder.path().join("tls.crt").display());
    assert_eq!(
        Gateway::start_with(&[&trust], at("localhost"))
            .await
            .outcome_of(request("GET", &[], ""))
            .await,
        "200 0"
    );

    for (flags, host) in [(&[&*trust][..], "127.0.0.1"), (&[], "localhost")] {
        let gateway = Gateway::start_empty(flags, None).await;
        gateway.set(Route {
            hold_millis: 50,
            ..at(host)
        });
        until(|| gateway.upstream(0).health() == Health::Unreachable).await;
        assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "503 NoCopyServing");
    }
    assert_eq!(copy.count(), 1);
}
