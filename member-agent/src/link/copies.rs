//! Carries out the control plane's instructions, and keeps track of what to tell it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt, api::DeleteParams};
use parking_lot::Mutex;
use rayfleet_proto::{CopyReport, Fence, instruction::Action};
use rayfleet_resources::{
    manifest::references::config_maps, names::ObjectKey, namespaces::NamespacePolicy, ray::RayService,
};
use rayfleet_startup::step;
use serde_json::json;
use tokio::sync::Notify;
use tracing::{Instrument, Span};

use super::{
    Exposure,
    assignment::{self, FLEET_LABEL, Position},
    delivery::{Delivered, Delivery},
    report::{self, Note},
};
use crate::{
    kubernetes::{Caches, Next, Permit, Reconcile, ensure, is_deleting, key_of, write},
    ray_service::{Finding, serve_service},
    role::{Role, Roles},
};

pub struct Copies {
    pub caches: Arc<Caches>,
    pub namespaces: NamespacePolicy,
    pub fleet_id: String,
    exposure: Exposure,
    is_operating: Permit,
    is_stood_down: Permit,
    ledger: Mutex<Ledger>,
    has_news: Notify,
}

#[derive(Default)]
struct Ledger {
    /// The newest instruction for each service. Without one, a copy is left as it is.
    orders: BTreeMap<ObjectKey, Arc<Order>>,
    /// What the objects themselves cannot show.
    notes: BTreeMap<ObjectKey, Note>,
    /// What Ray says of the copies that KubeRay runs.
    findings: BTreeMap<ObjectKey, Finding>,
    unreported: BTreeSet<ObjectKey>,
}

struct Order {
    action: Action,
    position: Position,
    /// Taken by the first pass, so that later repairs are no part of that trace.
    traceparent: Mutex<Option<String>>,
}

impl Copies {
    pub fn new(
        caches: Arc<Caches>,
        fleet_id: String,
        exposure: Exposure,
        namespaces: NamespacePolicy,
        roles: &Roles,
    ) -> Self {
        let (is_operating, is_stood_down) = (roles.permit(&[Role::Operating]), roles.permit(&[Role::StoodDown]));
        Self {
            caches,
            namespaces,
            fleet_id,
            exposure,
            is_operating,
            is_stood_down,
            ledger: Mutex::default(),
            has_news: Notify::new(),
        }
    }

    pub fn is_ours(&self, object: &impl ResourceExt) -> bool {
        assignment::belongs_to(object, &self.fleet_id)
    }

    pub fn own(&self, key: &ObjectKey) -> Option<Arc<RayService>> {
        self.caches.ray_services.get(key).filter(|service| self.is_ours(&**service))
    }

    fn all_own(&self) -> impl Iterator<Item = Arc<RayService>> {
        self.caches.ray_services.all().into_iter().filter(|service| self.is_ours(&**service))
    }

    /// So that a restarted agent still refuses instructions older than those that it has carried out.
    pub fn newest_applied_fence(&self) -> Position {
        self.all_own().filter_map(|service| assignment::position(&service)).max().unwrap_or_default()
    }

    pub fn instruct(&self, key: ObjectKey, action: Action, fence: &Fence, traceparent: String) {
        let mut ledger = self.ledger.lock();
        ledger.notes.remove(&key);
        let (position, traceparent) = (fence.position(), Mutex::new(Some(traceparent)));
        ledger.orders.insert(key, Arc::new(Order { action, position, traceparent }));
    }

    /// The copies stay as they are, but are no longer repaired.
    pub fn forget_orders(&self) {
        self.ledger.lock().orders.clear();
    }

    pub fn note_finding(&self, key: &ObjectKey, finding: Option<Finding>) {
        let mut ledger = self.ledger.lock();
        ledger.findings.remove(key);
        ledger.findings.extend(finding.map(|finding| (key.clone(), finding)));
        ledger.unreported.insert(key.clone());
        self.has_news.notify_one();
    }

    pub fn announce_news(&self) {
        self.has_news.notify_one();
    }

    /// Resolves when there are reports to take.
    pub async fn news(&self) {
        self.has_news.notified().await;
    }

    pub fn report_everything(&self) {
        let Ledger { notes, unreported, .. } = &mut *self.ledger.lock();
        unreported.extend(self.all_own().map(|service| key_of(&*service)).chain(notes.keys().cloned()));
        self.has_news.notify_one();
    }

    pub fn take_reports(&self) -> Vec<CopyReport> {
        let mut ledger = self.ledger.lock();
        let keys = mem::take(&mut ledger.unreported);
        let report = |key: ObjectKey| {
            let service = self.own(&key);
            let addresses = self.exposure.addresses(&self.caches, &key);
            let is_operating = *self.is_operating.borrow();
            if is_operating || service.is_none() {
                ledger.findings.remove(&key);
            }
            let written = service.as_ref().and_then(|service| service.status.as_ref());
            let finding = ledger.findings.get(&key);
            let status = finding.map(|finding| &finding.status).or(written).cloned().unwrap_or_default();
            let mut report = report::of(&key, service.as_deref(), status, addresses, ledger.notes.get(&key));
            report.ignored = finding.map(|finding| finding.ignored.clone()).unwrap_or_default();
            report.conditions.extend(self.is_stood_down.borrow().then(report::stood_down));
            // If this report is lost, the next session brings the removal again.
            if report.gone {
                ledger.notes.remove(&key);
                ledger.orders.remove(&key);
            }
            report
        };
        keys.into_iter().map(report).collect()
    }

