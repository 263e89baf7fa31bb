//! A control plane, a gateway and stand-ins for Ray on loopback. The fixtures name their addresses, so those are fixed.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    env,
    fs::{self, File},
    future::poll_fn,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use rayfleet_lab::{Run, until};
use rayfleet_startup::{config, tls::Credentials};
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpSocket},
    process::Child,
    task::JoinSet,
};
use tonic::{body::Body, client::GrpcService};

use crate::build::Build;

/// Not 127.0.0.1, where a developer's own servers are.
const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 82, 70, 1));
pub const CONTROL_PLANE: SocketAddr = SocketAddr::new(HOST, 17443);
pub const GATEWAY: SocketAddr = SocketAddr::new(HOST, 18080);
pub const CONTROL_PLANE_METRICS: SocketAddr = SocketAddr::new(HOST, 19090);
pub const GATEWAY_METRICS: SocketAddr = SocketAddr::new(HOST, 19091);
pub const MEMBERS: [&str; 4] = ["east", "west", "north", "south"];
pub const PATIENCE: u64 = 60;

/// Where all copies in a member answer.
pub fn copy_address(member: &str) -> SocketAddr {
    SocketAddr::new(
        HOST,
        18000 + MEMBERS.iter().take_while(|name| **name != member).count() as u16,
    )
}

/// The data folders are `control-plane` and `gateway` in the build's home.
pub struct Loopback<'a> {
    pub build: &'a Build,
    servers: BTreeMap<&'static str, Child>,
    copies: BTreeMap<&'static str, JoinSet<()>>,
    /// Dead members' ports, which stay ours and refuse connections.
    refusing: Vec<TcpSocket>,
    _lock: File,
}

impl<'a> Loopback<'a> {
    /// Waits until no other test has the addresses. Fails if anything else does, before a program could dial it.
    pub async fn open(build: &'a Build) -> Result<Self> {
        let lock_path = env::temp_dir().join("rayfleet-release-tests.lock");
        let lock = File::create(&lock_path).or_else(|_| File::open(&lock_path))?;
        lock.lock()?;
        let bind = async |address: SocketAddr| {
            until(&format!("{address} is free"), 10, async || {
                Ok(TcpListener::bind(address).await?)
            })
            .await
        };
        for address in [CONTROL_PLANE, GATEWAY, CONTROL_PLANE_METRICS, GATEWAY_METRICS] {
            bind(address).await?;
        }
        let mut copies = BTreeMap::new();
        for member in MEMBERS {
            let listener = bind(copy_address(member)).await?;
            copies
                .entry(member)
                .or_insert_with(JoinSet::new)
                .spawn(answer_everything(listener));
        }
        Ok(Self {
            build,
            servers: BTreeMap::new(),
            copies,
            refusing: Vec::new(),
            _lock: lock,
        })
    }

    pub async fn kill_copies(&mut self, member: &str) -> Result<()> {
        self.copies
            .remove(member)
            .context("they are dead already")?
            .shutdown()
            .await;
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(copy_address(member))?;
        self.refusing.push(socket);
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.build.home().join(name)
    }

    /// Starts a server, and returns once `check` passes. If it never does, the error has the server's log.
    async fn start(&mut self, name: &'static str, flags: &str, check: impl AsyncFn(&Self) -> Result<()>) -> Result<()> {
        let log = self.path(&format!("{name}.log"));
        let server = self
            .build
            .command(&format!("rayfleet-{name} --data-dir={name} --allow-loopback {flags}"))
            .start(&log)?;
        self.servers.insert(name, server);
        let what = format!("the {name} is up");
        let started = until(&what, PATIENCE, async || {
            if let Some(status) = self.servers.get_mut(name).context("it was not started")?.try_wait()? {
                return Ok(Err(anyhow::anyhow!("the {name} ended with {status}")));
            }
            check(self).await.map(Ok)
        });
        started
            .await
            .flatten()
            .with_context(|| fs::read_to_string(log).unwrap_or_default())
    }

    pub async fn start_control_plane(&mut self, flags: &str) -> Result<()> {
        let flags =
            format!("--listen={CONTROL_PLANE} --metrics-listen={CONTROL_PLANE_METRICS} --key-file=seal.key {flags}");
        self.start("control-plane", &flags, async |fleet| {
            fleet.rayfleet("status").await.map(drop)
        })
        .await
    }

    pub async fn start_gateway(&mut self, flags: &str) -> Result<()> {
        let flags = format!("--listen={GATEWAY} --metrics-listen={GATEWAY_METRICS} {flags}");
        self.start("gateway", &flags, async |_| {
            let answer = rayfleet_lab::get(GATEWAY, "/-/rayfleet/ready").await?;
            ensure!(answer.starts_with("200"), "{answer}");
            Ok(())
        })
        .await
    }

    pub async fn kill(&mut self, server: &str) -> Result<()> {
        Ok(self.servers.remove(server).context("it is not running")?.kill().await?)
    }

    /// Into the control plane's data folder, with the control plane stopped.
    pub async fn restore(&self, backup: &str) -> Result<()> {
        let line =
            format!("rayfleet-control-plane restore --from={backup} --data-dir=control-plane --key-file=seal.key");
        self.build.command(&line).run().await.map(drop)
    }

    pub async fn rayfleet(&self, arguments: &str) -> Result<String> {
        let mut command = self.build.command(&format!("rayfleet {arguments}"));
        command.env("RAYFLEET_CONFIG", "control-plane/admin.yaml").run().await
    }

    pub fn admin(&self) -> Result<Credentials> {
        config::read(&self.path("control-plane/admin.yaml"))
    }

    /// `request` is `METHOD PATH`.
    pub async fn rest(&self, request: &str, body: Option<Value>) -> Result<Value> {
        let (method, path) = request.split_once(' ').context("a request needs a method and a path")?;
        let body = Body::new(Full::<Bytes>::from(
            body.map(|body| body.to_string()).unwrap_or_default(),
        ));
        let mut channel = self.admin()?.connect_directly(CONTROL_PLANE).await?;
        poll_fn(|context| channel.poll_ready(context)).await?;
        let response = channel
            .call(Request::builder().method(method).uri(path).body(body)?)
            .await?;
        let status = response.status();
        let answer: Value = serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?;
        ensure!(status.is_success(), "{request}: {status} {answer}");
        Ok(answer)
    }

    /// The member that answers a request through the gateway.
    pub async fn member_behind(&self, host: &str) -> Result<String> {
        let request = Request::get(format!("http://{GATEWAY}/"))
            .header("host", host)
            .body(Empty::<Bytes>::new())?;
        let response = Client::builder(TokioExecutor::new())
            .build_http()
            .request(request)
            .await?;
        ensure!(response.status().is_success(), "{host}: {}", response.status());
        Ok(response
            .headers()
            .get("x-rayfleet-member")
            .context("no member is named")?
            .to_str()?
            .to_owned())
    }
}

async fn answer_everything(listener: TcpListener) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new("success".to_owned())));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
    }
}
