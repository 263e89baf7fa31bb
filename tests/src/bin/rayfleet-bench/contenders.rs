//! The three proxies. Each has one thread, no access log, and adds a forwarding header.

use std::{env, fs, net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Run, peers, until};
use serde_json::{Value, json};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

pub const HOST: &str = "bench.default";
const CONNECTIONS: usize = 6000;

pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    pub process: Child,
}

impl Contender {
    /// A number from its `/proc/PID/status`, in KiB.
    pub fn memory(&self) -> Result<u64> {
        let status = fs::read_to_string(self.proc("status")?)?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("it has ended")?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }

    /// In user and kernel mode together.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut nanoseconds = 0.0;
        for thread in fs::read_dir(self.proc("task")?)? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += times.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(nanoseconds / 1e9)
    }

    fn proc(&self, file: &str) -> Result<String> {
        Ok(format!("/proc/{}/{file}", self.process.id().context("it has ended")?))
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

pub async fn start(folder: &Path, backend: SocketAddr) -> Result<Vec<Contender>> {
    let mut contenders = Vec::new();
    for name in ["rayfleet", "HAProxy", "nginx"] {
        let address = free_address()?;
        let process = match name {
            "rayfleet" => gateway(folder, address, backend).await?,
            "HAProxy" => haproxy(folder, address, backend)?,
            _ => nginx(folder, address, backend)?,
        };
        until(&format!("{name} listens"), 30, async || Ok(TcpStream::connect(address).await?)).await?;
        contenders.push(Contender { name, address, process });
    }
    Ok(contenders)
}

/// It joins a real fleet, and is then started again with a route to the backend in its saved table.
async fn gateway(folder: &Path, address: SocketAddr, backend: SocketAddr) -> Result<Child> {
    let programs = env::current_exe()?;
    let program = |name: &str| {
        let mut command = Command::new(programs.with_file_name(name));
        command.current_dir(folder).env("TOKIO_WORKER_THREADS", "1");
        command
    };
    let mut control_plane = program("rayfleet-control-plane");
    control_plane.args(["--data-dir=fleet", &format!("--listen={}", free_address()?)]);
    let mut control_plane = control_plane.start(&folder.join("control-plane.log"))?;
    let create = ["--config=fleet/admin.yaml", "token", "create", "--gateway=bench"];
    let token = until("the control plane answers", 30, async || program("rayfleet").args(create).run().await).await?;

    let (mut gateway, saved) = (program("rayfleet-gateway"), folder.join("gateway/routes.json"));
    gateway.args(["--data-dir=gateway", "--allow-loopback", &format!("--listen={address}"), "--join", token.trim()]);
    let mut first_run = gateway.start(&folder.join("gateway.log"))?;
    let mut table: Value =
        until("it has a table", 30, async || Ok(serde_json::from_slice(&fs::read(&saved)?)?)).await?;
    tokio::try_join!(first_run.kill(), control_plane.kill())?;
    ensure!(table["table"]["routes"] == json!([]), "the saved table has another shape");
    table["table"]["routes"] = json!([{
        "service": {"namespace": "default", "name": "bench"},
        "hosts": [HOST],
        "backends": [{"member": "east", "address": format!("http://{backend}"), "tier": "TIER_PRIMARY", "weight": 100}],
        "retryAlways": true,
        "holdMillis": 30_000,
        "silenceMillis": 5000,
    }]);
    fs::write(saved, table.to_string())?;
    gateway.start(&folder.join("gateway.log"))
}

fn haproxy(folder: &Path, address: SocketAddr, backend: SocketAddr) -> Result<Child> {
    let config = format!(
        "global
          nbthread 1
          maxconn {CONNECTIONS}
        listen bench
          mode http
          bind {address}
          timeout connect 5s
          timeout client 5m
          timeout server 5m
          option forwardfor
          http-reuse always
          server east {backend}\n"
    );
    peers::start_haproxy(folder, &config)
}

fn nginx(folder: &Path, address: SocketAddr, backend: SocketAddr) -> Result<Child> {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};")).concat();
    let connections = 2 * CONNECTIONS;
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections {connections}; }}
        http {{
          access_log off; keepalive_requests 100000000; {temporary}
          upstream east {{ server {backend}; keepalive 256; keepalive_requests 100000000; }}
          server {{
            listen {address};
            location / {{
              proxy_pass http://east; proxy_http_version 1.1; proxy_buffering off;
              proxy_set_header Connection ''; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            }}
          }}
        }}"
    );
    fs::write(folder.join("nginx.conf"), config)?;
    let mut nginx = peers::unpacked("proxies", "usr/sbin/nginx")?;
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).start(&folder.join("nginx.log"))
}
