//! Looks for the objects that a service names. It asks for their metadata only, and tells only whether they exist.

use std::{mem, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount};
use kube::{Api, Client};
use parking_lot::Mutex;
use rayfleet_proto::{Dependency, DependencyReport, ServiceRef};
use rayfleet_resources::names::{self, ObjectKey};
use tokio::{sync::Notify, time::timeout};

use super::report_tracker::ReportTracker;
use crate::kubernetes::{Next, Reconcile, write::Object};

/// Dependencies are polled rather than watched, since watching would take the right to list every Secret.
const PERIOD: Duration = Duration::from_secs(30);
const PERIOD_WHILE_MISSING: Duration = Duration::from_secs(5);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A failover may be waiting for this member's report, so what cannot be looked up soon counts as missing.
const FAILURES_UNTIL_MISSING: u32 = 3;

pub struct Dependencies {
    client: Client,
    reports_ready: Arc<Notify>,
    tracker: Mutex<ReportTracker<Vec<Dependency>, DependencyReport>>,
}

impl Dependencies {
    pub fn new(client: Client, reports_ready: Arc<Notify>) -> Self {
        Self {
            client,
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
}

async fn exists(client: &Client, namespace: &str, dependency: &Dependency) -> Result<bool> {
    async fn of<K: Object>(client: &Client, namespace: &str, name: &str) -> Result<bool> {
        match Api::<K>::namespaced(client.clone(), namespace)
            .get_metadata_opt(name)
            .await
        {
            // What cannot be checked cannot be relied on, and must not keep the control plane waiting.
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(false),
            found => Ok(found?.is_some_and(|found| found.metadata.deletion_timestamp.is_none())),
        }
    }
    let name = &dependency.name;
    match dependency.kind.as_str() {
        _ if names::dns_subdomain(name).is_err() => Ok(false),
        "Secret" => of::<Secret>(client, namespace, name).await,
        "ConfigMap" => of::<ConfigMap>(client, namespace, name).await,
        "ServiceAccount" => of::<ServiceAccount>(client, namespace, name).await,
        "PersistentVolumeClaim" => of::<PersistentVolumeClaim>(client, namespace, name).await,
        other => bail!("this version cannot look for a {other:?}"),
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
        for dependency in &checks {
            let lookup = timeout(LOOKUP_TIMEOUT, exists(&self.client, &key.namespace, dependency));
            let found = lookup.await.context("the API server is slow").flatten();
            if found.is_err() {
                *failures = failures_before.saturating_add(1);
            }
            let is_there = if *failures < FAILURES_UNTIL_MISSING {
                found?
            } else {
                found.unwrap_or(false)
            };
            if is_there {
                &mut report.present
            } else {
                &mut report.missing
            }
            .push(dependency.clone());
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
