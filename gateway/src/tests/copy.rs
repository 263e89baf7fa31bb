//! A copy that misbehaves on request.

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

/// What a copy does with a request. All but the last three answer probes.
#[derive(Clone, Copy, PartialEq)]
pub enum Conduct {
    /// Answers with the request's own body.
    Echo,
    /// The same, and keeps the connection.
    EchoAndStay,
    Fail,
    Busy,
    /// Like `Busy`, to probes too.
    Hollow,
    /// Takes an upgrade, and then sends back every byte.
    Tunnel,
    Reset,
    /// Sends a response's head, and half of its body.
    BreakOff,
    /// Sends a chunked response's head and body, but not its end.
    BreakOffChunks,
    /// Sends a response's head and half of its body, and then nothing.
    Stall,
    /// Sends one event, and keeps the stream open.
    Stream,
    /// Waits until it is told to do something else.
    Ponder,
    /// Like `Echo`, but probes wait.
    Labour,
    /// Like `Ponder`, and probes wait too.
    Freeze,
    /// Like `Ponder`, and new connections are closed at once.
    Vanish,
}

pub struct Copy {
    pub address: SocketAddr,
    conduct: watch::Sender<Conduct>,
    /// The head of each request but the probes, and where it came from.
    pub received: watch::Sender<Vec<String>>,
    /// How many connections it has taken.
    pub connections: Arc<AtomicUsize>,
    pub listening: JoinHandle<()>,
    listener: Weak<TcpListener>,
}

impl Copy {
    pub async fn start(conduct: Conduct) -> Self {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (address, conduct, received) =
            (listener.local_addr().unwrap(), watch::Sender::new(conduct), watch::Sender::default());
        let (current, log, handle) = (conduct.subscribe(), received.clone(), Arc::downgrade(&listener));
        let connections = Arc::<AtomicUsize>::default();
        let count = connections.clone();
        let listening = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::Relaxed);
                if *current.borrow() != Conduct::Vanish {
                    let (mut stream, mut conduct, log) = (BufReader::new(stream), current.clone(), log.clone());
                    tokio::spawn(async move { while respond(&mut stream, &mut conduct, &log).await.is_some() {} });
                }
            }
        });
        Self { address, conduct, received, connections, listening, listener: handle }
    }

    /// From now on the kernel drops each packet that would open a connection, without a word.
    pub fn become_black_hole(&self) {
        const RETURN: u16 = 6;
        SockRef::from(&*self.listener.upgrade().unwrap()).attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)]).unwrap();
    }

    pub fn switch_to(&self, conduct: Conduct) {
        self.conduct.send_replace(conduct);
    }

    pub fn count(&self) -> usize {
        self.received.borrow().len()
    }
}

/// Nothing if the connection is to be closed.
async fn respond(
    stream: &mut BufReader<TcpStream>,
    conduct: &mut watch::Receiver<Conduct>,
    log: &watch::Sender<Vec<String>>,
) -> Option<()> {
    let mut head = String::new();
    while stream.read_line(&mut head).await.ok().filter(|read| *read > 0)? > 2 {}
    if head.starts_with("GET /-/healthz") {
        let status = if *conduct.wait_for(|it| !matches!(it, Conduct::Freeze | Conduct::Labour)).await.ok()?
            == Conduct::Hollow
        {
            503
        } else {
            200
        };
        return stream.write_all(format!("HTTP/1.1 {status} Done\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.ok();
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await.ok()?;
    let peer = stream.get_ref().peer_addr().ok()?;
    log.send_modify(|log| log.push(format!("{head}from {peer}")));

    let is_waiting = |conduct: &Conduct| matches!(conduct, Conduct::Ponder | Conduct::Freeze | Conduct::Vanish);
    let chosen = *conduct.wait_for(|conduct| !is_waiting(conduct)).await.ok()?;
    let answer = |status: u16, sent: usize| {
        let connection = if chosen == Conduct::EchoAndStay { "keep-alive" } else { "close" };
        let head = format!("HTTP/1.1 {status} Done\r\ncontent-length: {length}\r\nconnection: {connection}\r\n\r\n");
        [head.as_bytes(), &body[..sent]].concat()
    };
    let bytes = match chosen {
        Conduct::BreakOffChunks => b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n".into(),
        Conduct::Stream => b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: first\n\n".into(),
        Conduct::Tunnel => b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n".into(),
        Conduct::Reset => return stream.get_ref().set_zero_linger().ok().and(None),
        Conduct::Fail => answer(500, length),
        Conduct::Busy | Conduct::Hollow => answer(503, length),
        Conduct::BreakOff | Conduct::Stall => answer(200, length / 2),
        _ => answer(200, length),
    };
    stream.write_all(&bytes).await.ok()?;
    match chosen {
        Conduct::EchoAndStay => Some(()),
        Conduct::Stream | Conduct::Stall => std::future::pending().await,
        Conduct::Tunnel => {
            let (mut reader, mut writer) = stream.get_mut().split();
            tokio::io::copy(&mut reader, &mut writer).await.ok().and(None)
        }
        _ => None,
    }
}
