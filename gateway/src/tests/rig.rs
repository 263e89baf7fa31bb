//! A gateway on loopback, and its clients.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use clap::Parser;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use rayfleet_probe::{DialOptions, Dialer, Health};
use rayfleet_proto::{Backend, Route, ServiceRef, StreamRoutesResponse, Tier};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::copy::Copy;
use crate::{
    proxy::{Proxy, Settings},
    server::{self, Listener},
    table::Table,
    upstream::Upstream,
};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    dial: DialOptions,
}

pub struct Gateway {
    pub address: SocketAddr,
    pub table: Arc<Table>,
    pub proxy: Arc<Proxy>,
    pub terminate: Arc<Notify>,
    pub serving: JoinHandle<()>,
}

/// The first copy is the primary, named `0`, and the others are standbys.
pub fn route(copies: &[&Copy]) -> Route {
    let backend = |(index, copy): (usize, &&Copy)| Backend {
        member: index.to_string(),
        address: format!("http://{}", copy.address),
        tier: if index == 0 { Tier::Primary } else { Tier::Standby }.into(),
        ..Backend::default()
    };
    Route {
        service: Some(ServiceRef::new("ml", "chat")),
        hosts: vec!["chat.ml".into()],
        backends: copies.iter().enumerate().map(backend).collect(),
        retry_always: false,
        binding_weights: false,
        uncertain: false,
        hold_millis: 20_000,
        silence_millis: 20_000,
    }
}

impl Gateway {
    pub async fn start_empty(flags: &[&str], tls: Option<TlsAcceptor>) -> Self {
        let Flags { settings, dial } = Flags::parse_from(["gateway", "--allow-loopback"].iter().chain(flags));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, table) = (socket.local_addr().unwrap(), Arc::new(Table::new(Dialer::new(&dial).unwrap())));
        let (proxy, terminate) = (Arc::new(Proxy::new(table.clone(), settings, None)), Arc::new(Notify::new()));
        let serve = server::serve(vec![Listener { socket, tls }], proxy.clone(), terminate.clone().notified_owned());
        Self { address, table, proxy, terminate, serving: tokio::spawn(serve) }
    }

    pub async fn start(route: Route) -> Self {
        Self::start_with(&[], route).await
    }

    /// Returns once every copy has answered a probe.
    pub async fn start_with(flags: &[&str], route: Route) -> Self {
        let (gateway, count) = (Self::start_empty(flags, None).await, route.backends.len());
        gateway.set(route);
        until(|| (0..count).all(|index| gateway.upstream(index).health() == Health::Answering)).await;
        gateway
    }

    pub fn upstream(&self, index: usize) -> Arc<Upstream> {
        self.table.find("chat.ml").unwrap().route().backends[index].upstream.clone()
    }

    /// For what no HTTP library would send.
    pub async fn send_bytes(&self, bytes: &str) -> BufReader<TcpStream> {
        let mut client = BufReader::new(TcpStream::connect(self.address).await.unwrap());
        client.write_all(bytes.as_bytes()).await.unwrap();
        client
    }

    pub fn set(&self, route: Route) {
        self.table.apply(StreamRoutesResponse { complete: true, routes: vec![route], ..Default::default() });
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
        tokio::spawn(async { timeout(PATIENCE, exchange).await.unwrap() })
    }

    /// Returns once the gateway has taken the request up.
    pub async fn send_and_see_held(&self, request: Request<Full<Bytes>>) -> JoinHandle<hyper::Result<Response<Bytes>>> {
        let service = self.table.find("chat.ml").unwrap();
        let users = Arc::strong_count(&service);
        let sent = self.send(request);
        until(|| Arc::strong_count(&service) > users).await;
        sent
    }

    pub async fn outcome_of(&self, request: Request<Full<Bytes>>) -> String {
        outcome(self.send(request)).await
    }
}

/// The status, and the member that answered or the gateway's own reason.
pub async fn outcome(sent: JoinHandle<hyper::Result<Response<Bytes>>>) -> String {
    let Ok(response) = sent.await.unwrap() else { return "cut".into() };
    let source = ["x-rayfleet-member", "x-rayfleet-error"].iter().find_map(|name| response.headers().get(*name));
    format!("{} {}", response.status().as_u16(), source.unwrap().to_str().unwrap())
}

pub fn request(method: &str, headers: &[(&'static str, &'static str)], body: impl Into<Bytes>) -> Request<Full<Bytes>> {
    let mut request =
        Request::builder().method(method).header(header::HOST, "chat.ml").body(Full::new(body.into())).unwrap();
    for (name, value) in headers {
        request.headers_mut().insert(*name, header::HeaderValue::from_static(value));
    }
    request
}

pub async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap();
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
    let _ = timeout(PATIENCE, client.read_to_end(&mut received)).await.unwrap();
    String::from_utf8_lossy(&received).into_owned()
}

/// On a paused clock, in steps that are small enough for the sockets to keep up with the timers.
pub async fn let_time_pass(time: Duration) {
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
