//! One request's attempts in flight, and what each of them shows about its copy.

use std::{mem, sync::Arc, time::Duration};

use rayfleet_probe::Health;
use tokio::time::{Instant, timeout};

use super::race::Race;
use crate::{
    message::Outcome,
    outlier::Standing,
    retry::Outlook,
    routing::{Application, Changes, Route, Service, SharedDetector},
    upstream::{Answer, Finding, SendError, Upstream},
};

/// How long an attempt that seems to hang may go on after another copy has answered its request.
const LATE_ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// A request that its client has given up counts as hanging after a quarter of the time.
const ABANDONED_DIVISOR: u32 = 4;
/// An attempt that hangs, and has no other copy to go to, counts against its revision after so many times as long.
const OVERDUE_MULTIPLE: u32 = 4;
/// An attempt is stuck once it is overdue and has waited this long, whatever else its copy answers. One replica may
/// hang among others, but a shorter limit would run the honest long requests of a quick service twice.
const MIN_STUCK_AFTER: Duration = Duration::from_secs(120);
/// For this long after an answer, a copy that takes no new connection counts as working on the requests that it has.
const STILL_ANSWERS_FOR: Duration = Duration::from_secs(5);

pub struct Attempts<'a> {
    service: &'a Arc<Service>,
    changes: &'a Arc<Changes>,
    /// That of the request's application.
    outliers: SharedDetector,
    /// The latest for each member, also after it has ended. Its copy may have left the route since.
    sent: Vec<Sent>,
}

struct Sent {
    upstream: Arc<Upstream>,
    at: Instant,
    /// Another copy has answered the request with an error before.
    follows_error: bool,
    progress: Progress,
    is_stuck: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// The request streams, so any wait may be the client's doing.
    Uploading,
    Waiting {
        hangs_at: Instant,
    },
    /// It has waited for far longer than the service's requests take, and its copy has answered no other meanwhile.
    Hanging {
        /// `None` once it has counted against its revision.
        overdue_at: Option<Instant>,
    },
    Ended,
}

impl Sent {
    /// Since when the attempt has waited while its copy has answered nothing.
    fn quiet_since(&self) -> Instant {
        self.upstream.prober.last_answer().map_or(self.at, |at| at.max(self.at))
    }

    fn is_waiting(&self) -> bool {
        !matches!(self.progress, Progress::Uploading | Progress::Ended)
    }

    fn is_hanging(&self) -> bool {
        matches!(self.progress, Progress::Hanging { .. })
    }

    /// `None` unless the attempt is waiting and not stuck yet.
    fn stuck_at(&self, hang_after: Duration) -> Option<Instant> {
        (self.is_waiting() && !self.is_stuck).then(|| self.at + MIN_STUCK_AFTER.max(hang_after * OVERDUE_MULTIPLE))
    }

    /// Counts a hang against the copy's revision, at most once.
    fn blame_revision(&mut self) {
        let is_counted = self.progress == Progress::Hanging { overdue_at: None };
        if !is_counted && !self.follows_error {
            self.upstream.record_finding(Finding::Error, self.at);
        }
        self.progress = Progress::Hanging { overdue_at: None };
    }

    fn record_success(&self, service: &Arc<Service>, changes: &Changes, outliers: &SharedDetector) {
        let now = Instant::now();
        changes.update_outliers(service, outliers, |outliers| {
            outliers.record_success(&self.upstream.member, now - self.at, now)
        });
    }

    fn record_failure(&self, service: &Arc<Service>, changes: &Changes, outliers: &SharedDetector) {
        let member = &self.upstream.member;
        if self.follows_error {
            outliers.lock().record_repeated_failure(member);
        } else {
            changes.update_outliers(service, outliers, |outliers| {
                outliers.record_failure(member, self.at, Instant::now())
            });
        }
    }
}

/// Clients may give up before a request counts as hanging. A copy that hangs must be found all the same.
impl Drop for Attempts<'_> {
    fn drop(&mut self) {
        for sent in self.sent.iter_mut().filter(|sent| sent.is_waiting()) {
            let patience = self.outliers.lock().hang_after() / ABANDONED_DIVISOR;
            if !sent.is_hanging() && sent.quiet_since().elapsed() >= patience {
                sent.record_failure(self.service, self.changes, &self.outliers);
            }
            // Other answers do not excuse it here, or a busy revision would fare better than a canary.
            if sent.at.elapsed() >= patience {
                sent.blame_revision();
            }
        }
    }
}

impl<'a> Attempts<'a> {
    pub fn new(service: &'a Arc<Service>, changes: &'a Arc<Changes>, outliers: SharedDetector) -> Self {
        Self {
            service,
            changes,
            outliers,
            sent: Vec::new(),
        }
    }

    pub fn record_start(&mut self, upstream: &Arc<Upstream>, follows_error: bool, is_uploading: bool, now: Instant) {
        let hangs_at = now + self.hang_after();
        self.sent.retain(|sent| sent.upstream.member != upstream.member);
        self.sent.push(Sent {
            upstream: upstream.clone(),
            at: now,
            follows_error,
            progress: if is_uploading {
                Progress::Uploading
            } else {
                Progress::Waiting { hangs_at }
            },
            is_stuck: false,
        });
    }

