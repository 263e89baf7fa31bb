//! The load behind "no failed request": open-loop POSTs at 50 a second to the example application, with unique ids
//! and checked answers, no retries, and handlers that take up to 500 ms so that some are in flight at any fault.

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, JoinSet},
    time::{Instant, interval, timeout},
};

use crate::until;

const PERIOD: Duration = Duration::from_millis(20);
const LONGEST_HANDLER: Duration = Duration::from_millis(500);
/// An hour's worth. The load stops by itself then.
const MAX_REQUESTS: u32 = 180_000;
/// Longer than any `hold` in the tests.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(330);
/// Below any server's own, so that no request meets a connection which is just being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const CUT: &str = "the answer was cut short";

/// A correct answer.
#[derive(Clone, Debug)]
pub struct Answer {
    /// Empty unless a gateway passed it on.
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
    let response = Caller::new(server, "", 0).client.get(format!("http://{server}{path}").parse()?).await?;
    let (status, body) = (response.status().as_u16(), response.collect().await?.to_bytes());
    Ok(format!("{status} {}", String::from_utf8_lossy(&body).trim()))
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

    fn new(server: SocketAddr, host: &str, idle_connections: usize) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(idle_connections);
        let client = builder.retry_canceled_requests(false).build_http();
        Self { client, url: format!("http://{server}/").into(), host: host.into() }
    }

    pub async fn ask(&self, id: u32, handler: Duration) -> Result<Answer> {
        let words = id % 7;
        let question = json!({"id": id, "text": "word ".repeat(words as usize), "seconds": handler.as_secs_f64()});
        let request = Request::post(&*self.url).header(header::HOST, &*self.host);
        let sent = Instant::now();
        let (head, body) = self.client.request(request.body(question.to_string().into())?).await?.into_parts();
        let body = body.collect().await.context(CUT)?.to_bytes();
        let received = Instant::now();

        ensure!(head.status.is_success(), "{}: {}", head.status, String::from_utf8_lossy(&body).trim());
        let answer: Value = serde_json::from_slice(&body)?;
        ensure!(answer["id"] == id && answer["words"] == words, "{answer} is no answer to {question}");
        Ok(Answer {
            member: head.headers.get("x-rayfleet-member").map_or(Ok(""), |name| name.to_str())?.to_owned(),
            pod: answer["pod"].as_str().unwrap_or_default().to_owned(),
            sent,
            received,
            delay: (received - sent).saturating_sub(handler),
            was_repeated: head.headers.contains_key("x-rayfleet-deliveries"),
        })
    }
}

pub struct Load {
    report: Arc<Mutex<LoadReport>>,
    /// Dropping it stops the load too.
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct LoadReport {
    pub answers: Vec<Answer>,
    /// How many requests failed for each cause.
    pub failures: BTreeMap<String, usize>,
}

impl Load {
    /// With a new connection for each request.
    pub fn start(server: SocketAddr, host: &str) -> Self {
        Self::run(Caller::new(server, host, 0))
    }

    pub fn keeping_connections(server: SocketAddr, host: &str) -> Self {
        Self::run(Caller::keeping_connections(server, host))
    }

    fn run(caller: Caller) -> Self {
        let report = Arc::<Mutex<LoadReport>>::default();
        let (stop, mut stopped) = oneshot::channel();
        let results = report.clone();
        let task = tokio::spawn(async move {
            let (mut ticks, mut random, mut requests) = (interval(PERIOD), StdRng::seed_from_u64(1), JoinSet::new());
            for id in 0..MAX_REQUESTS {
                tokio::select! {
                    _ = ticks.tick() => {}
                    _ = &mut stopped => break,
                }
                let (caller, results, handler) =
                    (caller.clone(), results.clone(), LONGEST_HANDLER.mul_f64(random.random()));
                while requests.try_join_next().is_some() {}
                requests.spawn(async move {
                    match timeout(REQUEST_TIMEOUT, caller.ask(id, handler)).await.context("no answer").flatten() {
                        Ok(answer) => results.lock().answers.push(answer),
                        Err(error) => *results.lock().failures.entry(format!("{error:#}")).or_default() += 1,
                    }
                });
            }
            requests.join_all().await;
        });
        Self { report, stop, task }
    }

    /// Waits until `member` has given `count` answers after `since`, and returns the first of them.
    pub async fn until_answers_from(&self, member: &str, since: Instant, count: usize) -> Result<Answer> {
        until(&format!("{member} has answered {count} requests"), 300, async || {
            let report = self.report.lock();
            let mut answers = report.answers.iter().filter(|answer| answer.member == member && answer.received > since);
            let first = answers.next().filter(|_| answers.count() + 1 >= count);
            first.cloned().with_context(|| format!("so far: {report}"))
        })
        .await
    }

    pub fn so_far<T>(&self, read: impl FnOnce(&LoadReport) -> T) -> T {
        read(&self.report.lock())
    }

    /// Sends no more, and waits for the requests in flight.
    pub async fn stop(self) -> Result<LoadReport> {
        drop(self.stop);
        self.task.await?;
        Ok(std::mem::take(&mut self.report.lock()))
    }
}

impl LoadReport {
    pub fn failed(&self) -> usize {
        self.failures.values().sum()
    }

    pub fn slowest(&self) -> Duration {
        self.answers.iter().map(|answer| answer.delay).max().unwrap_or_default()
    }

    /// Of the requests that were in flight at `fault`, or were sent in the two seconds after it. Later ones compete
    /// for the machine with a replacement that is starting.
    pub fn slowest_caught_by(&self, fault: Instant) -> Duration {
        let caught = self.answers.iter().filter(|it| it.received > fault && it.sent < fault + Duration::from_secs(2));
        caught.map(|answer| answer.delay).max().unwrap_or_default()
    }

    pub fn ensure_none_failed(&self) -> Result<()> {
        ensure!(self.failed() == 0 && !self.answers.is_empty(), "{self}: {:#?}", self.failures);
        Ok(())
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cut: usize = self.failures.iter().filter(|(cause, _)| cause.starts_with(CUT)).map(|(_, count)| count).sum();
        write!(
            f,
            "{} failed requests of {}; {} sent to a second copy, {cut} cut short; the slowest took {:.2} s beyond its handler",
            self.failed(),
            self.failed() + self.answers.len(),
            self.answers.iter().filter(|answer| answer.was_repeated).count(),
            self.slowest().as_secs_f64(),
        )
    }
}
