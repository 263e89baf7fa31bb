//! Stands in for the kubelet and for Ray beside a light member, for faults that a real Ray cannot show on cue.
//! Each RayCluster's pods get one loopback address, by which a request is told apart.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rayfleet_lab::{Member, until};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use super::objects::{Objects, name, text};

const DASHBOARD_PORT: u16 = 8265;
/// The dashboard, the proxy and the metrics.
const PORTS: [u16; 3] = [DASHBOARD_PORT, 8000, 8080];

pub struct Head {
    cluster: String,
    pub config: Option<Value>,
    /// The status of every application. With `ABSENT`, Ray accepts a config and lists nothing.
    pub status: &'static str,
    /// The status from the moment of the next submission on, so that no check sees the new config with the old one.
    pub next_status: Option<&'static str>,
    pub dashboard_is_up: bool,
    pub proxy_is_up: bool,
    pub ongoing_requests: u32,
    pub submissions: usize,
    pub checks: usize,
}

type Heads = Arc<Mutex<HashMap<IpAddr, Head>>>;

pub struct FakeRay {
    heads: Heads,
    _servers: JoinSet<()>,
}

impl FakeRay {
    pub async fn start() -> Result<Self> {
        let (heads, mut servers) = (Heads::default(), JoinSet::new());
        for port in PORTS {
            // The last test's listener may take a moment to close.
            let bind = async || Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?);
            servers.spawn(serve(until("the port is free", 10, bind).await?, heads.clone()));
        }
        Ok(Self {
            heads,
            _servers: servers,
        })
    }

    /// Waits for a RayCluster that has not been started yet, makes its `count` pods ready, and returns its name.
    pub async fn start_next(&self, member: &Member, count: usize, status: &'static str) -> Result<String> {
        let (cluster, pods) = until("a new RayCluster has its pods", 60, async || {
            let mut pods = member.list("pods").await?;
            let cluster_of = |pod: &Value| text(&pod["metadata"]["labels"]["ray.io/cluster"]).to_owned();
            let is_new = |cluster: &String| self.heads.lock().values().all(|head| head.cluster != *cluster);
            let cluster = pods.iter().map(cluster_of).find(is_new).context("there is none")?;
            pods.retain(|pod| cluster_of(pod) == cluster);
            (pods.len() == count)
                .then_some((cluster, pods))
                .context("it has too few")
        })
        .await?;
        let address = {
            let mut heads = self.heads.lock();
            let address = IpAddr::from([127, 1, 0, u8::try_from(heads.len() + 1)?]);
            let (config, cluster) = (None, cluster.clone());
            let (dashboard_is_up, proxy_is_up, ongoing_requests, submissions, checks) = (true, true, 0, 0, 0);
            let head = Head {
                cluster,
                config,
                status,
                next_status: None,
                dashboard_is_up,
                proxy_is_up,
                ongoing_requests,
                submissions,
                checks,
            };
            heads.insert(address, head);
            address
        };
        for pod in pods {
            let status =
                json!({"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]});
            member
                .patch(&format!("pod/{}", name(&pod)), json!({"status": status}))
                .await?;
        }
        Ok(cluster)
    }

    pub fn head(&self, cluster: &str) -> MappedMutexGuard<'_, Head> {
        MutexGuard::map(self.heads.lock(), |heads| {
            heads
                .values_mut()
                .find(|head| head.cluster == cluster)
                .expect("that RayCluster was never started")
        })
    }

    pub async fn until(&self, cluster: &str, what: &str, test: impl Fn(&Head) -> bool) -> Result<()> {
        until(&format!("{cluster} {what}"), 60, async || {
            test(&self.head(cluster)).then_some(()).context("not yet")
        })
        .await
    }

    /// Waits until the agent has read the dashboard `count` more times.
    pub async fn wait_for_checks(&self, cluster: &str, count: usize) -> Result<()> {
        let before = self.head(cluster).checks;
        self.until(cluster, "has been checked", |head| head.checks >= before + count)
            .await
    }
}

async fn serve(listener: TcpListener, heads: Heads) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let Ok(address) = stream.local_addr() else { continue };
        let heads = heads.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let heads = heads.clone();
            async move {
                let (request, body) = request.into_parts();
                let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                // As the dashboard of Ray 2.46 does.
                if address.port() == DASHBOARD_PORT && !request.headers.contains_key(header::USER_AGENT) {
                    return Response::builder()
                        .status(StatusCode::INTERNAL_SERVER_ERROR)
                        .body(Full::default());
                }
                let mut heads = heads.lock();
                let answer = heads
                    .get_mut(&address.ip())
                    .and_then(|it| it.answer(&request.method, request.uri.path(), &body));
                let status = if answer.is_some() {
                    StatusCode::OK
                } else {
                    StatusCode::SERVICE_UNAVAILABLE
                };
                Response::builder()
                    .status(status)
                    .body(Full::new(Bytes::from(answer.unwrap_or_default())))
            }
        });
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

impl Head {
    pub fn import_path(&self) -> &str {
        self.config
            .as_ref()
            .map_or("", |config| text(&config["applications"][0]["import_path"]))
    }

    fn answer(&mut self, method: &Method, path: &str, body: &[u8]) -> Option<String> {
        match path {
            "/-/healthz" => self.proxy_is_up.then(String::new),
            "/metrics" => Some(format!(
                "ray_serve_num_ongoing_http_requests{{}} {}\n",
                self.ongoing_requests
            )),
            _ if method == Method::PUT => {
                self.config = Some(serde_json::from_slice(body).ok().filter(|_| self.dashboard_is_up)?);
                self.submissions += 1;
                self.status = self.next_status.take().unwrap_or(self.status);
                Some(String::new())
            }
            _ => {
                self.checks += 1;
                self.dashboard_is_up.then(|| self.describe().to_string())
            }
        }
    }

    fn describe(&self) -> Value {
        let config = self
            .config
            .clone()
            .filter(|_| self.status != "ABSENT")
            .unwrap_or_default();
        let is_running = self.status == "RUNNING";
        let replicas = if is_running && config["target_capacity"] != 0.0 {
            json!([{"state": "RUNNING"}])
        } else {
            json!([])
        };
        let applications = config["applications"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|application| {
                let details = json!({
                    "status": self.status,
                    "message": if is_running { "" } else { "Traceback:\nImportError: no weights" },
                    "deployed_app_config": application,
                    "deployments": {"Model": {"status": "HEALTHY", "target_num_replicas": 1, "replicas": replicas}},
                });
                (text(&application["name"]).to_owned(), details)
            });
        let applications: serde_json::Map<_, _> = applications.collect();
        json!({"applications": applications, "target_capacity": config["target_capacity"]})
    }
}
