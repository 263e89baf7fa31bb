//! Asks one head how Serve is, once a period, and believes bad news only when it has been repeated.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::Client;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::{RayCluster, healing::Healing};
use tokio::time::Instant;

use super::{
    dashboard::{Dashboard, Slow, Target},
    health::{Ailment, Kind, ServeHealth},
    serve_state::ServeState,
};
use crate::{
    kubernetes::{pods, write},
    ray_cluster::{auth, blueprint::Group},
};

/// Ray has no watch, so it is asked this often while a change is under way.
pub const CHANGING_PERIOD: Duration = Duration::from_millis(400);
/// A busy head answers late while its workers serve on. So its last answer stands for this long if it is only slow.
const SLOW_PATIENCE: Duration = Duration::from_secs(120);

pub enum Reading<'a> {
    State(&'a ServeState),
    Unreachable(Ailment),
    /// Checks have failed, but too few to say so, and there is no earlier answer to stand on.
    Undecided,
}

/// About one run of one head's Ray container.
#[derive(Default)]
pub struct Checks {
    run: pods::Run,
    token: Option<Option<String>>,
    standing: Option<ServeState>,
    failures: u32,
    cause: String,
    last_check: Option<Instant>,
    last_answer: Option<Instant>,
}

impl Checks {
    /// Starts afresh, and says so, if `head` is another pod or has restarted.
    pub fn follow(&mut self, head: &Pod) -> bool {
        let run = pods::run(head);
        let is_new = self.run != run;
        if is_new {
            *self = Self { run, ..Self::default() };
        }
        is_new
    }

    /// One that has become unready may only be slow, so it is asked for as long as its last answer stands.
    pub fn is_worth_asking(&self, head: &Pod) -> bool {
        pods::is_ready(head) || (pods::runs_ray(head) && self.run == pods::run(head) && self.standing.is_some())
    }

    pub fn is_due(&self, healing: &Healing) -> bool {
        let is_changing = self.failures == 0
            && self.standing.as_ref().is_some_and(|state| {
                state.applications.is_empty() || state.applications.values().any(|it| it.status == "DEPLOYING")
            });
        let period = if is_changing { healing.period.min(CHANGING_PERIOD) } else { healing.period };
        self.last_check.is_none_or(|last| last.elapsed() >= period)
    }

    pub async fn check(
        &mut self,
        client: &Client,
        dashboard: &Dashboard,
        cluster: &RayCluster,
        head: &Pod,
        threshold: u32,
    ) {
        self.last_check = Some(Instant::now());
        let answer = async { dashboard.read(&self.dashboard_of(client, cluster, head).await?).await }.await;
        self.note(answer.context("asking the head's dashboard"), threshold);
    }

    pub fn note(&mut self, answer: Result<ServeState>, threshold: u32) {
        let is_new_outage = |state: &ServeState| {
            self.standing.as_ref().is_some_and(|before| {
                ServeHealth::of(before).all_answer
                    && ServeHealth::of(state).has_outage
                    && before.fingerprint() == state.fingerprint()
            })
        };
        self.last_answer = answer.is_ok().then(Instant::now).or(self.last_answer);
        match answer {
            Err(error) if error.is::<Slow>() && self.last_answer.is_some_and(|at| at.elapsed() < SLOW_PATIENCE) => {}
            Ok(state) if self.failures.saturating_add(1) < threshold && is_new_outage(&state) => self.failures += 1,
            Ok(state) => (self.standing, self.failures) = (Some(state), 0),
            Err(error) => {
                // The first cause stands, so that a status does not flicker between a refusal and a timeout.
                if self.failures < threshold {
                    self.cause = write::explain(&error);
                }
                (self.token, self.failures) = (None, self.failures.saturating_add(1));
                self.standing.take_if(|_| self.failures >= threshold);
            }
        }
    }

    pub fn reading(&self, threshold: u32) -> Reading<'_> {
        match &self.standing {
            Some(state) => Reading::State(state),
            None if self.failures < threshold => Reading::Undecided,
            None => Reading::Unreachable(Ailment {
                kind: Kind::HeadFailing,
                reason: UnhealthyReason::DashboardUnreachable,
                message: self.cause.clone(),
            }),
        }
    }

    pub async fn dashboard_of(&mut self, client: &Client, cluster: &RayCluster, head: &Pod) -> Result<Target> {
        if self.token.is_none() {
            self.token = Some(read_token(client, head).await?);
        }
        let port = pods::port(head, "dashboard").unwrap_or_else(|| Group::head(cluster).dashboard_port());
        Target::new(head, port, self.token.as_ref().and_then(Option::as_deref))
    }
}

/// The token that the head was started with. Ray refuses one when it wants none.
pub async fn read_token(client: &Client, head: &Pod) -> Result<Option<String>> {
    let variables = auth::environment_of(head);
    let find = |name| variables.iter().find(|variable| variable.name == name);
    let is_off =
        find(auth::MODE).and_then(|it| it.value.as_ref()).is_some_and(|it| it.eq_ignore_ascii_case("disabled"));
    let Some(variable) = find(auth::TOKEN).filter(|_| !is_off) else { return Ok(None) };
    let Some(source) = &variable.value_from else { return Ok(variable.value.clone()) };
    let field =
        |name| source["secretKeyRef"][name].as_str().context("RAY_AUTH_TOKEN must be a value or a secretKeyRef");
    let (name, key) = (field("name")?, field("key")?);
    let secret = write::api::<Secret>(client, head).get(name).await;
    let secret = secret.with_context(|| format!("reading Ray's token from the Secret {name}"))?;
    let token = secret.data.and_then(|mut data| String::from_utf8(data.remove(key)?.0).ok());
    token.map(Some).with_context(|| format!("the Secret {name} has no text under {key}"))
}
