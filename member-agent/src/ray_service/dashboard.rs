//! Ray Serve's REST API, on a head's dashboard.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;

const APPLICATIONS: &str = "/api/serve/applications/";
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The first submission starts Serve, and Ray waits up to 60 s for its proxies.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(70);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Ray lists every replica, at about half a KiB each.
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub struct Dashboard(Client<HttpConnector, Full<Bytes>>);

pub struct Head<'a> {
    pub address: SocketAddr,
    pub token: Option<&'a str>,
}

/// The part of Ray's answer that the agent reads.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServeState {
    pub applications: BTreeMap<String, Application>,
    pub target_capacity: Option<f64>,
    pub applied_config_id: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Application {
    pub status: String,
    pub message: String,
    pub deployments: BTreeMap<String, Deployment>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub status: String,
    pub message: String,
    pub target_num_replicas: Option<u64>,
    pub replicas: Vec<Replica>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub state: String,
}

impl Default for Dashboard {
    fn default() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Self(Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector))
    }
}

impl Dashboard {
    pub async fn read(&self, head: &Head<'_>) -> Result<ServeState> {
        let path = format!("{APPLICATIONS}?api_type=declarative");
        let answer = self.call(head, Method::GET, &path, Bytes::new(), READ_TIMEOUT).await?;
        serde_json::from_slice(&answer).context("reading Ray's answer")
    }

    /// Success means that Ray has accepted the config, not that it runs.
    pub async fn submit(&self, head: &Head<'_>, config: &Value) -> Result<()> {
        self.call(head, Method::PUT, APPLICATIONS, config.to_string().into(), SUBMIT_TIMEOUT).await.map(drop)
    }

    /// An error may quote the Serve config, so it belongs in a status and never in the log.
    async fn call(&self, head: &Head<'_>, method: Method, path: &str, body: Bytes, limit: Duration) -> Result<Bytes> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", head.address))
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = head.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        let exchange = async {
            let (head, body) = self.0.request(request.body(Full::new(body))?).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| anyhow!(error))?.to_bytes();
            ensure!(head.status.is_success(), "Ray answered {}: {}", head.status, String::from_utf8_lossy(&body));
            Ok(body)
        };
        timeout(limit, exchange).await.map_err(|_| anyhow!("no answer in {limit:?}"))?
    }
}
