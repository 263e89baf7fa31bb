//! Elects one of the agent's replicas. kube-lease-manager would go on leading while it cannot renew, and an agent
//! must not.

#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, api::PostParams};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use crate::kubernetes::write;

const NAME: &str = "rayfleet-agent";
/// Another replica takes a lease that has not changed for this long, by its own clock.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// The leader stops acting well before that.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct LeadershipState {
    pub is_leading: bool,
    /// This replica has led, and now another does.
    pub was_replaced: bool,
    /// The last try got no answer. Watches cannot tell: one whose packets vanish looks like a quiet one.
    pub is_api_unreachable: bool,
}

pub struct LeaderElection {
    candidate: Candidate,
    states: watch::Receiver<LeadershipState>,
    task: JoinHandle<()>,
}

#[derive(Clone)]
struct Candidate {
    api: Api<Lease>,
    name: String,
}

/// The version of the lease that was last seen, and since when.
type LastSeen = Option<(Option<String>, Instant)>;

fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

impl LeaderElection {
    /// A replica that comes back under the same `name` has its lease again at once.
    pub fn start(client: &Client, name: String) -> Self {
        let candidate = Candidate {
            api: Api::default_namespaced(client.clone()),
            name,
        };
        let (sender, states) = watch::channel(LeadershipState::default());
        Self {
            task: tokio::spawn(candidate.clone().run(sender)),
            candidate,
            states,
        }
    }

    pub fn states(&self) -> watch::Receiver<LeadershipState> {
        self.states.clone()
    }

    /// Saves the next leader the wait. Nothing may be written after this.
    pub async fn release(&self) {
        self.task.abort();
        let Candidate { api, name } = &self.candidate;
        let release = async {
            let mut lease = api.get(NAME).await.ok().filter(|lease| holder(lease) == Some(name))?;
            lease.spec.as_mut()?.holder_identity = None;
            api.replace(NAME, &PostParams::default(), &lease).await.ok()
        };
        let _ = timeout(RETRY_PERIOD, release).await;
    }
}

impl Candidate {
    async fn run(self, states: watch::Sender<LeadershipState>) {
        let mut leads_until = None;
        let mut last_seen = None;
        let mut has_led = false;
        let mut has_just_failed = false;
        loop {
            let started = Instant::now();
            let no_later_than =
                |at: Instant, leads_until: Option<Instant>| leads_until.map_or(at, |until| at.min(until));
            let deadline = no_later_than(started + REQUEST_TIMEOUT, leads_until);
            let outcome = timeout_at(deadline, self.acquire_or_renew(&mut last_seen))
                .await
                .context("no answer")
                .flatten();
            match &outcome {
                Ok(holds) => leads_until = holds.then(|| started + RENEW_DEADLINE),
                Err(error) if write::is_conflict(error) => {}
                Err(error) => tracing::warn!(cause = ?write::explain(error), "the Lease {NAME} cannot be had"),
            }
            let was_replaced = has_led && matches!(outcome, Ok(false));
            // One failed request must not make the member silent.
            let has_failed = outcome.is_err_and(|error| !write::is_conflict(&error));
            let is_api_unreachable = has_failed && has_just_failed;
            has_just_failed = has_failed;
            // Published at once, and again after the pause, in which the deadline may pass.
            for at in [started, no_later_than(started + RETRY_PERIOD, leads_until)] {
                sleep_until(at).await;
                leads_until = leads_until.filter(|until| Instant::now() < *until);
                let state = LeadershipState {
                    is_leading: leads_until.is_some(),
                    was_replaced,
                    is_api_unreachable,
                };
                has_led |= state.is_leading;
                states.send_if_modified(|before| std::mem::replace(before, state) != state);
            }
        }
    }

    async fn acquire_or_renew(&self, last_seen: &mut LastSeen) -> Result<bool> {
        let found = self.api.get_opt(NAME).await?;
        let is_new = found.is_none();
        let mut lease = found.unwrap_or_default();
        let version = &lease.metadata.resource_version;
        if last_seen.as_ref().is_some_and(|(seen, _)| seen != version) {
            *last_seen = None;
        }
        let (_, unchanged_since) = last_seen.get_or_insert_with(|| (version.clone(), Instant::now()));
        let is_ours = holder(&lease) == Some(&self.name);
        if holder(&lease).is_some() && !is_ours && unchanged_since.elapsed() < LEASE_DURATION {
            return Ok(false);
        }

        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(Timestamp::now()));
        if !is_ours {
            (spec.holder_identity, spec.acquire_time) = (Some(self.name.clone()), now.clone());
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, LEASE_DURATION.as_secs().try_into().ok());
        lease.metadata.name = Some(NAME.to_owned());
        if is_new {
            self.api.create(&PostParams::default(), &lease).await?;
        } else {
            self.api.replace(NAME, &PostParams::default(), &lease).await?;
        }
        Ok(true)
    }
}
