//! A gateway on loopback, and its clients.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use clap::Parser;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use rayfleet_probe::{DialOptions, Dialer, Health};
use rayfleet_proto::{Backend, CopyRef, ProbeResult, Route, ServiceRef, StreamRoutesResponse, Tier};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::mock_copy::MockCopy;
use crate::{
    balance::CopyState,
    control::report,
    listener::{Listener, ListenerOptions},
    proxy::{Proxy, ProxyOptions, snapshot},
    queue::HELD_REQUEST_BYTES,
    routing::{RouteTable, Scope, Service},
    upstream::Upstream,
};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Parser)]
pub struct Flags {
    #[command(flatten)]
    proxy: ProxyOptions,
    #[command(flatten)]
    pub listener: ListenerOptions,
    #[command(flatten)]
    dial: DialOptions,
    #[command(flatten)]
    scope: Scope,
}

pub struct Gateway {
    pub address: SocketAddr,
    pub table: Arc<RouteTable>,
    pub proxy: Arc<Proxy>,
    pub terminate: Arc<Notify>,
    pub serving: JoinHandle<()>,
}

/// The first copy is the primary, named `0`, and the others are standbys.
pub fn route(copies: &[&MockCopy]) -> Route {
    route_to(copies.iter().map(|copy| copy.address))
}

pub fn route_to(addresses: impl Iterator<Item = SocketAddr>) -> Route {
    let backend = |(index, address): (usize, SocketAddr)| Backend {
        member: index.to_string(),
        address: format!("http://{address}"),
        tier: if index == 0 { Tier::Primary } else { Tier::Standby }.into(),
        ..Backend::default()
    };
    Route {
        service: Some(ServiceRef::new("ml", "chat")),
        hosts: vec!["chat.ml".into()],
        backends: addresses.enumerate().map(backend).collect(),
        hold_millis: 20_000,
        silence_millis: 20_000,
        ..Route::default()
    }
}

impl Gateway {
    pub async fn start_empty(flags: &[&str], tls: Option<TlsAcceptor>) -> Self {
        let flags = Flags::parse_from(["gateway", "--allow-loopback"].iter().chain(flags));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        let table = Arc::new(RouteTable::new(Dialer::new(&flags.dial).unwrap(), flags.scope));
        let proxy = Arc::new(Proxy::new(table.clone(), flags.proxy));
        let terminate = Arc::new(Notify::new());
        let serve = proxy.clone().serve(
            vec![Listener { socket, tls }],
            flags.listener,
            terminate.clone().notified_owned(),
        );
        Self {
            address,
            table,
            proxy,
            terminate,
            serving: tokio::spawn(serve),
        }
    }

    pub async fn start(route: Route) -> Self {
        Self::start_with(&[], route).await
    }

    /// Returns once every copy has answered a probe.
    pub async fn start_with(flags: &[&str], route: Route) -> Self {
        let gateway = Self::start_empty(flags, None).await;
        gateway.set_until_probed(route).await;
        gateway
    }

    pub async fn set_until_probed(&self, route: Route) {
        let count = route.backends.len();
        self.set(route);
        until(|| (0..count).all(|index| self.upstream(index).health() == Health::Healthy)).await;
    }

    pub fn state(&self, index: usize) -> CopyState {
        let route = self.service().route();
        snapshot::candidates(&route, route.applications.rest(), Instant::now())[index].state
    }

    pub fn service(&self) -> Arc<Service> {
        self.table.find("chat.ml").unwrap()[0].clone()
    }

    pub fn memory_used(&self) -> usize {
        self.proxy.memory.usage.bytes()
    }

    /// The copies that the next report would name as draining.
    pub fn draining(&self) -> Vec<CopyRef> {
        report::take_usage(&self.table.changes).draining
    }

    pub fn probe_results(&self) -> Vec<ProbeResult> {
        report::take_probe_results(&self.table.changes)
    }

    pub fn upstream(&self, index: usize) -> Arc<Upstream> {
        self.service().route().backends[index].upstream.clone()
    }

    /// For what no HTTP library would send.
    pub async fn send_bytes(&self, bytes: &str) -> BufReader<TcpStream> {
        let mut client = BufReader::new(TcpStream::connect(self.address).await.unwrap());
        client.write_all(bytes.as_bytes()).await.unwrap();
        client
    }

    pub fn set(&self, route: Route) {
        self.table.apply(StreamRoutesResponse {
            complete: true,
            routes: vec![route],
            ..Default::default()
        });
    }

    /// Fails if the response is cut short.
    pub fn send(&self, request: Request<Full<Bytes>>) -> JoinHandle<hyper::Result<Response<Bytes>>> {
        let address = self.address;
        let exchange = async move {
            let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        tokio::spawn(async { timeout(TEST_TIMEOUT, exchange).await.unwrap() })
    }

    /// Returns once the gateway holds the request.
    pub async fn send_until_held(&self, request: Request<Full<Bytes>>) -> JoinHandle<hyper::Result<Response<Bytes>>> {
        let used_before = self.memory_used();
        let sent = self.send(request);
        until(|| self.memory_used() >= used_before + HELD_REQUEST_BYTES).await;
        sent
    }

    pub async fn outcome_of(&self, request: Request<Full<Bytes>>) -> String {
        outcome(self.send(request)).await
    }
}

/// The status, and the member that answered or the gateway's own reason.
pub async fn outcome(sent: JoinHandle<hyper::Result<Response<Bytes>>>) -> String {
    let Ok(response) = sent.await.unwrap() else {
        return "cut".into();
    };
    let source = ["x-rayfleet-member", "x-rayfleet-error"]
        .iter()
        .find_map(|name| response.headers().get(*name));
    format!("{} {}", response.status().as_u16(), source.unwrap().to_str().unwrap())
}

pub fn request(method: &str, headers: &[(&'static str, &'static str)], body: impl Into<Bytes>) -> Request<Full<Bytes>> {
    let mut request = Request::builder()
        .method(method)
        .header(header::HOST, "chat.ml")
        .body(Full::new(body.into()))
        .unwrap();
    for (name, value) in headers {
        request
            .headers_mut()
            .insert(*name, header::HeaderValue::from_static(value));
    }
    request
}

pub async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TEST_TIMEOUT, wait).await.unwrap();
}

/// Reads lines until one holds `part`, and returns them all.
pub async fn read_through(client: &mut BufReader<TcpStream>, part: &str) -> String {
    let mut received = String::new();
    while !received.contains(part) {
        assert_ne!(client.read_line(&mut received).await.unwrap(), 0, "{received}");
    }
    received
}

/// Until the connection is closed or reset.
pub async fn read_rest(mut client: BufReader<TcpStream>) -> String {
    let mut received = Vec::new();
    let _ = timeout(TEST_TIMEOUT, client.read_to_end(&mut received)).await.unwrap();
    String::from_utf8_lossy(&received).into_owned()
}

/// On a paused clock, in steps that are small enough for the sockets to keep up with the timers.
pub async fn advance_time(time: Duration) {
    const STEP: Duration = Duration::from_millis(50);
    tokio::time::pause();
    for _ in 0..time.as_millis() / STEP.as_millis() {
        tokio::time::advance(STEP).await;
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
    }
    tokio::time::resume();
}
