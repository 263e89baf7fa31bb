//! Elects one of the agent's replicas. kube-lease-manager would go on leading while it cannot renew, and an agent
//! must not.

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
const DURATION: Duration = Duration::from_secs(15);
/// The leader stops acting well before that.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Standing {
    pub is_leading: bool,
    /// It has led, and now another does.
    pub was_replaced: bool,
    /// The last try got no answer. Watches cannot tell: one whose packets vanish looks like a quiet one.
    pub is_cut_off: bool,
}

pub struct Leadership {
    candidate: Candidate,
    standings: watch::Receiver<Standing>,
    task: JoinHandle<()>,
}

#[derive(Clone)]
struct Candidate {
    api: Api<Lease>,
    name: String,
}

/// The version of the lease that was last seen, and since when.
type Sighting = Option<(Option<String>, Instant)>;

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

impl Leadership {
    /// A replica that comes back under the same `name` has its lease again at once.
    pub fn contend(client: &Client, name: String) -> Self {
        let candidate = Candidate { api: Api::default_namespaced(client.clone()), name };
        let (sender, standings) = watch::channel(Standing::default());
        Self { task: tokio::spawn(candidate.clone().run(sender)), candidate, standings }
    }

    pub fn standings(&self) -> watch::Receiver<Standing> {
        self.standings.clone()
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
        let _ = timeout(PERIOD, release).await;
    }
}

impl Candidate {
    async fn run(self, standings: watch::Sender<Standing>) {
        let (mut trusted_until, mut sighting, mut has_led) = (None, None, false);
        loop {
            let started = Instant::now();
            let no_later_than = |at: Instant, trusted: Option<Instant>| trusted.map_or(at, |until| at.min(until));
            let deadline = no_later_than(started + REQUEST_TIMEOUT, trusted_until);
            let outcome = timeout_at(deadline, self.try_to_hold(&mut sighting)).await.context("no answer").flatten();
            match &outcome {
                Ok(holds) => trusted_until = holds.then(|| started + TRUSTED_FOR),
                Err(error) if write::is_stale(error) => {}
                Err(error) => tracing::warn!(cause = ?write::explain(error), "the Lease {NAME} cannot be had"),
            }
            let was_replaced = has_led && matches!(outcome, Ok(false));
            let is_cut_off = outcome.is_err_and(|error| !write::is_stale(&error));
            for pause in [started, no_later_than(started + PERIOD, trusted_until)] {
                sleep_until(pause).await;
                trusted_until.take_if(|until| *until <= Instant::now());
                let standing = Standing { is_leading: trusted_until.is_some(), was_replaced, is_cut_off };
                has_led |= standing.is_leading;
                standings.send_if_modified(|before| std::mem::replace(before, standing) != standing);
            }
        }
    }

    async fn try_to_hold(&self, sighting: &mut Sighting) -> Result<bool> {
        let found = self.api.get_opt(NAME).await?;
        let is_new = found.is_none();
        let mut lease = found.unwrap_or_default();
        let version = &lease.metadata.resource_version;
        sighting.take_if(|(seen, _)| seen != version);
        let (_, unchanged_since) = sighting.get_or_insert_with(|| (version.clone(), Instant::now()));
        let is_ours = holder(&lease) == Some(&self.name);
        if holder(&lease).is_some() && !is_ours && unchanged_since.elapsed() < DURATION {
            return Ok(false);
        }

        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        if !is_ours {
            (spec.holder_identity, spec.acquire_time) = (Some(self.name.clone()), now.clone());
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, DURATION.as_secs().try_into().ok());
        lease.metadata.name = Some(NAME.to_owned());
        match is_new {
            true => self.api.create(&PostParams::default(), &lease).await?,
            false => self.api.replace(NAME, &PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}
