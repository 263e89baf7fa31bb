//! Looks for the objects that a service names, and tells only whether its pods could use them.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount},
    storage::v1::StorageClass,
};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use rayfleet_proto::{Dependency, DependencyReport, ServiceRef};
use rayfleet_resources::names::{self, ObjectKey};
use tokio::{sync::Notify, time::timeout};

use super::{membership::Membership, report_tracker::ReportTracker};
use crate::kubernetes::{Next, Reconcile, write::Object};

/// Dependencies are polled rather than watched, since watching would take the right to list every Secret.
const PERIOD: Duration = Duration::from_secs(30);
const PERIOD_WHILE_MISSING: Duration = Duration::from_secs(5);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A failover may be waiting for this member's report, so what cannot be looked up soon counts as missing.
const FAILURES_UNTIL_MISSING: u32 = 3;

pub struct Dependencies {
    membership: Arc<Membership>,
    reports_ready: Arc<Notify>,
    tracker: Mutex<ReportTracker<Vec<Dependency>, DependencyReport>>,
}

impl Dependencies {
    pub fn new(membership: Arc<Membership>, reports_ready: Arc<Notify>) -> Self {
        Self {
            membership,
            reports_ready,
            tracker: ReportTracker::new().into(),
        }
    }

    /// A new session asks for everything again.
    pub fn forget_all(&self) {
        *self.tracker.lock() = ReportTracker::new();
    }

    pub fn ask(&self, key: &ObjectKey, checks: Vec<Dependency>) {
        let mut tracker = self.tracker.lock();
        if checks.is_empty() {
            tracker.remove(key)
        } else {
            tracker.insert(key.clone(), checks)
        }
    }

    pub fn take_reports(&self) -> Vec<DependencyReport> {
        self.tracker.lock().take_reports()
    }

    /// Whether each of these, which are all about one object, is there or will be.
    async fn look_up(&self, namespace: &str, checks: &[Dependency]) -> Result<Vec<bool>> {
        let Dependency { kind, name, .. } = &checks[0];
        let needs_keys = checks.iter().any(|check| !check.key.is_empty());
        let client = &self.membership.caches.client;
        let found = find(client, &ObjectKey::new(namespace, name), kind, needs_keys).await?;
        let is_provided = |check: &Dependency| {
            let provider = check.provider.parse();
            provider.is_ok_and(|kind| self.membership.accepted_kinds.contains(&kind))
        };
        let is_present = |check: &Dependency| match &found {
            Found::Nothing => is_provided(check),
            Found::Unusable => false,
            Found::Keys(keys) => check.key.is_empty() || keys.contains(&check.key) || is_provided(check),
        };
        Ok(checks.iter().map(is_present).collect())
    }
}

/// `None` if the object does not exist, is being deleted, or may not be read.
fn usable<K: Resource>(found: kube::Result<Option<K>>) -> Result<Option<K>> {
    match found {
        // What cannot be checked cannot be relied on, and must not keep the control plane waiting.
        Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(None),
        found => Ok(found?.filter(|found| found.meta().deletion_timestamp.is_none())),
    }
}

enum Found {
    Nothing,
    Unusable,
    /// An object that pods can use. Its keys are listed only if they were asked for.
    Keys(BTreeSet<String>),
}

async fn find(client: &Client, key: &ObjectKey, kind: &str, needs_keys: bool) -> Result<Found> {
    fn api<K: Object>(client: &Client, key: &ObjectKey) -> Api<K> {
        Api::namespaced(client.clone(), &key.namespace)
    }
    async fn without_keys<K: Object>(client: &Client, key: &ObjectKey) -> Result<Option<BTreeSet<String>>> {
        Ok(usable(api::<K>(client, key).get_metadata_opt(&key.name).await)?.map(|_| BTreeSet::new()))
    }
    let keys = match kind {
        _ if names::dns_subdomain(&key.name).is_err() => None,
        "Secret" if needs_keys => {
            let secret = usable(api::<Secret>(client, key).get_opt(&key.name).await)?;
            secret.map(|it| it.data.unwrap_or_default().into_keys().collect())
        }
        "ConfigMap" if needs_keys => usable(api::<ConfigMap>(client, key).get_opt(&key.name).await)?.map(|it| {
            let binary = it.binary_data.unwrap_or_default().into_keys();
            it.data.unwrap_or_default().into_keys().chain(binary).collect()
        }),
        "Secret" => without_keys::<Secret>(client, key).await?,
        "ConfigMap" => without_keys::<ConfigMap>(client, key).await?,
        "ServiceAccount" => without_keys::<ServiceAccount>(client, key).await?,
        "PersistentVolumeClaim" => match usable(api(client, key).get_opt(&key.name).await)? {
            Some(claim) if !can_bind(client, &claim).await? => return Ok(Found::Unusable),
            claim => claim.map(|_| BTreeSet::new()),
        },
        other => bail!("this version cannot look for a {other:?}"),
    };
    Ok(keys.map_or(Found::Nothing, Found::Keys))
}

/// A claim that is pending will bind only if its class waits for the first pod.
async fn can_bind(client: &Client, claim: &PersistentVolumeClaim) -> Result<bool> {
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref());
    let class = class.filter(|name| names::dns_subdomain(name).is_ok());
    match (claim.status.as_ref().and_then(|status| status.phase.as_deref()), class) {
        (Some("Bound"), _) => Ok(true),
        (Some("Lost"), _) | (_, None) => Ok(false),
        (_, Some(class)) => match Api::<StorageClass>::all(client.clone()).get_opt(class).await {
            // An agent that is limited to some namespaces cannot tell, and such a claim binds only once it is used.
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(true),
            found => Ok(found?.and_then(|it| it.volume_binding_mode).as_deref() == Some("WaitForFirstConsumer")),
        },
    }
}

impl Reconcile for Dependencies {
    const KIND: &str = "dependencies";
    /// Passes in a row in which a lookup has failed.
    type State = u32;

    fn keys(&self) -> Vec<ObjectKey> {
        self.tracker.lock().keys()
    }

    async fn reconcile(&self, key: &ObjectKey, failures: &mut u32) -> Result<Next> {
        let Some(checks) = self.tracker.lock().instruction(key) else {
            return Ok(Next::Forget);
        };
        let service = Some(ServiceRef::new(&key.namespace, &key.name));
        let mut report = DependencyReport {
            service,
            ..DependencyReport::default()
        };
        let failures_before = mem::take(failures);
        for same_object in checks.chunk_by(|a, b| (&a.kind, &a.name) == (&b.kind, &b.name)) {
            let lookup = timeout(LOOKUP_TIMEOUT, self.look_up(&key.namespace, same_object));
            let found = lookup.await.context("the API server is slow").flatten();
            if found.is_err() {
                *failures = failures_before.saturating_add(1);
            }
            let are_present = if *failures < FAILURES_UNTIL_MISSING {
                found?
            } else {
                found.unwrap_or_else(|_| vec![false; same_object.len()])
            };
            for (dependency, is_present) in same_object.iter().zip(are_present) {
                let list = if is_present {
                    &mut report.present
                } else {
                    &mut report.missing
                };
                list.push(dependency.clone());
            }
        }
        let pause = if report.missing.is_empty() {
            PERIOD
        } else {
            PERIOD_WHILE_MISSING
        };
        if self.tracker.lock().report(key, &checks, report) {
            self.reports_ready.notify_one();
        }
        Ok(Next::After(pause))
    }
}
