//! A gateway on loopback, in front of copies that misbehave on request.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use rayfleet_probe::{Dialer, Health};
use rayfleet_proto::{Backend, Route, ServiceRef, StreamRoutesResponse, Tier};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::{server, table::Table};

const PATIENCE: Duration = Duration::from_secs(30);

/// What a copy does with a request. All but the last two answer probes.
#[derive(Clone, Copy, PartialEq)]
pub enum Conduct {
    /// Answers with the request's own body.
    Echo,
    Fail,
    Reset,
    /// Sends a response's head, and half of its body.
    BreakOff,
    /// Sends a chunked response's head and body, but not its end.
    BreakOffChunks,
    /// Sends one event, and keeps the stream open.
    Stream,
    /// Waits until it is told to do something else.
    Ponder,
    /// Like `Ponder`, and probes wait too.
    Freeze,
    /// Like `Ponder`, and new connections are closed at once.
    Vanish,
}

pub struct Copy {
    address: SocketAddr,
    conduct: watch::Sender<Conduct>,
    /// The head of each request but the probes.
    pub received: watch::Sender<Vec<String>>,
    pub listening: JoinHandle<()>,
}

impl Copy {
    pub async fn start(conduct: Conduct) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, conduct, received) =
            (listener.local_addr().unwrap(), watch::Sender::new(conduct), watch::Sender::default());
        let (current, log) = (conduct.subscribe(), received.clone());
        let listening = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if *current.borrow() != Conduct::Vanish {
                    tokio::spawn(respond(BufReader::new(stream), current.clone(), log.clone()));
                }
            }
        });
        Self { address, conduct, received, listening }
    }

    pub fn switch_to(&self, conduct: Conduct) {
        self.conduct.send_replace(conduct);
    }

    pub fn count(&self) -> usize {
        self.received.borrow().len()
    }
}

async fn respond(
    mut stream: BufReader<TcpStream>,
    mut conduct: watch::Receiver<Conduct>,
    log: watch::Sender<Vec<String>>,
) -> Option<()> {
    let mut head = String::new();
    while stream.read_line(&mut head).await.ok().filter(|read| *read > 0)? > 2 {}
    if head.starts_with("GET /-/healthz") {
        conduct.wait_for(|conduct| *conduct != Conduct::Freeze).await.ok()?;
        return stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.ok();
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await.ok()?;
    log.send_modify(|log| log.push(head));

    let is_waiting = |conduct: &Conduct| matches!(conduct, Conduct::Ponder | Conduct::Freeze | Conduct::Vanish);
    let chosen = *conduct.wait_for(|conduct| !is_waiting(conduct)).await.ok()?;
    let (status, sent) = match chosen {
        Conduct::BreakOffChunks => {
            return stream.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n").await.ok();
        }
        Conduct::Stream => {
            let start = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: first\n\n";
            stream.write_all(start).await.ok()?;
            return std::future::pending().await;
        }
        Conduct::Reset => return None,
        Conduct::Fail => (500, length),
        Conduct::BreakOff => (200, length / 2),
        _ => (200, length),
    };
    let head = format!("HTTP/1.1 {status} Done\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n");
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).await.ok()
}

pub struct Gateway {
    pub address: SocketAddr,
    pub table: Arc<Table>,
}

/// The first copy is the primary, named `0`, and the others are standbys.
pub fn route(copies: &[&Copy]) -> Route {
    let backend = |(index, copy): (usize, &&Copy)| Backend {
        member: index.to_string(),
        address: format!("http://{}", copy.address),
        tier: if index == 0 { Tier::Primary } else { Tier::Standby }.into(),
        weight: 0,
    };
    Route {
        service: Some(ServiceRef::new("ml", "chat")),
        hosts: vec!["chat.ml".into()],
        backends: copies.iter().enumerate().map(backend).collect(),
        retry_always: false,
        hold_millis: 20_000,
        silence_millis: 20_000,
    }
}

impl Gateway {
    pub async fn start_empty() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let gateway = Self {
            address: listener.local_addr().unwrap(),
            table: Arc::new(Table::new(Dialer { allow_loopback: true })),
        };
        tokio::spawn(server::serve(listener, gateway.table.clone(), std::future::pending()));
        gateway
    }

    /// Returns once every copy has answered a probe.
    pub async fn start(route: Route) -> Self {
        let gateway = Self::start_empty().await;
        gateway.set(route);
        let service = gateway.table.find("chat.ml").unwrap();
        until(|| service.route().backends.iter().all(|backend| backend.upstream.health() == Health::Answering)).await;
        gateway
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