    /// Returns when the attempt was sent.
    pub fn record_end(&mut self, member: &Arc<str>, outcome: Outcome) -> Instant {
        let now = Instant::now();
        let Some(sent) = self.sent.iter_mut().find(|sent| sent.upstream.member == *member) else {
            return now;
        };
        let was_counted = sent.is_hanging();
        sent.progress = Progress::Ended;
        match outcome {
            Outcome::Success => sent.record_success(self.service, self.changes, &self.outliers),
            Outcome::ServerError | Outcome::ReplicaDied | Outcome::TimedOut if !was_counted => {
                sent.record_failure(self.service, self.changes, &self.outliers);
            }
            _ => {}
        }
        sent.at
    }

    /// When [`Self::find_hangs`] is due.
    pub fn timer(&self) -> Option<Instant> {
        let hangs_at = |sent: &Sent| match sent.progress {
            Progress::Waiting { hangs_at } => Some(hangs_at),
            Progress::Hanging { overdue_at } => overdue_at.or_else(|| sent.stuck_at(self.hang_after())),
            Progress::Uploading | Progress::Ended => None,
        };
        self.sent.iter().filter_map(hangs_at).min()
    }

    pub fn find_hangs(&mut self) {
        let now = Instant::now();
        let hang_after = self.hang_after();
        for sent in &mut self.sent {
            sent.is_stuck |= sent.stuck_at(hang_after).is_some_and(|at| at <= now);
            if matches!(sent.progress, Progress::Hanging { overdue_at: Some(at) } if at <= now) {
                sent.blame_revision();
            }
            let Progress::Waiting { .. } = sent.progress else {
                continue;
            };
            let hangs_at = sent.quiet_since() + hang_after;
            if hangs_at > now {
                sent.progress = Progress::Waiting { hangs_at };
                continue;
            }
            let overdue_at = Some(now + hang_after * (OVERDUE_MULTIPLE - 1));
            sent.progress = Progress::Hanging { overdue_at };
            sent.record_failure(self.service, self.changes, &self.outliers);
        }
    }

    /// Takes the attempts that have lost to another. If all that seem to hang were cancelled, a copy that has only
    /// become slow could never show it. So each copy may keep one such attempt running in the background.
    pub fn await_late_answer(
        &mut self,
        mut losers: Race<impl Future<Output = (Arc<str>, Result<Answer, SendError>)> + Send + 'static>,
    ) {
        // With none left, dropping `self` takes no attempt for one that its client has given up.
        let mut hanging = mem::take(&mut self.sent);
        hanging.retain(Sent::is_hanging);
        hanging.iter_mut().for_each(Sent::blame_revision);
        let Some(hanging) = hanging.into_iter().next() else {
            return;
        };
        let Ok(permit) = hanging.upstream.late_answer_slot.clone().try_acquire_owned() else {
            return;
        };
        let service = self.service.clone();
        let changes = self.changes.clone();
        let outliers = self.outliers.clone();
        tokio::spawn(async move {
            let _permit = permit;
            if let Ok((member, Ok(answer))) = timeout(LATE_ANSWER_TIMEOUT, losers.next()).await
                && member == hanging.upstream.member
                && answer.outcome == Outcome::Success
            {
                hanging.record_success(&service, &changes, &outliers);
            }
        });
    }

    pub fn outlooks(&self, route: &Route, application: &Application) -> Vec<(&str, Outlook)> {
        self.sent
            .iter()
            .map(|sent| (&*sent.upstream.member, self.outlook(sent, route, application)))
            .collect()
    }

    fn outlook(&self, sent: &Sent, route: &Route, application: &Application) -> Outlook {
        let member = &sent.upstream.member;
        let status = sent.upstream.prober.status();
        let standing = self.outliers.lock().standing(member);
        let is_hanging = sent.is_hanging();
        let is_doubted = route
            .backends
            .iter()
            .any(|backend| backend.is_doubted_for(application) && backend.upstream.member == *member);
        let still_answers = || {
            let last_answer = sent.upstream.prober.last_answer();
            !is_hanging && last_answer.is_some_and(|at| at.elapsed() < STILL_ANSWERS_FOR)
        };
        match (status.health, standing) {
            // An overloaded copy's pods turn unready. To send all its requests again would overload the next copy too.
            (Health::Refusing, _) if still_answers() => Outlook::Degraded,
            (Health::Refusing | Health::Unreachable, _) => Outlook::Down,
            (Health::Degraded, _) if status.got_error && status.failing => Outlook::Down,
            (Health::Degraded, _) => Outlook::Degraded,
            (_, Standing::Outlier | Standing::Failing) if is_hanging => Outlook::Down,
            // The plan doubts an outlier on this gateway's word, and a trial needs its chance to show otherwise.
            (_, Standing::Outlier | Standing::Failing) => Outlook::Good,
            _ if is_doubted => Outlook::Doubted,
            (_, Standing::Suspect) if is_hanging => Outlook::Degraded,
            _ if sent.is_stuck => Outlook::Degraded,
            _ => Outlook::Good,
        }
    }

    fn hang_after(&self) -> Duration {
        self.outliers.lock().hang_after()
    }
}
