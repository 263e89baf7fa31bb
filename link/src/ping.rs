//! Both sides ping, since a link may pass through proxies that hide a dead peer from TCP.

use std::{
    convert::Infallible,
    io::{self, ErrorKind},
    pin::pin,
    time::Duration,
};

use h2::{Ping, PingPong};
use tokio::time::{Instant, sleep, timeout};

use crate::stream::broken;

const INTERVAL: Duration = Duration::from_secs(2);
/// The first answer shows that the peer has accepted our certificate.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Closing a link cuts its requests, so it gets as long as a direct connection does.
const DEAD_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Answer {
    RoundTrip(Duration),
    /// Later than a lost packet or two would explain. It may still come.
    Overdue,
}

/// Reports each answer, until the link fails.
pub async fn keep_pinging(pings: Option<PingPong>, mut report: impl FnMut(Answer)) -> io::Result<Infallible> {
    let mut pings = pings.ok_or(ErrorKind::NotConnected)?;
    let started = Instant::now();
    timeout(FIRST_ANSWER_TIMEOUT, pings.ping(Ping::opaque()))
        .await?
        .map_err(broken)?;
    let mut round_trip = started.elapsed();
    loop {
        report(Answer::RoundTrip(round_trip));
        sleep(INTERVAL).await;
        let started = Instant::now();
        let mut answer = pin!(timeout(DEAD_AFTER, pings.ping(Ping::opaque())));
        let overdue_after = Duration::from_millis(500) + round_trip * 8;
        match timeout(overdue_after, &mut answer).await {
            Ok(outcome) => {
                outcome?.map_err(broken)?;
                round_trip = started.elapsed();
            }
            Err(_) => {
                report(Answer::Overdue);
                answer.await?.map_err(broken)?;
            }
        }
    }
}