    async fn carry_out(
        &self,
        key: &ObjectKey,
        order: Option<&Order>,
        delivered: &mut Option<Delivered>,
    ) -> Result<Option<Note>> {
        let ran = match order.map(|order| (&order.action, order.position)) {
            Some((Action::Remove(removal), _)) => return self.remove(key, removal.orphan).await,
            Some(_) if !self.namespaces.allows(&key.namespace) => {
                Err(anyhow!("this member does not let the fleet use the namespace {}", key.namespace))
            }
            Some((Action::Run(assignment), position)) => {
                Delivery { caches: &self.caches, fleet_id: &self.fleet_id, key, assignment, position }
                    .run(delivered)
                    .await
            }
            None => Ok(()),
        };
        // Whatever became of the assignment, gateways must follow the copy that runs.
        if let Some(service) = self.own(key).filter(|service| !is_deleting(&**service) && !service.spec.suspend)
            && let Some(serve) = serve_service(&self.caches, &service)
            && let Some(exposed) = self.exposure.service(&service, &serve)
        {
            ensure::service(&self.caches, &*service, exposed).await?;
        }
        if let Some(service) = self.own(key).filter(|_| !self.exposure.is_chosen()) {
            ensure::prune_services(&self.caches, &*service, |owned| key_of(owned) == Exposure::key(key)).await?;
        }
        ran.map(|()| None)
    }

    async fn remove(&self, key: &ObjectKey, orphan: bool) -> Result<Option<Note>> {
        // Not from the cache, which may not show a RayService that was made a moment ago.
        let live = Api::<RayService>::namespaced(self.caches.client.clone(), &key.namespace).get_opt(&key.name).await?;
        let Some(service) = live.filter(|live| self.is_ours(live)) else {
            // Not before the cache agrees: the order ends with this, and a pass without one would expose the copy again.
            return Ok(self.own(key).is_none().then_some(Note::Gone));
        };
        if orphan {
            self.release(&service).await?;
        } else if !is_deleting(&service) {
            // In the foreground, so that it stays until its pods are gone and their GPUs are free.
            tracing::info!(service = %key, "removing the copy");
            write::delete(&self.caches.client, &service, DeleteParams::foreground()).await?;
        }
        Ok(None)
    }

    /// Takes the fleet's marks off a copy, and closes the way in that the fleet had opened. The RayService is last,
    /// so that a crash leaves nothing half done.
    async fn release(&self, service: &RayService) -> Result<()> {
        let (client, key) = (&self.caches.client, key_of(service));
        let unmark = json!({"metadata": {"labels": {FLEET_LABEL: null}}});
        for name in config_maps(&json!(service.spec)) {
            let map = ensure::find::<ConfigMap>(client, None, &ObjectKey { name, ..key.clone() }).await?;
            // One that another copy shares is still the fleet's.
            if let Some(map) = map.filter(|map| self.is_ours(map) && map.owner_references().len() == 1) {
                write::merge(client, &map, unmark.clone()).await?;
            }
        }
        ensure::prune_services(&self.caches, service, |owned| key_of(owned) == Exposure::key(&key)).await?;
        write::merge(client, service, unmark).await.map(drop)
    }
}

impl Reconcile for Copies {
    const KIND: &str = "copy";
    type Memory = Option<Delivered>;

    fn keys(&self) -> Vec<ObjectKey> {
        let ordered: Vec<_> = self.ledger.lock().orders.keys().cloned().collect();
        self.all_own().map(|service| key_of(&*service)).chain(ordered).collect()
    }

    async fn reconcile(&self, key: &ObjectKey, delivered: &mut Option<Delivered>) -> Result<Next> {
        let order = self.ledger.lock().orders.get(key).cloned();
        let parent = order.as_ref().and_then(|order| order.traceparent.lock().take()).filter(|it| !it.is_empty());
        let span = parent.map_or_else(Span::none, |parent| step!(&parent, "carry out", service = %key));
        let outcome = self.carry_out(key, order.as_deref(), delivered).instrument(span).await;

        let mut ledger = self.ledger.lock();
        // A newer instruction has its own pass coming, and this outcome says nothing about it.
        if ledger.orders.get(key).map(Arc::as_ptr) == order.as_ref().map(Arc::as_ptr) {
            match &outcome {
                Ok(None) => ledger.notes.remove(key),
                Ok(Some(note)) => ledger.notes.insert(key.clone(), note.clone()),
                Err(error) if write::is_stale(error) => None,
                Err(error) => ledger.notes.insert(key.clone(), Note::Refused(write::explain(error))),
            };
        }
        ledger.unreported.insert(key.clone());
        self.has_news.notify_one();
        let next_look = delivered.as_ref().map(|it| it.next_look.saturating_duration_since(std::time::Instant::now()));
        outcome.map(|note| match order.as_ref().map(|order| &order.action).filter(|_| note.is_none()) {
            None => Next::Forget,
            Some(Action::Run(assignment)) if !assignment.config_maps.is_empty() => {
                next_look.map_or(Next::OnChange, Next::After)
            }
            Some(_) => Next::OnChange,
        })
    }
}
