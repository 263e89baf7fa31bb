//! What this process may do at the moment: that depends on its lease, and on whether KubeRay runs in the cluster.

mod kuberay;
mod lease;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use rayfleet_resources::ray::annotations::KUBERAY_VERSION;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use self::kuberay::KubeRay;
pub use self::lease::{Leadership, Standing};
use crate::kubernetes::{
    Caches, Permit,
    write::{self, FIELD_MANAGER},
};

/// The ConfigMap, in the agent's own namespace, that records who runs Ray here.
const RECORD: &str = "rayfleet-agent-operator";
const RECORD_FORMAT: &str = "1";
const RECORD_KEY: &str = "rayOperator";
/// KubeRay's lease runs out without any event.
const REVIEW_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum RayOperator {
    /// `external` if KubeRay, or anything that it made, is there at the first start; otherwise `builtin`
    Auto,
    /// The agent's own reconcilers. They take over what a removed KubeRay has left
    Builtin,
    /// KubeRay. The agent only writes RayServices, and asks Ray how they are
    External,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It does not hold the lease.
    Waiting,
    Operating,
    /// It would operate, but so does KubeRay.
    StoodDown,
    BesideKubeRay,
}

pub struct Roles(watch::Sender<Role>);

impl Default for Roles {
    fn default() -> Self {
        Self(watch::Sender::new(Role::Waiting))
    }
}

impl Roles {
    /// True while the role is one of `roles`.
    pub fn permit(&self, roles: &'static [Role]) -> Permit {
        let (permit, mut changes) = (watch::Sender::new(false), self.0.subscribe());
        let given = permit.subscribe();
        tokio::spawn(async move {
            loop {
                let is_given = roles.contains(&changes.borrow_and_update());
                permit.send_if_modified(|was_given| std::mem::replace(was_given, is_given) != is_given);
                if changes.changed().await.is_err() {
                    return;
                }
            }
        });
        given
    }

    /// Returns only once another agent has taken over, since what this one remembers is then out of date.
    pub async fn follow(&self, caches: &Arc<Caches>, leadership: &Leadership, asked: RayOperator) -> Result<()> {
        let (kuberay, mut standings) = (KubeRay::watch(caches).await, leadership.standings());
        let mut chosen = None;
        loop {
            let standing = *standings.borrow_and_update();
            let sign = kuberay.sign(Timestamp::now());
            if standing.is_leading && chosen.is_none() {
                match choose(caches, asked, sign.is_some()).await {
                    Ok(operator) => chosen = Some(operator),
                    Err(error) => {
                        tracing::warn!(cause = ?write::explain(&error), "choosing the Ray operator; trying again");
                        sleep(REVIEW_PERIOD).await;
                    }
                }
            }
            let role = match chosen.filter(|_| standing.is_leading) {
                None if standing.was_replaced => bail!("another agent has taken the lease"),
                None => Role::Waiting,
                Some(RayOperator::External) => Role::BesideKubeRay,
                Some(_) if sign.is_some() => Role::StoodDown,
                Some(_) => Role::Operating,
            };
            if *self.0.borrow() != role {
                tracing::info!(?role, kuberay = sign, "the agent's role changed");
                self.0.send_replace(role);
            }
            let _ = timeout(REVIEW_PERIOD, standings.changed()).await;
        }
    }
}

/// It is recorded, so that a restart while KubeRay is briefly away does not take its objects.
async fn choose(caches: &Caches, asked: RayOperator, kuberay_runs: bool) -> Result<RayOperator> {
    let api = Api::<ConfigMap>::default_namespaced(caches.client.clone());
    let record = api.get_opt(RECORD).await.with_context(|| format!("reading the ConfigMap {RECORD}"))?;
    let record = record.and_then(|record| record.data).unwrap_or_default();
    if let Some(format) = record.get("format").filter(|format| *format != RECORD_FORMAT) {
        bail!("the ConfigMap {RECORD} has the format {format:?}, and this version knows only {RECORD_FORMAT}");
    }
    let recorded = record.get(RECORD_KEY).and_then(|name| RayOperator::from_str(name, true).ok());
    let has_left_objects = || {
        let clusters = caches.ray_clusters.all();
        let pods = caches.pods.all();
        clusters.iter().any(|cluster| cluster.annotations().contains_key(KUBERAY_VERSION))
            || pods.iter().any(|pod| !pod.annotations().contains_key(crate::ray_cluster::TEMPLATE_ANNOTATION))
    };
    let chosen = match (asked, recorded) {
        (RayOperator::Auto, Some(recorded @ (RayOperator::Builtin | RayOperator::External))) => recorded,
        (RayOperator::Auto, _) if kuberay_runs || has_left_objects() => RayOperator::External,
        (RayOperator::Auto, _) => RayOperator::Builtin,
        (explicit, _) => explicit,
    };
    if recorded != Some(chosen) {
        let name = if chosen == RayOperator::External { "external" } else { "builtin" };
        let data = json!({"format": RECORD_FORMAT, RECORD_KEY: name});
        let record = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": RECORD}, "data": data});
        let written = api.patch(RECORD, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(record)).await;
        written.with_context(|| format!("writing the ConfigMap {RECORD}"))?;
    }
    Ok(chosen)
}
