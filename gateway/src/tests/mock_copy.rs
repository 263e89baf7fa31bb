//! A copy that misbehaves when a test tells it to.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use socket2::{SockFilter, SockRef};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
};

pub const POISON: &str = "poison";

/// What a copy does with a request. All but the last three answer probes.
#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    /// Answers with the request's own body.
    Echo,
    /// The same, and keeps the connection.
    EchoKeepAlive,
    /// Answers 500, as an application that raises does.
    Fail,
    /// Answers as Serve does when the replica dies.
    Die,
    /// Like `Die` if the body is [`POISON`], and otherwise like `Echo`.
    DieOfPoison,
    /// Answers as Serve's proxy does at `max_queued_requests`.
    Shed,
    /// Answers 503 in the application's own words.
    Busy,
    /// Like `Busy`, to probes too.
    EmptyIngress,
    /// Like `Hang`, and every third probe gets an error, as from a Service with one draining pod of three.
    OnePodDrains,
    /// Answers 502, as an ingress does whose backend has died, and its probes get an error.
    BadGateway,
    /// Takes an upgrade, and then sends back every byte.
    Tunnel,
    Reset,
    /// Sends a response's head, and half of its body.
    BreakOff,
    /// Sends the request's body as one chunk, but not the response's end.
    BreakOffChunks,
    /// Sends a response's head and half of its body, and then nothing.
    Stall,
    /// Sends one event, and keeps the stream open.
    Stream,
    /// Waits until it is told to do something else.
    Hang,
    /// Like `Echo`, but probes wait.
    HangProbes,
    /// Like `Hang`, and probes wait too.
    Freeze,
    /// Like `Hang`, and new connections are closed at once.
    DropConnections,
}

pub struct MockCopy {
    pub address: SocketAddr,
    behaviour: watch::Sender<Behaviour>,
    /// The head of each request but the probes, and where it came from.
    pub received: watch::Sender<Vec<String>>,
    /// How many connections it has taken.
    pub connections: Arc<AtomicUsize>,
    pub listening: JoinHandle<()>,
    listener: Weak<TcpListener>,
}

impl MockCopy {
    pub async fn start(behaviour: Behaviour) -> Self {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.local_addr().unwrap();
        let (behaviour, current) = watch::channel(behaviour);
        let received = watch::Sender::default();
        let log = received.clone();
        let handle = Arc::downgrade(&listener);
        let connections = Arc::<AtomicUsize>::default();
        let count = connections.clone();
        let listening = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let number = count.fetch_add(1, Ordering::Relaxed);
                if *current.borrow() != Behaviour::DropConnections {
                    let mut stream = BufReader::new(stream);
                    let mut behaviour = current.clone();
                    let log = log.clone();
                    tokio::spawn(
                        async move { while respond(&mut stream, number, &mut behaviour, &log).await.is_some() {} },
                    );
                }
            }
        });
        Self {
            address,
            behaviour,
            received,
            connections,
            listening,
            listener: handle,
        }
    }

    /// From now on the kernel drops each packet that would open a connection, silently.
    pub fn become_black_hole(&self) {
        const RETURN: u16 = 6;
        SockRef::from(&*self.listener.upgrade().unwrap())
            .attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])
            .unwrap();
    }

    pub fn switch_to(&self, behaviour: Behaviour) {
        self.behaviour.send_replace(behaviour);
    }

    pub fn count(&self) -> usize {
        self.received.borrow().len()
    }
}

fn text(status: u16, fields: &str, body: &str) -> Vec<u8> {
    let common = format!(
        "content-type: text/plain; charset=utf-8\r\ncontent-length: {}",
        body.len()
    );
    format!("HTTP/1.1 {status} Done\r\n{fields}{common}\r\nconnection: close\r\n\r\n{body}").into()
}

/// Answers one request. `None` closes the connection.
async fn respond(
    stream: &mut BufReader<TcpStream>,
    connection: usize,
    behaviour: &mut watch::Receiver<Behaviour>,
    log: &watch::Sender<Vec<String>>,
) -> Option<()> {
    let mut head = String::new();
    while stream.read_line(&mut head).await.ok().filter(|read| *read > 0)? > 2 {}
    if head.starts_with("GET /-/healthz") {
        let probes_hang = |behaviour: &Behaviour| matches!(behaviour, Behaviour::Freeze | Behaviour::HangProbes);
        let current = *behaviour.wait_for(|behaviour| !probes_hang(behaviour)).await.ok()?;
        let status = match current {
            Behaviour::EmptyIngress | Behaviour::BadGateway => 503,
            Behaviour::OnePodDrains if connection.is_multiple_of(3) => 503,
            _ => 200,
        };
        return stream
            .write_all(format!("HTTP/1.1 {status} Done\r\ncontent-length: 0\r\n\r\n").as_bytes())
            .await
            .ok();
    }
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
        .unwrap_or(0);
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await.ok()?;
    let peer = stream.get_ref().peer_addr().ok()?;
    log.send_modify(|log| log.push(format!("{head}from {peer}")));

    let is_waiting = |behaviour: &Behaviour| {
        matches!(
            behaviour,
            Behaviour::Hang | Behaviour::Freeze | Behaviour::DropConnections | Behaviour::OnePodDrains
        )
    };
    let chosen = *behaviour.wait_for(|behaviour| !is_waiting(behaviour)).await.ok()?;
    let answer = |status: u16, sent: usize| {
        let connection = if chosen == Behaviour::EchoKeepAlive {
            "keep-alive"
        } else {
            "close"
        };
        let head = format!("HTTP/1.1 {status} Done\r\ncontent-length: {length}\r\nconnection: {connection}\r\n\r\n");
        [head.as_bytes(), &body[..sent]].concat()
    };
    let bytes = match chosen {
        Behaviour::BreakOffChunks => {
            let head = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{length:x}\r\n");
            [head.as_bytes(), &body, b"\r\n"].concat()
        }
        Behaviour::Stream => b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: first\n\n".into(),
        Behaviour::Tunnel => b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n".into(),
        Behaviour::Reset => return stream.get_ref().set_zero_linger().ok().and(None),
        Behaviour::Fail => text(500, "x-request-id: 1\r\n", "Internal Server Error"),
        Behaviour::DieOfPoison if body != POISON.as_bytes() => answer(200, length),
        Behaviour::Die | Behaviour::DieOfPoison => text(500, "", "Internal Server Error"),
        Behaviour::Shed => text(503, "x-request-id: 1\r\n", "Request dropped due to backpressure."),
        Behaviour::BadGateway => answer(502, length),
        Behaviour::Busy | Behaviour::EmptyIngress => answer(503, length),
        Behaviour::BreakOff | Behaviour::Stall => answer(200, length / 2),
        _ => answer(200, length),
    };
    stream.write_all(&bytes).await.ok()?;
    match chosen {
        Behaviour::EchoKeepAlive => Some(()),
        Behaviour::Stream | Behaviour::Stall => std::future::pending().await,
        Behaviour::Tunnel => {
            let (mut reader, mut writer) = stream.get_mut().split();
            tokio::io::copy(&mut reader, &mut writer).await.ok().and(None)
        }
        _ => None,
    }
}
