//! HTTP to a RayCluster's pods: Serve's REST API on the dashboard, the proxies, and the metrics.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use k8s_openapi::api::core::v1::Pod;
use rayfleet_resources::ray::Probe;
use rayfleet_startup::USER_AGENT;
use serde_json::Value;
use tokio::time::timeout;

use super::state::ServeState;
use crate::{kubernetes::pods, ray::cluster::SERVE_PORT};

const APPLICATIONS: &str = "/api/serve/applications/";
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The first submission starts Serve, and Ray waits up to 60 s for its proxies.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(70);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// Ray lists every replica, at about half a KiB each.
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// How Serve's answer starts when a deployment has `max_queued_requests` waiting.
const SHED_MESSAGE: &[u8] = b"Request dropped due to backpressure";

/// The server took the connection, but did not answer in time.
#[derive(Debug, thiserror::Error)]
#[error("no answer in {0:?}")]
pub struct AnswerTimeout(pub Duration);

/// The body may quote the Serve config, so it belongs in a status and never in the log.
#[derive(Debug, thiserror::Error)]
#[error("Ray answered {status}: {body}")]
pub struct Refusal {
    pub status: StatusCode,
    body: String,
}

pub enum ProbeAnswer {
    Status(StatusCode),
    /// The request was shed, which says nothing of the copy's health.
    Busy,
}

#[derive(Clone)]
pub struct Dashboard(Client<HttpConnector, Full<Bytes>>);

/// A port of one pod, and the cluster's token if that port wants it.
#[derive(Clone)]
pub struct Target {
    address: SocketAddr,
    token: Option<String>,
}

impl Target {
    pub fn new(pod: &Pod, port: u16, token: Option<&str>) -> Result<Self> {
        let address = SocketAddr::new(pods::ip(pod).context("the pod has no address")?.parse()?, port);
        Ok(Self {
            address,
            token: token.map(|token| token.trim().to_owned()),
        })
    }

    fn request(&self, method: Method, path: &str, body: Bytes) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        Ok(request.body(Full::new(body))?)
    }

    fn proxy(pod: &Pod) -> Result<Self> {
        Self::new(pod, pods::port(pod, "serve").unwrap_or(SERVE_PORT), None)
    }
}

impl Default for Dashboard {
    fn default() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        Self(
            builder
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .build(connector),
        )
    }
}

impl Dashboard {
    pub async fn read(&self, head: &Target) -> Result<ServeState> {
        let answer = self.get(head, &format!("{APPLICATIONS}?api_type=declarative")).await?;
        ServeState::parse(&answer).context("reading Ray's answer")
    }

    /// Success means that Ray has accepted the config, not that it runs.
    pub async fn submit(&self, head: &Target, config: &Value) -> Result<()> {
        self.call(
            head,
            Method::PUT,
            APPLICATIONS,
            config.to_string().into(),
            SUBMIT_TIMEOUT,
        )
        .await
        .map(drop)
    }

    pub async fn proxy_answers(&self, pod: &Pod) -> bool {
        async { self.get(&Target::proxy(pod)?, "/-/healthz").await }
            .await
            .is_ok()
    }

    /// Reads the answer to its end, since a stream may hang or break after its head. No error quotes the answer.
    pub async fn probe(&self, pod: &Pod, probe: &Probe) -> Result<ProbeAnswer> {
        let mut request = Request::builder().method(&*probe.method).uri(format!(
            "http://{}{}",
            Target::proxy(pod)?.address,
            probe.path
        ));
        for (name, value) in &probe.headers {
            request = request.header(name, value);
        }
        let mut request = request.body(Full::from(probe.body.clone()))?;
        (request.headers_mut().entry(header::USER_AGENT)).or_insert(USER_AGENT.parse()?);
        let exchange = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = read_body(body).await?;
            let is_shed = head.status == StatusCode::SERVICE_UNAVAILABLE && body.starts_with(SHED_MESSAGE);
            Ok(if is_shed || head.status == StatusCode::TOO_MANY_REQUESTS {
                ProbeAnswer::Busy
            } else {
                ProbeAnswer::Status(head.status)
            })
        };
        let limit = probe.timeout.duration();
        timeout(limit, exchange).await.map_err(|_| AnswerTimeout(limit))?
    }

    pub async fn get(&self, target: &Target, path: &str) -> Result<Bytes> {
        self.call(target, Method::GET, path, Bytes::new(), READ_TIMEOUT).await
    }

    /// Returns once the response has begun, whatever its status.
    pub async fn open(&self, target: &Target, path: &str, limit: Duration) -> Result<Response<Incoming>> {
        let response = self.0.request(target.request(Method::GET, path, Bytes::new())?);
        Ok(timeout(limit, response).await.map_err(|_| AnswerTimeout(limit))??)
    }

    async fn call(&self, target: &Target, method: Method, path: &str, body: Bytes, limit: Duration) -> Result<Bytes> {
        let request = target.request(method, path, body)?;
        let exchange = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = read_body(body).await?;
            if !head.status.is_success() {
                let body = String::from_utf8_lossy(&body).into_owned();
                return Err(Refusal {
                    status: head.status,
                    body,
                }
                .into());
            }
            Ok(body)
        };
        timeout(limit, exchange).await.map_err(|_| AnswerTimeout(limit))?
    }
}

async fn read_body(body: Incoming) -> Result<Bytes> {
    let whole = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    Ok(whole.map_err(|error| anyhow!(error))?.to_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fakes::FakeDashboard;

    #[tokio::test]
    async fn a_dashboard_that_needs_a_user_agent_can_be_read_and_given_a_config() {
        let ray = FakeDashboard::start(2).await;
        let head = Target {
            address: ([127, 0, 0, 1], ray.port).into(),
            token: None,
        };
        let dashboard = Dashboard::default();
        let anonymous = Request::get(format!("http://{}/", head.address))
            .body(Full::default())
            .unwrap();
        assert_eq!(dashboard.0.request(anonymous).await.unwrap().status(), 500);

        assert_eq!(dashboard.read(&head).await.unwrap().running_replicas(), 2);
        dashboard.submit(&head, &Value::Null).await.unwrap();
    }
}
