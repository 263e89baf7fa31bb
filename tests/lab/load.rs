//! The load behind "no failed request": open-loop POSTs at 50 a second to the example application, with unique ids
//! and checked answers, no retries, and handlers that take up to 500 ms so that some are in flight at any fault.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, JoinSet},
    time::{Instant, interval, timeout},
};

use crate::{Answer, Caller, caller::CUT, until};

const RATE: u32 = 50;
/// On two slow cores, Ray cannot serve the standard rate while other Rays start, and its backlog never clears.
const LIGHT_RATE: u32 = 20;
const LONGEST_HANDLER: Duration = Duration::from_millis(500);
/// The load stops by itself after this many, which is an hour at the standard rate.
const MAX_REQUESTS: u32 = 180_000;
/// Longer than any `hold` in the tests.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(330);

pub struct Load {
    report: Arc<Mutex<LoadReport>>,
    /// Dropping this sender stops the load too.
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct LoadReport {
    pub answers: Vec<Answer>,
    /// How many requests failed for each cause, in each second. The time leads to the right lines of the logs.
    pub failures: BTreeMap<String, usize>,
}

impl Load {
    /// Starts the standard load, with a new connection for each request.
    pub fn start(server: SocketAddr, host: &str) -> Self {
        Self::at_rate(server, host, RATE)
    }

    /// Starts a lighter load, for tests in which another Ray starts beside the one that serves.
    pub fn light(server: SocketAddr, host: &str) -> Self {
        Self::at_rate(server, host, LIGHT_RATE)
    }

    /// Starts a load of `rate` requests a second.
    pub fn at_rate(server: SocketAddr, host: &str, rate: u32) -> Self {
        Self::run(Caller::new(server, host, 0), rate)
    }

    pub fn keeping_connections(server: SocketAddr, host: &str) -> Self {
        Self::run(Caller::keeping_connections(server, host), LIGHT_RATE)
    }

    fn run(caller: Caller, rate: u32) -> Self {
        let report = Arc::<Mutex<LoadReport>>::default();
        let (stop, mut stopped) = oneshot::channel();
        let results = report.clone();
        let task = tokio::spawn(async move {
            let (mut ticks, mut random, mut requests) = (
                interval(Duration::from_secs(1) / rate),
                StdRng::seed_from_u64(1),
                JoinSet::new(),
            );
            for id in 0..MAX_REQUESTS {
                tokio::select! {
                    _ = ticks.tick() => {}
                    _ = &mut stopped => break,
                }
                let (caller, results, handler) = (
                    caller.clone(),
                    results.clone(),
                    LONGEST_HANDLER.mul_f64(random.random()),
                );
                while requests.try_join_next().is_some() {}
                requests.spawn(async move {
                    match timeout(REQUEST_TIMEOUT, caller.ask(id, handler))
                        .await
                        .context("no answer")
                        .flatten()
                    {
                        Ok(answer) => results.lock().answers.push(answer),
                        Err(error) => {
                            let now = humantime::format_rfc3339_seconds(SystemTime::now());
                            let cause = format!("{error:#}, at {now}");
                            *results.lock().failures.entry(cause).or_default() += 1;
                        }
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
            let mut answers = report
                .answers
                .iter()
                .filter(|answer| answer.member == member && answer.received > since);
            let first = answers.next().filter(|_| answers.count() + 1 >= count);
            first.cloned().with_context(|| format!("so far: {report}"))
        })
        .await
    }

    pub fn with_report<T>(&self, read: impl FnOnce(&LoadReport) -> T) -> T {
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

    /// The longest delay of the requests that were in flight at `fault`, or were sent in the two seconds after it.
    /// Later ones compete for the machine with a replacement that is starting.
    pub fn slowest_caught_by(&self, fault: Instant) -> Duration {
        let caught = self
            .answers
            .iter()
            .filter(|it| it.received > fault && it.sent < fault + Duration::from_secs(2));
        caught.map(|answer| answer.delay).max().unwrap_or_default()
    }

    pub fn ensure_none_failed(&self) -> Result<()> {
        ensure!(
            self.failed() == 0 && !self.answers.is_empty(),
            "{self}: {:#?}",
            self.failures
        );
        Ok(())
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cut: usize = self
            .failures
            .iter()
            .filter(|(cause, _)| cause.starts_with(CUT))
            .map(|(_, count)| count)
            .sum();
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
