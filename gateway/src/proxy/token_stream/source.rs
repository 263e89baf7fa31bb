//! The part of a token stream that comes from one copy, and how to tell that no more will come.

use std::{
    fmt::{self, Display, Formatter},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use rayfleet_openai::Break;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{
    metrics::StreamMetrics,
    queue::Turn,
    routing::{Route, Service},
    upstream::{Finding, ResponseBody, Upstream},
};

/// A stream leaves a copy that is down after a pause of this length, if another copy can take it.
const PAUSE_IF_DOWN: Duration = Duration::from_millis(300);
/// The same for a copy that fails its probes or is doubted, and so may only be slow.
const PAUSE_IF_IN_DOUBT: Duration = Duration::from_secs(2);
/// The wait for the end of the response after its last event, which lets its connection be used again.
const END_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a source is of no more use.
pub enum Cause {
    Lost,
    Stalled,
    Content(Break),
}

impl Cause {
    pub fn blames_request(&self) -> bool {
        matches!(
            self,
            Self::Content(Break::Error {
                blames_request: true,
                ..
            })
        )
    }
}

impl Display for Cause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lost => "the connection to its copy was lost",
            Self::Stalled => "no token came within traffic.openAI.streamIdleTimeout",
            Self::Content(Break::Unfinished) => "its copy ended it without a finish_reason",
            Self::Content(Break::Error { .. }) => "its copy sent an error",
            Self::Content(Break::Malformed) => "its copy sent an event that cannot be passed on",
        })
    }
}

pub struct Source {
    body: ResponseBody,
    /// The copy's when the response began.
    pub revision: u32,
    pub metrics: Arc<StreamMetrics>,
    /// When the last token came, or else the response began.
    quiet_since: Instant,
    has_progressed: bool,
    /// A continuation holds it until its first token.
    turn: Option<Turn>,
}

/// What is left of a source that has broken off.
pub struct Broken {
    pub upstream: Arc<Upstream>,
    pub metrics: Arc<StreamMetrics>,
    pub cause: Cause,
    /// It has brought at least one token.
    pub has_progressed: bool,
}

impl Source {
    pub fn new(mut body: ResponseBody, service: &Service, turn: Option<Turn>) -> Self {
        body.leave_cut_uncounted();
        let upstream = body.upstream();
        Self {
            revision: upstream.revision(),
            metrics: service
                .metrics
                .get_or_init(Default::default)
                .streams_in(&upstream.member),
            body,
            quiet_since: Instant::now(),
            has_progressed: false,
            turn,
        }
    }

    /// `can_leave` says whether another copy could take the answer over at that moment.
    pub async fn read(&mut self, service: &Service, can_leave: impl Fn() -> bool) -> Result<Bytes, Cause> {
        let frame = match timeout(PAUSE_IF_DOWN, self.body.frame()).await {
            Ok(frame) => frame,
            Err(_) => {
                let upstream = self.body.upstream().clone();
                tokio::select! {
                    biased;
                    frame = self.body.frame() => frame,
                    // Boxed, so that a stream which flows does not take its memory.
                    cause = Box::pin(until_given_up(service, &upstream, self.quiet_since, can_leave)) => return Err(cause),
                }
            }
        };
        match frame {
            Some(Ok(frame)) => Ok(frame.into_data().unwrap_or_default()),
            Some(Err(_)) => Err(Cause::Lost),
            None => Err(Cause::Content(Break::Unfinished)),
        }
    }

    /// An engine whose tokens cannot be counted is at work all the same.
    pub fn record_content(&mut self) {
        self.quiet_since = Instant::now();
    }

    pub fn record_progress(&mut self, now: Instant) {
        self.quiet_since = now;
        self.has_progressed = true;
        self.turn = None;
    }

    pub async fn finish(mut self) {
        self.turn = None;
        let _ = timeout(END_TIMEOUT, async {
            while let Some(Ok(_)) = self.body.frame().await {}
        })
        .await;
    }

    /// Also closes the connection, which tells the engine to stop.
    pub fn close(mut self, cause: Cause, is_answer_whole: bool) -> Broken {
        if cause.blames_request() {
            self.body.finding().set(Finding::Refusal);
        } else if !is_answer_whole {
            self.body.record_break();
        }
        Broken {
            upstream: self.body.upstream().clone(),
            metrics: self.metrics,
            cause,
            has_progressed: self.has_progressed,
        }
    }
}

/// For a stream that has just paused for [`PAUSE_IF_DOWN`]. With no other copy to go to, it waits as any response does.
async fn until_given_up(
    service: &Service,
    upstream: &Upstream,
    quiet_since: Instant,
    can_leave: impl Fn() -> bool,
) -> Cause {
    let mut routes = service.subscribe();
    let doubt_counts = sleep(PAUSE_IF_IN_DOUBT - PAUSE_IF_DOWN);
    tokio::pin!(doubt_counts);
    loop {
        let route = routes.borrow_and_update().clone();
        let has_long_pause = doubt_counts.is_elapsed();
        if (upstream.health().is_down() || (has_long_pause && is_in_doubt(upstream, &route))) && can_leave() {
            return Cause::Lost;
        }
        let deadline = quiet_since + route.stream_idle_timeout();
        drop(route);
        tokio::select! {
            changed = timeout_at(deadline, routes.changed()) => if changed.is_err() {
                return Cause::Stalled;
            },
            () = &mut doubt_counts, if !has_long_pause => {}
        }
    }
}

/// A copy that has only left the route is draining, and finishes its streams.
fn is_in_doubt(upstream: &Upstream, route: &Route) -> bool {
    let mut backends = route.backends.iter();
    upstream.health().is_unhealthy() || backends.any(|it| it.upstream.member == upstream.member && !it.is_sound())
}
