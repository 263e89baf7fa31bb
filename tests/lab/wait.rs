//! Waiting for conditions.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

const PERIOD: Duration = Duration::from_millis(250);

/// Tries `check` until it succeeds. After `seconds` it fails with the last reason that `check` gave.
pub async fn until<T>(what: &str, seconds: u64, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    poll(what, seconds, PERIOD, check).await
}

/// [`until`] for a benchmark: it asks far more often, and returns the moment.
pub async fn time_of<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<Instant> {
    poll(what, 300, PERIOD / 10, check).await.map(|_| Instant::now())
}

async fn poll<T>(what: &str, seconds: u64, period: Duration, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut reason = anyhow!("the check never returned");
    while let Ok(outcome) = timeout_at(deadline, check()).await {
        match outcome {
            Ok(value) => return Ok(value),
            Err(error) => reason = error,
        }
        if Instant::now() >= deadline {
            break;
        }
        sleep(period).await;
    }
    Err(reason.context(format!("waited {seconds} s until {what}")))
}

/// Shows that something does not happen: `check` must succeed again and again, the last time after `seconds`.
pub async fn holds_for(what: &str, seconds: u64, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    loop {
        let is_last = Instant::now() >= deadline;
        check()
            .await
            .with_context(|| format!("expected for {seconds} s that {what}"))?;
        if is_last {
            return Ok(());
        }
        sleep(PERIOD).await;
    }
}
