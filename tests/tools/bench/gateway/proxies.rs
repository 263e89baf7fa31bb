//! The proxies. Each has one thread and no access log, and all but the bare one add a forwarding header.

use std::{env, fs, net::SocketAddr, path::Path};

use anyhow::{Result, ensure};
use rayfleet_lab::{Run, Usage, tools, until};
use serde_json::{Value, json};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::loopback::{free_address, program};

pub const HOST: &str = "bench.default";
pub const BARE: &str = "hyper alone";
pub const RESUMING: &str = "rayfleet with resumeStreams";
pub const NAMES: [&str; 4] = ["rayfleet", "HAProxy", "nginx", BARE];
const CONNECTIONS: usize = 6000;

pub struct Proxy {
    pub address: SocketAddr,
    pub usage: Usage,
    _process: Child,
}

pub async fn start(name: &str, folder: &Path, backend: SocketAddr) -> Result<Proxy> {
    let address = free_address()?;
    let process = match name {
        "rayfleet" | RESUMING => gateway(folder, address, backend, name == RESUMING).await?,
        "HAProxy" => haproxy(folder, address, backend)?,
        "nginx" => nginx(folder, address, backend)?,
        _ => Command::new(env::current_exe()?)
            .args(["bare-proxy", &address.to_string(), &backend.to_string()])
            .start(&folder.join("bare.log"))?,
    };
    until(&format!("{name} listens"), 30, async || {
        Ok(TcpStream::connect(address).await?)
    })
    .await?;
    Ok(Proxy {
        address,
        usage: Usage::of(&process)?,
        _process: process,
    })
}

/// The gateway joins a real fleet, and is then started again with a route to the backend in its saved table.
async fn gateway(folder: &Path, address: SocketAddr, backend: SocketAddr, resumes_streams: bool) -> Result<Child> {
    let mut control_plane = program(folder, "rayfleet-control-plane")?;
    control_plane.args(["--data-dir=fleet", &format!("--listen={}", free_address()?)]);
    let mut control_plane = control_plane.start(&folder.join("control-plane.log"))?;
    let create = ["--config=fleet/admin.yaml", "token", "create", "--gateway=bench"];
    let token = until("the control plane answers", 30, async || {
        program(folder, "rayfleet")?.args(create).run().await
    })
    .await?;

    let (mut gateway, saved) = (program(folder, "rayfleet-gateway")?, folder.join("gateway/routes.json"));
    gateway.env("TOKIO_WORKER_THREADS", "1");
    gateway.args([
        "--data-dir=gateway",
        "--allow-loopback",
        &format!("--listen={address}"),
        "--join",
        token.trim(),
    ]);
    let mut first_run = gateway.start(&folder.join("gateway.log"))?;
    let mut table: Value = until("it has a table", 30, async || {
        Ok(serde_json::from_slice(&fs::read(&saved)?)?)
    })
    .await?;
    tokio::try_join!(first_run.kill(), control_plane.kill())?;
    ensure!(
        table["table"]["routes"] == json!([]),
        "the saved table has another shape"
    );
    table["table"]["routes"] = json!([{
        "service": {"namespace": "default", "name": "bench"},
        "hosts": [HOST],
        "backends": [{"member": "east", "address": format!("http://{backend}"), "tier": "TIER_PRIMARY", "weight": 100}],
        "retryAlways": true,
        "holdMillis": 30_000,
        "silenceMillis": 5000,
    }]);
    if resumes_streams {
        table["table"]["routes"][0]["openAi"] =
            json!({"resumeStreams": true, "streamIdleMillis": 120_000, "atAnyPath": true});
    }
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
    tools::start_haproxy(folder, &config)
}

fn nginx(folder: &Path, address: SocketAddr, backend: SocketAddr) -> Result<Child> {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"))
        .concat();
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
    let mut nginx = tools::unpacked("proxies", "usr/sbin/nginx")?;
    nginx
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(folder)
        .start(&folder.join("nginx.log"))
}
