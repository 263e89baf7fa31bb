//! Single requests: to the example application, whose answers are checked, and to a program's own pages.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use serde_json::{Value, json};
use tokio::time::Instant;

/// Shorter than any server's own, so that no request meets a connection which is just being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// The `User-Agent` of the lab's own requests.
pub const USER_AGENT: &str = concat!("rayfleet-lab/", env!("CARGO_PKG_VERSION"));
pub(crate) const CUT: &str = "the answer was cut short";

/// A correct answer.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The member that answered. It is empty unless a gateway passed the answer on.
    pub member: String,
    pub pod: String,
    pub sent: Instant,
    pub received: Instant,
    /// How long it took, less the time that the handler was asked to take.
    pub delay: Duration,
    /// More than one copy may have run it.
    pub was_repeated: bool,
}

/// Sends one request on a new connection, and checks the answer.
pub async fn ask(server: SocketAddr, host: &str, id: u32, handler: Duration) -> Result<Answer> {
    Caller::new(server, host, 0).ask(id, handler).await
}

/// The status and the body, as in `200 ok`.
pub async fn get(server: SocketAddr, path: &str) -> Result<String> {
    let request = Request::get(format!("http://{server}{path}")).header(header::USER_AGENT, USER_AGENT);
    let response = Caller::new(server, "", 0)
        .client
        .request(request.body(Full::default())?)
        .await?;
    let (status, body) = (response.status().as_u16(), response.collect().await?.to_bytes());
    Ok(format!("{status} {}", String::from_utf8_lossy(&body).trim()))
}

pub async fn metric(server: SocketAddr, name: &str, label: &str) -> Result<f64> {
    metric_in(&get(server, "/metrics").await?, name, &[label])
}

/// The value of the first series that starts with `name` and has all of `labels` in it.
pub fn metric_in(metrics: &str, name: &str, labels: &[&str]) -> Result<f64> {
    let series = metrics
        .lines()
        .find(|line| line.starts_with(name) && labels.iter().all(|label| line.contains(label)));
    Ok(series
        .and_then(|line| line.rsplit(' ').next())
        .with_context(|| format!("there is no {name}"))?
        .parse()?)
}

/// How often a control plane has written to its store.
pub async fn store_commits(metrics: SocketAddr) -> Result<f64> {
    metric(metrics, "rayfleet_store_commit_seconds_count", "").await
}

/// A client that never sends a request twice.
#[derive(Clone)]
pub struct Caller {
    client: Client<HttpConnector, Full<Bytes>>,
    url: Arc<str>,
    host: Arc<str>,
}

impl Caller {
    pub fn keeping_connections(server: SocketAddr, host: &str) -> Self {
        Self::new(server, host, usize::MAX)
    }

    pub(crate) fn new(server: SocketAddr, host: &str, idle_connections: usize) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(idle_connections);
        let client = builder.retry_canceled_requests(false).build_http();
        Self {
            client,
            url: format!("http://{server}/").into(),
            host: host.into(),
        }
    }

    pub async fn ask(&self, id: u32, handler: Duration) -> Result<Answer> {
        let words = id % 7;
        let question = json!({"id": id, "text": "word ".repeat(words as usize), "seconds": handler.as_secs_f64()});
        let request = Request::post(&*self.url)
            .header(header::HOST, &*self.host)
            .header(header::USER_AGENT, USER_AGENT);
        let sent = Instant::now();
        let (head, body) = self
            .client
            .request(request.body(question.to_string().into())?)
            .await?
            .into_parts();
        let body = body.collect().await.context(CUT)?.to_bytes();
        let received = Instant::now();

        ensure!(
            head.status.is_success(),
            "{}: {}",
            head.status,
            String::from_utf8_lossy(&body).trim()
        );
        let answer: Value = serde_json::from_slice(&body)?;
        ensure!(
            answer["id"] == id && answer["words"] == words,
            "{answer} is no answer to {question}"
        );
        Ok(Answer {
            member: head
                .headers
                .get("x-rayfleet-member")
                .map_or(Ok(""), |name| name.to_str())?
                .to_owned(),
            pod: answer["pod"].as_str().context("the answer names no pod")?.to_owned(),
            sent,
            received,
            delay: (received - sent).saturating_sub(handler),
            was_repeated: head.headers.contains_key("x-rayfleet-deliveries"),
        })
    }
}
